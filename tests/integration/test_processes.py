"""The process layer by itself: helpers, forks, and what is left after their owner is killed."""

import asyncio
import os
import re
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import psutil
import pytest

from verl_ext.core.errors import RunError
from verl_ext.processes.helper import ForkServer, HelperProcess
from verl_ext.processes.tree import is_alive, kill_and_wait
from verl_ext.runtime.ray import internals

pytestmark = pytest.mark.timeout(120)


class Counter:
    """A handler that counts its requests, and does what some of them say."""

    def __init__(self, closed_marker=None):
        self.count, self.closed_marker = 0, closed_marker

    def begin(self, request, owner):
        self.count += 1
        if request == "die":
            os._exit(7)
        if request == "sleep":
            owner.notify("asleep")
            time.sleep(1000)
        if request == "start a daemon and hang":
            daemon = subprocess.check_output("sleep 1000 >/dev/null 2>&1 & echo $!", shell=True, start_new_session=True)
            os.write(1, daemon)
            re.match("(a+)+b", "a" * 99)  # never lets go of the GIL
        return owner.request("who?") if request == "ask back" else asyncio.sleep(0, (self.count, request))

    async def close(self):
        self.closed_marker.touch()


def load(closed_marker=None):
    return Counter(closed_marker), "loaded"


def load_in_fork(preloaded):
    return preloaded, None


def test_requests_of_any_size_go_both_ways_until_the_helper_dies():
    async def scenario():
        helper = await HelperProcess.spawn(load, "test")
        connection, large = helper.connection, os.urandom(5_000_000)
        connection.on_request = lambda request: connection.reply(request, asyncio.sleep(0, f"{request.content} me"))
        replies = await asyncio.gather(*map(connection.request, ["ask back", large, "small"]))
        assert (helper.report, replies) == ("loaded", ["who? me", (2, large), (3, "small")])
        for request in ("die", "too late"):
            with pytest.raises(EOFError):
                await connection.request(request)
        assert helper.kill() == 7

    asyncio.run(scenario())


def test_a_helper_that_is_closed_cleans_up_and_is_gone(tmp_path):
    async def scenario():
        helper = await HelperProcess.spawn(partial(load, tmp_path / "closed"), "test")
        await helper.close(grace_s=60)
        assert (tmp_path / "closed").exists() and not psutil.pid_exists(helper.process.pid)

    asyncio.run(scenario())


@pytest.mark.parametrize("interrupt", [True, False])
def test_a_busy_fork_cleans_up_if_it_is_interrupted_and_is_killed_otherwise(tmp_path, interrupt):
    async def scenario():
        server, asleep = ForkServer(partial(load, tmp_path / "closed"), "test"), asyncio.Event()
        try:
            busy, other = await server.fork(load_in_fork), await server.fork(load_in_fork)
            busy.connection.on_request = lambda _: asleep.set()
            busy.connection.request("sleep").cancel()
            await asleep.wait()
            await busy.close(grace_s=60 if interrupt else 0.1, interrupt=interrupt)
            assert (tmp_path / "closed").exists() == interrupt and (interrupt or not is_alive(busy.process))
            assert await other.connection.request("") == (1, "")
            other.kill()
        finally:
            server.close()

    asyncio.run(scenario())


def test_a_fork_server_that_died_is_replaced():
    async def scenario():
        server = ForkServer(load, "test")
        try:
            first = await server.fork(load_in_fork)
            kill_and_wait([first.process.parent()])
            await asyncio.sleep(0.01)  # for the loop to read the end of its socket
            second = await server.fork(load_in_fork)
            assert await second.connection.request("") == (1, "") and not is_alive(first.process)
            first.kill(), second.kill()
        finally:
            server.close()

    asyncio.run(scenario())


OWNER = """
import asyncio
from tests.integration.test_processes import HelperProcess, load
from verl_ext.processes.preloader import preloaded_python

async def main():
    helper = await HelperProcess.spawn(load, "test")
    await helper.connection.request("start a daemon and hang")

with preloaded_python([], {}) as command:
    print(command[-1], flush=True)
    asyncio.run(main())
"""


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux can find a detached process.")
def test_a_killed_owner_leaves_no_hung_helper_no_daemon_of_it_and_no_folder():
    with subprocess.Popen([sys.executable, "-c", OWNER], stdout=subprocess.PIPE, text=True) as owner:
        try:
            folder, daemon = Path(owner.stdout.readline()).parent, psutil.Process(int(owner.stdout.readline()))
            descendants = psutil.Process(owner.pid).children(recursive=True)
            assert daemon in descendants and folder.exists()
        finally:
            owner.kill()
    deadline = time.monotonic() + 60
    while (left := list(filter(is_alive, descendants))) and time.monotonic() < deadline:
        time.sleep(0.02)
    kill_and_wait(left)
    assert not left and not folder.exists()


def test_a_private_name_that_ray_has_dropped_is_reported(monkeypatch):
    monkeypatch.delattr("ray._private.node.Node.start_api_server")
    with pytest.raises(RunError, match=r"needs ray\._private\.node\.Node\.start_api_server"):
        internals.without_idle_daemons().__enter__()
