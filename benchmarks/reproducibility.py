"""Byte-for-byte checks through the real command in fresh processes, and the crash test.

python -m benchmarks.reproducibility [repeat] [overlap] [crash] [node]
"""

import json
import random
import signal
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.commands import Command, assert_identical, run, steps_done
from tests.task import STATEFUL, task_settings
from tests.tiny import save_tiny
from tests.two_nodes import two_nodes
from verl_ext.checkpoint.names import checkpoints

ONE_THREAD = {"OMP_NUM_THREADS": "1"}
KILLS = 20


class Runs:
    """Starts runs of one tiny model in one folder, and compares them."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.model = folder, save_tiny(folder / "model")

    def settings(self, name: str, *settings: str) -> list[str]:
        (data := self.folder / f"{name}.data").mkdir(exist_ok=True)
        return task_settings(data, self.model, self.folder / name, *STATEFUL, "trainer.save_freq=1", *settings)

    def train(self, name: str, *settings: str, **env: str) -> Path:
        run(self.settings(name, *settings), self.folder / f"{name}.log", env=ONE_THREAD | env)
        return self.folder / name

    def resume(self, name: str, source: Path, step: int, *settings: str) -> Path:
        return self.train(
            name, *settings, "trainer.resume_mode=resume_path", f"trainer.resume_from_path={source}/global_step_{step}"
        )

    def expect(self, what: str, first: Path, second: Path) -> None:
        assert_identical(first, second)
        print(f"identical: {what}", flush=True)


def repeat(runs: Runs) -> None:
    first = runs.train("first", PYTHONHASHSEED="1")
    varied = runs.train(
        "varied", "rollout.num_workers=3", "data.dataloader_num_workers=2", PYTHONHASHSEED="2", TASK_JITTER_S="0.05"
    )
    runs.expect(
        "a second run, with 3 rollout workers, 2 loader workers, another hash seed and reward delays", first, varied
    )
    verdict = run(
        ["compare", first, runs.train("seed", "trainer.seed=1")], runs.folder / "compare.log", 1, module="verl_ext"
    )
    print(f"another seed: {verdict.strip()}", flush=True)
    cursors = {
        step: json.loads((folder / "state.json").read_text())["cursor"] for step, folder in checkpoints(first).items()
    }
    at_end, within = (
        [step for step in cursors if step < 6 and (cursors[step] % 12 == 0) == end] for end in (True, False)
    )
    runs.expect(f"resumed at an epoch's end (step {at_end[0]})", first, runs.resume("end", first, at_end[0]))
    for attempt in (1, 2):
        runs.expect(
            f"resumed in mid-epoch (step {within[0]}), time {attempt}",
            first,
            runs.resume(f"mid{attempt}", first, within[0]),
        )


def overlap(runs: Runs) -> None:
    for lag in (1, 2):
        one, two = ((f"trainer.max_staleness={lag}", f"rollout.num_workers={workers}") for workers in (1, 2))
        first = runs.train(f"lag{lag}", *one)
        runs.expect(
            f"staleness {lag}, a second run with 2 workers",
            first,
            runs.train(f"lag{lag}_two", *two, TASK_JITTER_S="0.02"),
        )
        runs.expect(f"staleness {lag}, resumed with 1 worker", first, runs.resume(f"lag{lag}_resumed", first, 2, *one))
        runs.expect(
            f"staleness {lag}, resumed with 2 workers", first, runs.resume(f"lag{lag}_resumed_two", first, 3, *two)
        )


LONG = f"trainer.total_training_steps={5 * KILLS // 2}", "trainer.max_actor_ckpt_to_keep=2", "actor.optim.lr=1e-4"


def killed_again_and_again(runs: Runs, name: str) -> Path:
    """Kill a run many times, every other time during a save, and then let it finish."""
    folder, moments = runs.folder / name, random.Random(name)
    for kill in range(KILLS // 2):
        saved = max(checkpoints(folder), default=0)
        with Command(runs.settings(name, *LONG), runs.folder / f"{name}.log", env=ONE_THREAD) as job:
            job.until(lambda job=job: "\nstep " in job.output)
            if kill:  # let it save first, so that each kill meets a later checkpoint
                job.until(lambda saved=saved: max(checkpoints(folder), default=0) > saved)
            time.sleep(moments.uniform(0, 0.8))
            if kill % 2:
                job.until(lambda: any(folder.glob(".partial-*")))
            job.process.kill()
            job.finish(-signal.SIGKILL)
        state = "during a save" if any(folder.glob(".partial-*")) else "between saves"
        print(f"{name}: killed after step {steps_done(folder)}, {state}; has {list(checkpoints(folder))}", flush=True)
    return runs.train(name, *LONG)


def crash(runs: Runs) -> None:
    with ThreadPoolExecutor(2) as threads:  # two runs share the kills, since start-up leaves a core idle
        crashed = list(threads.map(lambda name: killed_again_and_again(runs, name), "ab"))
    whole = runs.train("whole", *LONG)
    for folder in crashed:
        runs.expect(f"run {folder.name}, after {KILLS // 2} kills", whole, folder)


def node(runs: Runs) -> None:
    """Learner and rollout worker have a node each, and the one without the driver is killed."""
    settings = "rollout.nnodes=1", "trainer.max_staleness=1", "trainer.total_training_steps=12", "actor.optim.lr=1e-4"
    with two_nodes(runs.folder / "cluster.log") as (cluster, address, _):
        whole, folder = runs.train("two_nodes", *settings, RAY_ADDRESS=address), runs.folder / "node_lost"
        env = ONE_THREAD | {"RAY_ADDRESS": address, "TASK_JITTER_S": "0.05"}
        with Command(runs.settings(folder.name, *settings), runs.folder / "node_lost.log", env=env) as job:
            job.until(lambda: steps_done(folder) >= 3)
            cluster.survey()  # note the node's workers, to end them later if any outlives it
            cluster.process.send_signal(signal.SIGUSR1)
            [restart, *_] = [line for line in job.finish().splitlines() if "Restarting the workers" in line]
    runs.expect(f"after the loss of a node ({restart})", whole, folder)


def main() -> None:
    checks = {"repeat": repeat, "overlap": overlap, "crash": crash, "node": node}
    with tempfile.TemporaryDirectory() as folder:
        runs = Runs(Path(folder))
        for name in sys.argv[1:] or checks:
            checks[name](runs)


if __name__ == "__main__":
    main()
