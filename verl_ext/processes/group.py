"""Running a command so that it can be killed with everything that it starts."""

import os
import signal
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import psutil

from verl_ext.processes.reaper import start_reaper
from verl_ext.processes.tree import kill_trees
from verl_ext.system.signals import signals_blocked


class ProcessGroup:
    """A command in a process group of its own, which is killed when this process ends, however it ends.

    The command starts with SIGTERM, SIGINT and the like blocked. Schedulers send them to every process of a job, and
    the driver needs its helper processes to stay alive while it finishes the step.

    >>> ProcessGroup(["sleep", "60"]).kill()
    -9
    """

    def __init__(self, command: Sequence[str], temporary_folder: str = "", **options: Any) -> None:
        """`options` are those of `subprocess.Popen`. `temporary_folder` is removed if this process dies first."""
        options.setdefault("stdin", subprocess.DEVNULL)
        with signals_blocked():
            self.leader = subprocess.Popen(command, process_group=0, **options)
        try:
            self._reaper = start_reaper([self.leader.pid], temporary_folder, group=self.leader.pid)
        except BaseException:
            self.leader.kill()
            self.leader.wait()
            raise

    def kill(self) -> int:
        """Kill the command and whatever it started, and return its exit status. A second call does no harm."""
        if self._reaper.returncode is None:
            with suppress(psutil.Error):  # descendants may have left the group
                kill_trees([psutil.Process(self.leader.pid)])
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.leader.pid, signal.SIGKILL)
            self._reaper.communicate()  # closes the reaper's input, and waits for its end
        return self.leader.wait()
