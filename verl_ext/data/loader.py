"""Processes that build the coming prompts ahead of time. Run as a module, this file is one of them."""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress

from verl_ext.core.errors import RunError, UserError
from verl_ext.core.task import Prompt
from verl_ext.data.builder import RawRow, PromptBuilder
from verl_ext.data.tokenizer import load_tokenizer
from verl_ext.system.child import Child, connect_to_parent, frame, receive_blocking

AHEAD = 16
"""Draws prefetched for each process."""


class Loader:
    """Shared by training and validation. Each thread borrows a process, sends it one job and waits."""

    def __init__(self, builder: PromptBuilder) -> None:
        self._setup = frame((builder.plan, builder.code))
        self._timeout = builder.plan.config.trainer.stall_timeout_s
        self._count = builder.data.dataloader_num_workers
        self._threads = ThreadPoolExecutor(self._count, "loader")
        self._idle: queue.SimpleQueue[Child] = queue.SimpleQueue()
        self._children: list[Child] = []
        self._lock, self._closed = threading.Lock(), False

    @property
    def pids(self) -> list[int]:
        return [child.pid for child in self._children]

    def fetch(self, draw: int, end: int | None, job: Callable[[int], RawRow], ahead: dict[int, Future[Prompt]]) -> Prompt:
        """Return a draw, and keep `ahead` filled with those that follow. An error waits there until it is drawn."""
        reach = AHEAD * self._count
        for stale in [other for other in ahead if abs(other - draw) > reach]:
            ahead.pop(stale).cancel()
        for coming in range(draw, max(draw + 1, min(draw + reach, end or draw + reach))):
            if coming not in ahead:
                ahead[coming] = self._threads.submit(self._build, job(coming))
        return ahead.pop(draw).result()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for child in self._children:
                child.kill()
        self._threads.shutdown(cancel_futures=True)
        while self._children:
            self._children.pop().socket.close()

    def _build(self, job: RawRow) -> Prompt:
        for _ in range(2):
            child, greeting = self._borrow()
            try:
                child.socket.sendall(greeting + frame(job))
                reply = receive_blocking(child.socket)
            except (OSError, EOFError) as error:
                with self._lock:
                    self._children.remove(child)
                    status = child.kill()
                child.socket.close()
                if isinstance(error, TimeoutError):
                    raise RunError(
                        f"{job.where}: no prompt after {self._timeout:g} s (trainer.stall_timeout_s). "
                        "Check that the transform returns."
                    ) from None
                continue
            self._idle.put(child)
            if isinstance(reply, UserError):
                raise reply
            return reply
        raise RunError(f"{job.where}: a loader process died twice on this row (exit status {status}).")

    def _borrow(self) -> tuple[Child, bytes]:
        with self._lock:
            if self._closed:
                raise RunError("The data was closed.")
            with suppress(queue.Empty):
                return self._idle.get_nowait(), b""
            self._children.append(child := Child("verl_ext.data.loader"))
        child.socket.settimeout(self._timeout)
        return child, self._setup


def main() -> None:
    with connect_to_parent() as channel, suppress(EOFError, ConnectionError):
        plan, code = receive_blocking(channel)
        builder = PromptBuilder(plan, load_tokenizer(plan), code)
        while True:
            job = receive_blocking(channel)
            try:
                channel.sendall(frame(builder.build(job)))
            except UserError as error:
                channel.sendall(frame(error))


if __name__ == "__main__":
    main()
