"""A wait ends when nothing moves, however long work that moves may take."""

import asyncio
import sys

import pytest

from verl_ext.runtime.watch import while_active
from verl_ext.system.activity import ActivityMonitor

WRITING = "with open(sys.argv[1], 'wb', 0) as file:\n for _ in range(40): file.write(bytes(1 << 20)); time.sleep(0.05)"


class ThisProcess(ActivityMonitor):
    async def is_active(self):
        return self.was_busy()


async def waited_for(code, *arguments):
    child = await asyncio.create_subprocess_exec(sys.executable, "-c", f"import sys, time\n{code}", *arguments)
    try:
        return await while_active(child.wait(), [ThisProcess()], limit_s=1)
    finally:
        if child.returncode is None:
            child.kill()
            await child.wait()


def test_a_slow_write_outlasts_the_limit_and_a_stuck_one_does_not(tmp_path):
    assert asyncio.run(waited_for(WRITING, tmp_path / "file")) == 0
    with pytest.raises(TimeoutError):
        asyncio.run(waited_for("time.sleep(15)"))
