"""A process that imports libraries once and forks a copy of itself for each script, which then starts at once.

`fork_server.py serve DESCRIPTOR MODULE...` serves on a listening socket. When its standard input closes, it removes
the socket's folder and kills its own process group.
`fork_server.py run SOCKET SCRIPT ARGUMENT...` stands in for `python SCRIPT ARGUMENT...`, and ends when the copy does.
The copy gets the caller's folder, environment and standard streams. This file imports nothing of ours.
"""

import gc
import importlib
import json
import os
import runpy
import select
import shutil
import signal
import socket
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

_STREAMS = [0, 1, 2]
_BEGUN = b"!"


def run(address: str, *command: str) -> None:
    with suppress(OSError), socket.socket(socket.AF_UNIX) as connection:
        connection.connect(address)
        socket.send_fds(connection, [b"?"], _STREAMS)
        request = {"command": command, "folder": str(Path.cwd()), "environment": dict(os.environ)}
        connection.sendall(json.dumps(request).encode() + b"\n")
        if connection.recv(1) == _BEGUN:
            connection.recv(1)
            return
    os.execv(sys.executable, [sys.executable, *command])  # the server was killed, which must not end a run


def serve(descriptor: str, *modules: str) -> None:
    gc.disable()  # modules are no garbage, and a search for it would write to the pages that the copies share
    for module in modules:
        importlib.import_module(module)
    gc.freeze()
    gc.enable()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # leaves no zombies
    listener = socket.socket(fileno=int(descriptor))
    while sys.stdin not in select.select([sys.stdin, listener], [], [])[0]:
        connection, _ = listener.accept()
        if not os.fork():
            listener.close()
            return _become(connection)
        connection.close()
    shutil.rmtree(Path(listener.getsockname()).parent, ignore_errors=True)  # its owner was killed
    os.killpg(0, signal.SIGKILL)


def _become(connection: socket.socket) -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    for received, stream in zip(socket.recv_fds(connection, 1, len(_STREAMS))[1], _STREAMS, strict=True):
        os.dup2(received, stream)
        os.close(received)
    with connection.makefile() as lines:
        request: dict[str, Any] = json.loads(lines.readline())
    os.chdir(request["folder"])
    os.environ.clear()
    os.environ.update(request["environment"])
    connection.sendall(_BEGUN)
    connection.detach()  # it stays open for as long as this process lives
    sys.argv = request["command"]
    runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    (serve if sys.argv[1] == "serve" else run)(*sys.argv[2:])
