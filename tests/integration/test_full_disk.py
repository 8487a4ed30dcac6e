"""Runs on a real file system that fills up."""

import asyncio
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path

import pytest

from tests.commands import assert_identical, steps_done
from tests.task import STATEFUL
from verl_ext.checkpoint.names import checkpoints
from verl_ext.core.errors import RunError, UserError


@pytest.fixture
def disk(tmp_path):
    """A tmpfs of 12 MB. Mounted in a namespace of its own, it needs no rights and cannot be left behind."""
    script = f"mount -t tmpfs -o size=12m none {tmp_path} && echo && cat"
    with subprocess.Popen(
        ["unshare", "-rm", "sh", "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as held:
        if not held.stdout.readline():
            pytest.skip("This system allows no mount namespaces.")
        yield Path(f"/proc/{held.pid}/root{tmp_path}")


def fill(disk, leaving=0):
    with suppress(OSError), (disk / "filler").open("ab", buffering=0) as filler:
        while shutil.disk_usage(disk).free > leaving:
            filler.write(bytes(4096))


async def until(condition):
    async with asyncio.timeout(120):
        while not condition():
            await asyncio.sleep(0.005)


def test_every_writer_survives_and_the_history_is_whole_once_there_is_room(lab, unbroken, disk, caplog):
    async def fill_until_the_last_save(_, run_dir):
        await until(lambda: steps_done(run_dir))
        fill(disk)
        await until(lambda: "Trying again" in caplog.text)
        assert not list(run_dir.glob("rollouts/[3-6].jsonl"))
        (disk / "filler").unlink()

    every_writer = "trainer.save_freq=3", "trainer.logger=[console,tensorboard]", "trainer.profile_steps=[4]"
    run = lab.run(*STATEFUL, *every_writer, run_dir=disk / "run", meanwhile=fill_until_the_last_save)
    assert_identical(unbroken, run)
    assert "waits in memory" in (run / "warnings.jsonl").read_text() and (run / "profile/step_4.json").exists()
    assert not [*run.glob(".partial*"), *run.rglob("*.tmp")]
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    assert [point.step for point in EventAccumulator(str(run / "tensorboard")).Reload().Scalars("actor/lr")] == [
        *range(1, 7)
    ]


def test_a_disk_that_stays_full_is_foreseen_and_leaves_the_last_checkpoint_whole(lab, unbroken, disk, caplog):
    run = lab.run(*STATEFUL, "trainer.total_training_steps=4", run_dir=disk / "run")
    fill(disk, leaving=400_000)
    keeping = "trainer.save_freq=1", "trainer.max_actor_ckpt_to_keep=1", "trainer.resource_timeout_s=0.1"
    with pytest.raises(RunError, match=r"could not be written.*No space left"):
        lab.run(*STATEFUL, *keeping, run_dir=run)
    assert "but the run may write" in caplog.text and list(checkpoints(run)) == [4] and not list(run.glob(".partial*"))
    fill(disk)
    with pytest.raises(UserError, match="No space left"):
        lab.run(*STATEFUL, run_dir=run)
    (disk / "filler").unlink()
    assert_identical(unbroken, lab.run(*STATEFUL, run_dir=run))
