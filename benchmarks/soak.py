"""Memory (PSS of all processes) and live keys over 300 overlapped steps of a tiny model.

python -m benchmarks.soak
"""

import tempfile
from pathlib import Path

import psutil

from benchmarks.processes import pss_bytes
from tests.commands import Command, steps_done
from tests.task import STATEFUL, metrics_of, task_settings
from tests.tiny import save_tiny

STEPS = 300


def memory_mib(command: Command) -> float:
    return pss_bytes([psutil.Process(command.process.pid), *command.descendants()]) / 2**20


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        settings = (
            *STATEFUL,
            f"trainer.total_training_steps={STEPS + 5}",
            "trainer.max_staleness=1",
            "actor.optim.lr=1e-6",
        )
        settings += "trainer.test_freq=25", "trainer.save_freq=25", "trainer.max_actor_ckpt_to_keep=2"
        arguments = task_settings(folder, save_tiny(folder / "model"), folder / "run", *settings)
        with Command(arguments, folder / "log", env={"OMP_NUM_THREADS": "1"}) as job:
            memory = {}
            for step in range(50, STEPS + 1, 50):
                job.until(lambda step=step: steps_done(folder / "run") >= step)
                memory[step] = memory_mib(job)
            job.finish()
        rows = metrics_of(folder / "run")
        print("| Step | Memory, MiB | Most live keys in the last 50 steps |\n|---|---|---|")
        for step, mib in memory.items():
            print(f"| {step} | {mib:.0f} | {max(row['queue/live_keys'] for row in rows[step - 49 : step + 1])} |")


if __name__ == "__main__":
    main()
