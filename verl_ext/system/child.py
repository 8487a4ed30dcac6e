"""A helper process for loading or scoring that can always be killed and never outlives its parent."""

import asyncio
import os
import pickle
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from typing import Any

import psutil

from verl_ext.system import janitor
from verl_ext.system.signals import disregard_signals, signals_blocked

HEADER = 8


def frame(message: Any) -> bytes:
    body = pickle.dumps(message)
    return len(body).to_bytes(HEADER, "big") + body


async def receive(reader: asyncio.StreamReader) -> Any:
    size = int.from_bytes(await reader.readexactly(HEADER), "big")
    return pickle.loads(await reader.readexactly(size))


class Child:
    """Runs `python -m module`. Messages use a socket of their own, so prints cannot get among them."""

    def __init__(self, module: str, title: str) -> None:
        """The title is only for `ps`."""
        self.socket, theirs = socket.socketpair()
        with theirs, signals_blocked():
            self._process = subprocess.Popen(
                [sys.executable, "-u", "-m", module, str(theirs.fileno()), title],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "PYTHONHASHSEED": "0"},
                process_group=0,
            )
            self.pid = self._process.pid
            # A thread in the child could not act while C code holds the GIL. This shell can: its input closes
            # when the parent dies, however it dies, and it then kills the group that it shares with the child.
            # The child first gets a moment to end those of its descendants that have left the group.
            self._guard = subprocess.Popen(
                ["/bin/sh", "-c", "trap '' INT TERM HUP USR1 USR2; read _; sleep 1; kill -s KILL 0"],
                stdin=subprocess.PIPE,
                process_group=self.pid,
            )

    def kill(self) -> int:
        """End the child and whatever it started, and return its exit status."""
        if self._guard.returncode is None:
            with suppress(psutil.Error):  # some may have left the group
                janitor.end(psutil.Process(self.pid).children(recursive=True))
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, signal.SIGKILL)
            self._guard.communicate()
        return self._process.wait()


def connect_to_parent() -> socket.socket:
    disregard_signals()  # the parent decides when work stops
    channel = socket.socket(fileno=int(sys.argv[1]))
    channel.set_inheritable(False)
    return channel
