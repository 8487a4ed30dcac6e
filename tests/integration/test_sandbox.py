"""Each guard is tried against a file, a variable, a process or a listener that the test has set up."""

import os
import select
import signal
import socket
import subprocess
import sys
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest

from tests.commands import ROOT
from tests.sandboxes import BACKENDS, fusion_server, local_sandbox
from verl_ext.core.errors import UserError
from verl_ext.core.outages import is_outage
from verl_ext.processes.tree import is_alive
from verl_ext.sandbox import Limits, SandboxError, open_sandbox


@pytest.fixture(params=BACKENDS)
def backend(request):
    return request.param


@pytest.fixture
def sandbox(backend):
    return local_sandbox(backend)


@pytest.fixture
def tight(backend):
    return local_sandbox(backend, timeout_s=2, memory_limit_mb=100, max_processes=4, max_output_mb=1)


def allowed(sandbox, *attempts):
    """Return those of the statements that raise no `OSError` in the sandbox."""
    program = f"""
        import fcntl, os, resource, signal, socket
        for attempt in {attempts!r}:
            try:
                exec(attempt)
                print(attempt)
            except OSError:
                pass
    """
    result = sandbox.run(textwrap.dedent(program))
    assert result.succeeded, result.stderr
    return result.stdout.splitlines()


def until(condition):
    deadline = time.monotonic() + 30
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return found


def test_a_program_runs_as_a_script_does(sandbox):
    program = """
        import asyncio, subprocess, sys, tempfile, threading
        open("note", "w").write(open("/dev/stdin").read())
        with tempfile.TemporaryDirectory():
            asyncio.run(asyncio.sleep(0))
        subprocess.run(["cat", "note"])
        threading.Thread(target=print, args=[__name__]).start()
        print("oh", file=sys.stderr)
        exit(3)
    """
    result = sandbox.run(textwrap.dedent(program), "é\n")
    assert (result.stdout, result.stderr, result.exit_status) == ("é\n__main__\n", "oh\n", 3)
    failed = sandbox.run("open('note')  # \ud800")  # nothing is left of the first program
    assert failed.stderr.startswith('Traceback (most recent call last):\n  File "main.py", line 1')
    assert "FileNotFoundError" in failed.stderr


def test_random_numbers_and_the_order_of_sets_repeat(sandbox):
    program = "import random, numpy; print(random.random(), numpy.random.rand(), set('abcdefgh'))"
    first, second = (sandbox.run(program) for _ in range(2))
    assert first.succeeded and first == second


def test_only_the_chosen_packages_can_be_read(backend, sandbox):
    assert "ModuleNotFoundError" in sandbox.run("import psutil").stderr
    assert allowed(sandbox, f"open({psutil.__file__!r})") == []
    assert local_sandbox(backend, packages=["iniconfig"]).run("import iniconfig").succeeded
    with pytest.raises(UserError, match="'no-such-thing', which is not installed"):
        local_sandbox(backend, packages=["no-such-thing"])


def test_the_users_files_can_be_neither_read_nor_changed(sandbox, tmp_path):
    (secret := tmp_path / "secret").write_text("key")
    before, path = secret.stat(), repr(str(secret))
    attempts = [f"open({path}, {mode!r})" for mode in "rwa"]
    attempts += [
        f"os.{call}({path}, {argument})" for call, argument in (("chmod", 0), ("truncate", 0), ("utime", None))
    ]
    attempts += [f"os.{call}({path}, 'mine')" for call in ("rename", "link", "symlink")]
    attempts += [f"os.remove({path})", f"os.open({path}, os.O_TRUNC)", f"os.setxattr({path}, 'user.a', b'')"]
    attempts += [f"os.listdir({str(tmp_path)!r})", f"open({str(tmp_path / 'new')!r}, 'w')"]
    assert allowed(sandbox, *attempts) == []
    assert secret.stat() == before and list(tmp_path.iterdir()) == [secret]


