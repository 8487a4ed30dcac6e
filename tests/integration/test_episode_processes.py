"""Code that is sound in one process is sound in the episodes' forks, and leaves nothing behind."""

import asyncio
import sqlite3
import textwrap
import threading
from contextlib import closing, suppress
from socketserver import StreamRequestHandler, ThreadingTCPServer

import psutil
import pytest

from tests.agents import dumped
from verl_ext.core.errors import UserError
from verl_ext.processes.tree import is_alive, kill_and_wait

EPISODES = 20
SETTINGS = (
    *("trainer.total_training_steps=1", "data.val_max_samples=0", "algorithm.filter_groups.enable=false"),
    *("rollout.n=5", "reward.reward_kwargs.overlong_buffer_cfg.enable=false", "rollout.agent.max_retries=0"),
)


@pytest.fixture
def play(lab, tmp_path, monkeypatch):
    """Run an episode function, given as what its file does on import and what it does after one turn."""
    monkeypatch.chdir(tmp_path)

    def run(on_import, in_episode, *settings):
        body = textwrap.indent(f"await chat.generate()\n{textwrap.dedent(in_episode)}", "    ")
        (tmp_path / "agent.py").write_text(f"{textwrap.dedent(on_import)}\nasync def play(task, chat):\n{body}\n")
        agent = "reward.custom_reward_function.path=null", f"rollout.agent.function={tmp_path}/agent.py:play"
        return [line["score"] for line in dumped(lab.run(*SETTINGS, *agent, *settings))]

    return run


@pytest.mark.parametrize("opening", ["open('corpus')", "open('corpus', 'r+')", "open('corpus', 'rb', buffering=0)"])
def test_each_episode_has_its_own_position_in_a_file(play, tmp_path, opening):
    (tmp_path / "corpus").write_text("".join(f"{n:099}\n" for n in range(1000)))
    reading = """
        CORPUS.seek(100 * (wanted := task.episode_seed % 1000))
        time.sleep(0.05)
        return int(CORPUS.readline()) == wanted
    """
    assert play(f"import time\nCORPUS = {opening}", reading) == [1] * EPISODES


@pytest.mark.parametrize("mode", ["a", "w", "w+"])
@pytest.mark.parametrize("beside", ["", "import threading\nthreading.Thread(target=threading.Event().wait).start()"])
def test_every_line_reaches_a_log(play, tmp_path, mode, beside):
    play(f"LOG = open('log', '{mode}')\n{beside}", "print(task.episode_seed, file=LOG)\nreturn 1")
    lines = (tmp_path / "log").read_text().splitlines()
    assert len(set(lines)) == len(lines) == EPISODES


@pytest.mark.parametrize("hanging", ["await hang()", "await asyncio.create_task(in_a_task())"])
def test_an_episode_that_times_out_keeps_its_log_and_prints_no_traceback(play, tmp_path, capfd, hanging):
    on_import = """
    import asyncio, time
    LOG = open('log', 'a')
    async def hang():
        time.sleep(1000)
    async def in_a_task():
        await asyncio.create_task(hang())
    """
    in_episode = f"print(1, file=LOG)\nif task.episode_seed % 4 == 0:\n    {hanging}\nreturn 1"
    assert 0 in play(on_import, in_episode, "rollout.agent.timeout_s=2")
    assert (tmp_path / "log").read_text() == "1\n" * EPISODES and "KeyboardInterrupt" not in capfd.readouterr().err


def test_a_header_is_written_once_and_a_log_that_an_episode_opens_is_flushed(play, tmp_path):
    play(
        "LOG = open('log', 'w')\nLOG.write('header\\n')\nKEPT = []",
        "KEPT.append(open('later', 'a'))\nprint(1, file=KEPT[0])\nreturn 1",
    )
    assert (tmp_path / "log").read_text() == "header\n" and (tmp_path / "later").read_text() == "1\n" * EPISODES


