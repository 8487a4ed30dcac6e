"""The orphan reaper: a process that cleans up after its owner, even if the owner is killed with SIGKILL.

Its standard input is a pipe that only the owner holds, so the kernel closes it when the owner dies. The reaper then
kills the processes that it was given, with their descendants, and removes a temporary folder.
"""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterable

import psutil

from verl_ext.processes.tree import kill_trees
from verl_ext.system.signals import signals_blocked

# A shell waits in Python's place, which saves an idle interpreter for each group. It ignores the stop signals, waits
# for the end of its input, runs the Python reaper ("$@"), and then kills its whole process group.
_WAIT_IN_SHELL = ["/bin/sh", "-c", """trap '' INT TERM HUP USR1 USR2; read _; "$@"; kill -s KILL 0""", "reaper"]


def python_environment() -> dict[str, str]:
    """Return the environment variables under which a new Python finds the same modules as this one."""
    return os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}


def start_reaper(pids: Iterable[int], folder: str = "", group: int | None = None) -> "subprocess.Popen[bytes]":
    """Start a reaper for the processes. Closing its standard input has the same effect as the owner's death.

    With `group`, the reaper joins that process group and kills all of it too. Its Python part then starts only
    after the owner's death. The leader's id is still safe to use, since it is not reused while the group has a member.
    """
    command = [sys.executable, "-P", "-m", __name__, folder, *map(str, pids)]
    with signals_blocked():
        return subprocess.Popen(
            _WAIT_IN_SHELL + command if group else command,
            stdin=subprocess.PIPE,
            env=python_environment(),
            process_group=group,
            start_new_session=not group,
        )


def _main(folder: str, *pids: str) -> None:
    watched = [process for process in psutil.process_iter() if str(process.pid) in pids]
    sys.stdin.read()  # returns when the owner dies, or closes the pipe
    kill_trees(watched)
    if folder:
        shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    _main(*sys.argv[1:])