def test_the_users_variables_and_processes_are_out_of_reach(sandbox, monkeypatch):
    monkeypatch.setenv("A_KEY", "hunter2")
    with subprocess.Popen(["sleep", "60"]) as other:
        try:
            assert "hunter2" not in sandbox.run("import os; print(os.environ)").stdout
            attempts = (
                f"open('/proc/{other.pid}/environ').read()",
                f"os.kill({other.pid}, signal.SIGTERM)",
                f"os.setpriority(os.PRIO_PROCESS, {other.pid}, 19)",
                f"resource.prlimit({other.pid}, resource.RLIMIT_CORE, (0, 0))",
                f"fcntl.fcntl(os.pipe()[0], fcntl.F_SETOWN, {other.pid})",
                "os.kill(os.getppid(), 0)",
                "open(f'/proc/{os.getppid()}/mem', 'rb')",
                "os.kill(os.getpid(), 0)",
            )
            assert allowed(sandbox, *attempts) == ["os.kill(os.getpid(), 0)"]
            assert other.poll() is None
        finally:
            other.kill()


def test_no_listener_hears_from_a_program(sandbox, tmp_path):
    kinds = socket.SOCK_STREAM, socket.SOCK_DGRAM
    with ExitStack() as stack:
        listeners, attempts = [], []
        for kind in kinds:
            unix_names = str(tmp_path / str(int(kind))), f"\0{tmp_path}{int(kind)}"
            for family, address in (socket.AF_INET, ("127.0.0.1", 0)), *((socket.AF_UNIX, name) for name in unix_names):
                listeners.append(listener := stack.enter_context(socket.socket(family, kind)))
                listener.bind(address)
                if kind == socket.SOCK_STREAM:
                    listener.listen()
                address = listener.getsockname()
                attempts.append(f"s = socket.socket({family:d}, {kind:d}); s.connect({address!r}); s.send(b'x')")
                if family == socket.AF_UNIX:
                    attempts.append(f"socket.socketpair(type={kind:d})[0].sendto(b'x', {address!r})")
        assert allowed(sandbox, *attempts) == []
        assert select.select(listeners, [], [], 0)[0] == []


@pytest.mark.parametrize("program", ["while True: pass", "import time; time.sleep(20)"])
def test_time_is_limited(backend, program):
    result = local_sandbox(backend, timeout_s=0.3).run(f"print('begun', flush=True)\n{program}")
    assert (result.stdout, result.exceeded, result.exit_status) == ("begun\n", "time", None)


def test_memory_is_limited_for_one_process_and_for_all(tight):
    assert "MemoryError" in tight.run("bytearray(200 * 2**20)").stderr
    assert tight.run("import os, time; os.fork(); x = b'x' * 60 * 2**20; time.sleep(5)").exceeded == "memory"


@pytest.mark.parametrize("start", ["os.fork() or os._exit(0)", "threading.Thread().start()"])
def test_processes_and_threads_are_counted(tight, start):
    result = tight.run(f"import os, threading\nfor n in range(8):\n    {start}\n    print(n, flush=True)")
    assert result.stdout.split() == ["0", "1", "2", "3"] and result.exit_status == 1


@pytest.mark.parametrize("file", ["sys.stdout", "sys.stderr", "open(str(n), 'w')"])
def test_output_and_files_are_limited(tight, file):
    result = tight.run(f"import sys\nfor n in range(8): print('x' * 2**18, file={file})")
    assert result.exceeded == "output" and max(len(result.stdout), len(result.stderr)) <= 2**20


def test_nothing_outlives_a_program(sandbox):
    before = set(psutil.Process().children(recursive=True))
    program = (
        "import os, subprocess; os.mkdir('closed', 0o300); print(os.getcwd(), subprocess.Popen(['sleep', '9']).pid)"
    )
    folder, pid = sandbox.run(program).stdout.split()
    assert set(psutil.Process().children(recursive=True)) <= before
    assert sandbox.name == "bubblewrap" or not (Path(folder).exists() or psutil.pid_exists(int(pid)))
    assert allowed(sandbox, "os.setsid()", "os.setpgid(0, 0)") == []