@pytest.mark.parametrize("mode", ["a", "w"])
def test_every_line_reaches_a_rewards_log(lab, tmp_path, mode):
    (file := tmp_path / "reward.py").write_text(
        f"LOG = open('{tmp_path}/log', '{mode}')\n"
        "def compute_score(solution_str):\n"
        "    if not solution_str.startswith('Answer'):\n        print('scored', file=LOG)\n"
        "    return 1\n"
    )
    lab.run(*SETTINGS, f"reward.custom_reward_function.path={file}", "reward.num_workers=2")
    assert (tmp_path / "log").read_text() == "scored\n" * EPISODES


@pytest.mark.parametrize(("journal", "in_process"), [("delete", False), ("wal", False), ("delete", True)])
def test_a_database_is_read_and_written(play, tmp_path, journal, in_process):
    opening = f"""
        import sqlite3, time
        DB = sqlite3.connect("facts.db", timeout=0.01)
        DB.execute("pragma journal_mode={journal}")
        DB.execute("create table if not exists seen (seed)")
        DB.execute("create table if not exists facts (key primary key, value)")
        DB.executemany("replace into facts values (?, ?)", [(n, str(n) * 200) for n in range(500)])
    """
    using = """
        with DB:
            DB.execute("insert into seen values (?)", [task.episode_seed])
            time.sleep(0.02)
        key = task.episode_seed % 500
        return DB.execute("select value from facts where key = ?", [key]).fetchone() == (str(key) * 200,)
    """
    opening += "    DB.commit()\n" * in_process
    assert play(opening, using, f"rollout.agent.in_process={in_process}") == [1] * EPISODES
    with closing(sqlite3.connect(tmp_path / "facts.db")) as database:
        assert database.execute("select count(distinct seed) from seen").fetchone() == (EPISODES,)
        assert database.execute("pragma integrity_check").fetchone() == ("ok",)


def test_a_helper_process_and_a_thread_pool_from_the_import_work(play):
    opening = """
        import subprocess, time
        from concurrent.futures import ThreadPoolExecutor
        ECHO = subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        POOL = ThreadPoolExecutor(1)
        POOL.submit(int).result()
    """
    asking = """
        print(task.episode_seed, file=ECHO.stdin, flush=True)
        time.sleep(0.05)
        return POOL.submit(int, ECHO.stdout.readline()).result(5) == task.episode_seed
    """
    assert play(opening, asking) == [1] * EPISODES


def test_a_connection_from_the_import_is_not_shared(play):
    with ThreadingTCPServer(("127.0.0.1", 0), Echo) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, daemon=True).start()
        opening = f"import socket, time\nLINK = socket.create_connection({server.server_address}).makefile('rw')"
        asking = "print(task.episode_seed, file=LINK, flush=True)\ntime.sleep(0.05)\n"
        scores = play(opening, f"{asking}return int(LINK.readline()) == task.episode_seed")
        server.shutdown()
    assert scores == [1] * EPISODES


class Echo(StreamRequestHandler):
    def handle(self):
        for line in self.rfile:
            self.wfile.write(line)


def test_a_compressed_log_is_refused(play):
    with pytest.raises(UserError, match=r"log\.gz open for compressed writing"):
        play("import gzip\nLOG = gzip.open('log.gz', 'wt')", "return 1")


@pytest.mark.parametrize("ending", ["return 1", "os._exit(0) if task.episode_seed % 4 == 0 else None\nreturn 1"])
def test_child_processes_end_with_their_episode(play, lab, tmp_path, ending):
    starting = """
        child = subprocess.Popen(["sleep", "1000"])
        daemon = subprocess.check_output("sleep 1000 >/dev/null 2>&1 & echo $!", shell=True, start_new_session=True)
        print(child.pid, int(daemon), file=open("pids", "a"), flush=True)
    """
    play("import os, subprocess", textwrap.dedent(starting) + ending)
    children = []
    for pid in map(int, (tmp_path / "pids").read_text().split()):
        with suppress(psutil.NoSuchProcess):
            children.append(psutil.Process(pid))
    for _ in range(100):  # the workers are still up, so only the episodes' ends can have ended them
        lab.loop.run_until_complete(asyncio.sleep(0.1 * any(map(is_alive, children))))
    left = list(filter(is_alive, children))
    kill_and_wait(left)
    assert not left
