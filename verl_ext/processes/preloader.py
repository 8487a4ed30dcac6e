"""Starting Python scripts as forks of a server that has already imported large libraries.

This is for processes that someone else launches from a command line, as Ray launches its workers. The command runs
`preloader_client.py`, which hands the script to the server. The client waits until the server has finished its
imports and forked, and then until that fork ends, so that the launcher sees a process that lives as long as the script.
"""

import gc
import importlib
import json
import os
import runpy
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from verl_ext.processes import preloader_client
from verl_ext.processes.forks import fork_for_each
from verl_ext.processes.group import ProcessGroup
from verl_ext.processes.preloader_client import STANDARD_STREAMS, STARTED
from verl_ext.processes.reaper import python_environment


@contextmanager
def preloaded_python(modules: Iterable[str], variables: dict[str, str]) -> Iterator[list[str]]:
    """Yield a command to use in place of `python` in `python SCRIPT ARGUMENT...`. Its scripts end with the block.

    The server imports `modules` in the background, with the environment `variables` added to ours.
    """
    with tempfile.TemporaryDirectory(prefix="verl-ext-") as folder:  # Only this user can enter it.
        address = str(Path(folder) / "forks")
        with socket.create_server(address, family=socket.AF_UNIX) as listener:  # type: ignore[arg-type]
            server = ProcessGroup(
                [sys.executable, "-P", "-m", __name__, str(listener.fileno()), *modules],
                temporary_folder=folder,
                stdout=subprocess.DEVNULL,
                pass_fds=[listener.fileno()],
                env=python_environment() | variables,
            )
        try:
            yield [sys.executable, "-P", preloader_client.__file__, address]
        finally:
            server.kill()


def _serve(descriptor: str, *modules: str) -> None:
    gc.disable()  # Imports make little garbage, and searching for it slows them down.
    for module in modules:
        importlib.import_module(module)
    gc.freeze()
    gc.enable()
    listener = socket.socket(fileno=int(descriptor))
    _run_script(fork_for_each(listener, lambda: listener.accept()[0]))


def _run_script(client: socket.socket) -> None:
    """Take on the client's standard streams, working directory and environment, and run its script."""
    _, descriptors, _, _ = socket.recv_fds(client, bufsize=1, maxfds=len(STANDARD_STREAMS))
    for received, stream in zip(descriptors, STANDARD_STREAMS, strict=True):
        os.dup2(received, stream)
        os.close(received)
    with client.makefile() as lines:
        request = json.loads(lines.readline())
    os.chdir(request["folder"])
    os.environ.clear()
    os.environ.update(request["environment"])
    client.sendall(STARTED)
    client.detach()  # The socket stays open until this process ends, which is what the client waits for.
    sys.argv = request["command"]
    runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    _serve(*sys.argv[1:])