def sleeping_under(process):
    """Wait until a program below the process has become `sleep`, and return all that is below."""
    until(lambda: any(child.name() == "sleep" for child in process.children(recursive=True)))
    return process.children(recursive=True)


def test_a_program_ends_when_its_owner_is_killed(sandbox, tmp_path):
    program = "import subprocess; subprocess.run(['sleep', '9'])"
    code = f"from verl_ext.sandbox import open_sandbox; open_sandbox(backend={sandbox.name!r}).run({program!r})"
    with subprocess.Popen([sys.executable, "-c", code], cwd=ROOT, env=os.environ | {"TMPDIR": str(tmp_path)}) as owner:
        descendants = sleeping_under(psutil.Process(owner.pid))
        owner.kill()
    began = time.monotonic()
    until(lambda: not any(map(is_alive, descendants)))
    assert time.monotonic() - began < 5 and not list(tmp_path.iterdir())


def test_a_schedulers_signal_to_the_whole_job_fails_no_program(sandbox):
    before = set(psutil.Process().children(recursive=True))
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(sandbox.run, "import os; os.execv('/bin/sleep', ['sleep', '0.5'])")
        for process in sleeping_under(psutil.Process()):
            if process not in before:
                process.send_signal(signal.SIGTERM)
        assert running.result().succeeded


def test_without_bubblewrap_landlock_serves_and_without_either_the_advice_is_given(monkeypatch, tmp_path):
    local_sandbox("landlock")
    monkeypatch.setenv("PATH", str(tmp_path))
    assert open_sandbox(Limits(timeout_s=11)).name == "landlock"
    with pytest.raises(UserError, match=r"(?s)bwrap is not installed.*Install the packages bubblewrap"):
        open_sandbox(Limits(timeout_s=11), backend="bubblewrap")


def test_landlock_serves_where_user_namespaces_are_off():
    local_sandbox("landlock"), local_sandbox("bubblewrap")
    code = "from verl_ext.sandbox import open_sandbox; print(open_sandbox().name)"
    without_namespaces = ["bwrap", "--unshare-user", "--disable-userns", "--cap-drop", "ALL", "--dev-bind", "/", "/"]
    assert subprocess.check_output([*without_namespaces, sys.executable, "-c", code], cwd=ROOT) == b"landlock\n"


def test_fusion_gets_verls_request_and_its_reply_is_read():
    with fusion_server() as server:
        url = server.url.replace("//", "//me:p%40ss@").removesuffix("/run_code")
        sandbox = open_sandbox(Limits(timeout_s=0.5, memory_limit_mb=200, max_output_mb=1), url=url)
        result = sandbox.run("print(input()); exit(2)", "\ud800")
        assert (result.stdout, result.exit_status) == ("?\n", 2)
        assert sandbox.run("import time; time.sleep(9)").exceeded == "time"
        assert sandbox.run("print('x' * 2**21)").exceeded == "output"
    assert server.requests[0] == {
        **{"language": "python", "code": "print(input()); exit(2)", "stdin": "?", "files": {}, "fetch_files": []},
        **{"compile_timeout": 0.5, "run_timeout": 0.5, "memory_limit_MB": 200},
        **{"path": "/run_code", "login": "Basic bWU6cEBzcw=="},
    }


def test_of_fusions_errors_only_those_that_no_program_can_cause_are_outages():
    def error_of(sandbox):
        with pytest.raises((OSError, SandboxError)) as caught:
            sandbox.run("pass")
        return caught.value

    with fusion_server() as server:
        sandbox = open_sandbox(url=server.url)
        server.faults += [(504, {}), (404, {}), (200, {"status": "SandboxError", "message": "oh"}), (200, [])]
        assert [is_outage(error_of(sandbox)) for _ in range(4)] == [True, False, False, False]
    assert is_outage(error_of(sandbox))
