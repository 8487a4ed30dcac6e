"""Scripts that run as forks of a process with libraries loaded."""

import json
import shlex
import subprocess
import sys

import psutil
import pytest

from tests.plans import tiny_plan
from verl_ext.processes import preloader
from verl_ext.processes.tree import is_alive
from verl_ext.runtime.ray import preloading

SCRIPT = """
import json, os, sys
print(json.dumps(["colorsys" in sys.modules, sys.argv[1:], os.getcwd(), os.environ.get("OWN"), input()]), flush=True)
print(os.getpid(), flush=True)
sys.stdin.read()
"""


@pytest.fixture
def preloaded(monkeypatch, model_folder):
    monkeypatch.setattr(preloading, "_LIBRARIES", ["colorsys"])
    monkeypatch.delitem(sys.modules, "ray", raising=False)  # other tests may have started it
    return lambda **options: preloading.preloading(tiny_plan(model_folder()).cluster, options)


def start(python, folder):
    (folder / "script.py").write_text(SCRIPT)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    process = subprocess.Popen([*shlex.split(python), "script.py", "a b"], cwd=folder, env={"OWN": "é"}, **pipes)
    process.stdin.write("typed\n")
    return process, json.loads(process.stdout.readline()), psutil.Process(int(process.stdout.readline()))


def server():
    [found] = [child for child in psutil.Process().children() if is_alive(child) and child.cmdline()[2:4] == SERVING]
    return found


SERVING = ["-m", preloader.__name__]


def test_a_fork_has_the_libraries_and_its_callers_surroundings_and_ends_with_the_block(preloaded, tmp_path):
    with preloaded() as python:
        caller, seen, fork = start(python, tmp_path)
        assert seen == [True, ["a b"], str(tmp_path), "é", "typed"]
        assert fork.parent() == server() and caller.poll() is None
    with caller:
        assert caller.wait(10) == 0 and not is_alive(fork)


def test_without_its_server_a_script_starts_plainly(preloaded, tmp_path):
    with preloaded() as python:
        server().kill()
        caller, seen, script = start(python, tmp_path)
        with caller:
            assert seen == [False, ["a b"], str(tmp_path), "é", "typed"] and script.pid == caller.pid


def test_a_runtime_environment_of_the_users_gets_plain_processes(preloaded):
    with preloaded(runtime_env={"env_vars": {"HF_HOME": "elsewhere"}}) as python:
        assert python is None
