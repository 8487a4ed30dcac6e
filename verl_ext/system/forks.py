"""A process that loads something once, and then makes a copy of itself for each job. A copy can be killed alone.

The processes that a copy starts end with it.
"""

import asyncio
import gc
import os
import pickle
import select
import socket
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import psutil

from verl_ext.core.errors import UserError
from verl_ext.core.text import safe_message
from verl_ext.system.child import HEADER, Child, connect_to_parent, frame
from verl_ext.system.orphans import Jobs, adopt_orphans, end_descendants, exit_status_of_job
from verl_ext.system.signals import disregard_signals

START_TIMEOUT_S, FORK_TIMEOUT_S = 900.0, 60.0
_REAP_EVERY_S = 0.1
Job = Callable[[socket.socket, int], None]
"""Takes its connection and a number."""


class ForkServer:
    def __init__(self, load: Callable[[], tuple[Job, Any]], title: str) -> None:
        """`load` is pickled, and gives the job and a result for `start`. Messages use the `title`."""
        self._load, self._title, self._lock = load, title, asyncio.Lock()
        self._child: Child | None = None

    async def start(self) -> Any:
        greeting, self._child = frame(self._load), Child(__name__, self._title)
        self._child.socket.setblocking(False)
        try:
            async with asyncio.timeout(START_TIMEOUT_S):
                await asyncio.get_running_loop().sock_sendall(self._child.socket, greeting)
                outcome = await _receive(self._child.socket)
        except TimeoutError:
            outcome = UserError(
                f"The {self._title} process did not start in {START_TIMEOUT_S:g} s. Check your imports."
            )
        except (EOFError, OSError):
            outcome = UserError(f"The {self._title} process died as it started. See its output.")
        if isinstance(outcome, UserError):
            self.close()
            raise outcome
        return outcome

    async def fork(self, connection: socket.socket, number: int) -> psutil.Process:
        """Start a job. Raise `OSError` if that fails; a later call then begins afresh. Do not cancel it."""
        async with self._lock:
            if not self._child:
                await self.start()
            assert self._child
            try:
                socket.send_fds(self._child.socket, [number.to_bytes(HEADER)], [connection.fileno()])
                pid = await asyncio.wait_for(_receive(self._child.socket), FORK_TIMEOUT_S)
            except (EOFError, OSError) as error:
                self.close()
                raise OSError(f"the {self._title} process is gone") from error
        if isinstance(pid, OSError):
            raise pid
        try:
            return psutil.Process(pid)
        except psutil.NoSuchProcess:
            raise OSError("it died at once") from None

    def close(self) -> None:
        """End it, its copies, and whatever they started."""
        if self._child:
            self._child.kill()
            self._child.socket.close()
            self._child = None


async def _receive(channel: socket.socket) -> Any:
    async def read(size: int) -> bytes:
        content = b""
        while len(content) < size:
            if not (part := await asyncio.get_running_loop().sock_recv(channel, size - len(content))):
                raise EOFError
            content += part
        return content

    return pickle.loads(await read(int.from_bytes(await read(HEADER))))


def _serve(channel: socket.socket) -> None:
    adopt_orphans()
    with channel.makefile("rb") as greeting:
        packed = greeting.read(int.from_bytes(greeting.read(HEADER)))
    try:
        job, result = pickle.loads(packed)()
    except UserError as error:
        return channel.sendall(frame(error))
    channel.sendall(frame(result))
    gc.freeze()  # or a copy's collector would write to every page that it shares
    jobs = Jobs()
    while True:
        is_asked = select.select([channel], [], [], _REAP_EVERY_S)[0]
        jobs.reap()
        if not is_asked:
            continue
        number, descriptors, *_ = socket.recv_fds(channel, HEADER, 1)
        if not descriptors:
            return
        with socket.socket(fileno=descriptors[0]) as connection:
            try:
                pid = os.fork()
            except OSError as error:
                channel.sendall(frame(error))
                continue
            if pid == 0:
                channel.close()
                _run(job, connection, int.from_bytes(number))
        jobs.add(pid)
        channel.sendall(frame(pid))


def _run(job: Job, connection: socket.socket, number: int) -> None:
    try:
        adopt_orphans()
        disregard_signals()
        connection.set_inheritable(False)
        if torch := sys.modules.get("torch"):
            torch.set_num_threads(1)  # its pool of threads was not copied
        job(connection, number)
    except BaseException as error:
        sys.stderr.write(safe_message("".join(traceback.format_exception(error))))
    finally:
        os._exit(exit_status_of_job())


if __name__ == "__main__":
    with suppress(EOFError, ConnectionError):
        _serve(connect_to_parent())
    end_descendants()
