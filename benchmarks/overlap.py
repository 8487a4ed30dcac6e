"""Steps a minute at staleness 0 and 1, with a reward that waits as long as the update takes.

python -m benchmarks.overlap

The model is random and mid-sized, and the update makes eight passes, so that generation is a small part of a step.
"""

import statistics
import tempfile
from pathlib import Path

from tests.commands import run
from tests.task import metrics_of, task_settings
from tests.tiny import save_tiny

JUDGE = """
import asyncio, pathlib

async def compute_score(solution_str, **_):
    await asyncio.sleep(float(pathlib.Path({path!r}).read_text()))
    return len(solution_str) % 2
"""


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        model = save_tiny(folder / "model", hidden_size=256, intermediate_size=1024, num_hidden_layers=6)
        (folder / "judge.py").write_text(JUDGE.format(path=str(folder / "wait")))

        def timings(label: str, wait_s: float, steps: int, staleness: int) -> dict[str, float]:
            (folder / "wait").write_text(str(wait_s))
            settings = (
                f"reward.custom_reward_function.path={folder}/judge.py",
                "actor.ppo_epochs=8",
                "actor.optim.lr=1e-6",
            )
            settings += "algorithm.filter_groups.enable=false", "trainer.val_before_train=false"
            settings += f"trainer.total_training_steps={steps}", f"trainer.max_staleness={staleness}"
            run(task_settings(folder, model, folder / label, *settings), folder / "log")
            rows = metrics_of(folder / label)[2:]
            return {name: statistics.mean(row[f"timing_s/{name}"] for row in rows) for name in ("step", "update_actor")}

        wait_s = timings("calibration", 0, 5, 0)["update_actor"]
        print(f"The update takes {wait_s:.2f} s, and so will the reward.")
        results = [timings(f"staleness_{staleness}", wait_s, 10, staleness) for staleness in (0, 1)]
        for staleness, result in enumerate(results):
            rate, update_s = 60 / result["step"], result["update_actor"]
            print(f"staleness {staleness}: {rate:.1f} steps a minute (update {update_s:.2f} s)")
        print(f"ratio: {results[0]['step'] / results[1]['step']:.2f}")


if __name__ == "__main__":
    main()
