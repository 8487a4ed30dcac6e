"""Other people's servers on loopback, and calls to a tool provider without a model."""

import socket
import subprocess
import time
from contextlib import asynccontextmanager, contextmanager

from verl_ext.core.task import Task
from verl_ext.tools.base import CallTool


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def serving(command, port, **options):
    """Run a command until the block ends, which begins once it listens on the port."""
    with subprocess.Popen(list(map(str, command)), **options) as process:
        try:
            deadline = time.monotonic() + 120
            while not _listens(port):
                assert process.poll() is None and time.monotonic() < deadline, "The server did not start."
                time.sleep(0.05)
            yield process
        finally:
            process.kill()


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@asynccontextmanager
async def started(provider):
    await provider.discover()
    await provider.start()
    try:
        yield provider
    finally:
        await provider.close()


@asynccontextmanager
async def opened(provider, seed=0, **fields):
    task = Task(draw=0, row_index=0, token_ids=[1], text="", data_source="", ground_truth=None, **fields)
    session = provider.session(task, seed, 5)
    try:
        await session.open()
        yield session
    finally:
        await session.close()


def request(name, **arguments):
    return CallTool(name=name, arguments=arguments, seed=0, messages=[], tools_kwargs={})
