"""`make check-gpu` goes on after a check that fails, dies or hangs."""

import os
import time

from benchmarks.check_gpu.models import Model, Setup
from benchmarks.check_gpu.stages import Stage, run_stages


def raises(setup):
    yield "so far, so good"
    raise AssertionError


def dies(setup):
    os.write(2, b"an illegal memory access\n")
    os._exit(3)


def hangs(setup):
    time.sleep(600)


def passes(setup):
    yield "still running"


def test_each_failure_is_named_and_the_later_checks_run(tmp_path, capfd):
    setup = Setup(tmp_path, "cpu", Model("m", {}))
    stages = [Stage(0, [(hangs, setup)]), Stage(300, [(raises, setup), (dies, setup)]), Stage(300, [(passes, setup)])]
    assert run_stages(stages, "", time.time()) == ["hangs (m)", "raises (m)", "dies (m)"]
    printed = capfd.readouterr().out
    assert all(text in printed for text in ("had not ended", "so far, so good", "illegal memory", "still running"))
    assert run_stages(stages, "passes", time.time()) == []
    assert run_stages(stages, "typo", time.time()) == ["no check has 'typo' in its name"]
