"""Measurements of whole verl-ext runs, started from the command line as users start them."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from benchmarks.machine import has_vllm
from benchmarks.processes import ROOT, MeasurementFailed, Watched, call, watch
from benchmarks.workloads import MODEL, SIBLINGS, TARGET_ACCURACY, WORKLOADS
from tests.plans import spell
from verl_ext.checkpoint.names import METRICS
from verl_ext.system.machine import gpu_count
from verl_ext.tracking.history import read_steps

_ENGINE = "generate" if gpu_count() and has_vllm() else "engine step"  # vLLM's steps are not on the timeline
_ACCURACY = "val-core/addition/acc/mean@1"


@contextmanager
def training(folder: Path, *settings: str, track_memory: bool = False) -> Iterator[tuple[Watched, Path]]:
    """Start a run, and yield it with its folder. The run is killed when the block ends."""
    run_dir = folder / "run"
    shutil.rmtree(run_dir, ignore_errors=True)
    arguments = spell([*settings, f"trainer.default_local_dir={run_dir}"])
    with watch("recipes.dapo", arguments, folder / "log", track_memory=track_memory) as run:
        yield run, run_dir


def rows_of(run_dir: Path) -> list[dict[str, Any]]:
    return [row for row in read_steps(run_dir / METRICS) if row["step"]] if (run_dir / METRICS).exists() else []


def common() -> list[str]:
    settings = ["experiment=quickstart", f"model.path={MODEL}", "trainer.val_before_train=false"]
    if not gpu_count():
        return [*settings, "trainer.deterministic=true"]
    return [*settings, "trainer.n_gpus_per_node=1", f"rollout.name={'vllm' if has_vllm() else 'torch'}"]


def steps(folder: Path, name: str, data: str, count: int, *changes: str) -> dict[str, Any]:
    """Measure the first `count` steps on a workload."""
    workload = WORKLOADS[name]
    settings = [
        *common(),
        f"data.train_files={data}",
        "data.shuffle=false",
        f"data.train_batch_size={workload.prompts // workload.kept_one_in}",
        f"data.max_prompt_length={workload.prompt_limit}",
        f"data.max_response_length={workload.response_limit}",
        f"rollout.n={SIBLINGS}",
        "actor.optim.lr=1e-6",
        f"algorithm.filter_groups.enable={workload.kept_one_in > 1}",
        "algorithm.filter_groups.metric=seq_reward",
        # One more step than we wait for, so that the run is killed before its last validation and save.
        f"trainer.total_training_steps={count + 1}",
        "trainer.profile_steps=[1]",
        "data.val_max_samples=0",
        f"reward.custom_reward_function.path={ROOT}/benchmarks/varied_reward.py",
        *([f"rollout.agent.function={ROOT}/benchmarks/waiting_tool.py:play"] if workload.turns > 1 else []),
        *changes,
    ]
    with training(folder, *settings, track_memory=True) as (run, run_dir):
        run.until(lambda: len(rows_of(run_dir)) >= count)
        rows, learner_bytes = rows_of(run_dir)[:count], run.peak_of("ray::LearnerActor")
    return {
        "step_s": [row["timing_s/step"] for row in rows],
        "generation_s": [row["timing_s/gen"] for row in rows],
        "update_s": [row["timing_s/update_actor"] for row in rows],
        "response_length": [row["response_length/mean"] for row in rows],
        "tokens_generated": [row["sampling/tokens_generated"] for row in rows],
        "tokens_wasted": [row["sampling/tokens_wasted"] for row in rows],
        "first_token_s": min(end for name, _, end in _spans(_events(run_dir, 1)) if name == _ENGINE) - run.launched,
        "peak_bytes": run.peak_bytes,
        "learner_bytes": learner_bytes,
    } | call("flops.of_steps", folder, str(run_dir), count)


def to_target(folder: Path, *changes: str) -> dict[str, Any]:
    """Train until the held-out accuracy reaches the target. The time spent on validation is subtracted."""
    settings = *common(), "trainer.runtime=local", "trainer.test_freq=1", "trainer.total_training_steps=40"
    with training(folder, *settings, *changes) as (run, run_dir):
        run.until(lambda: any(row.get(_ACCURACY, 0) >= TARGET_ACCURACY for row in rows_of(run_dir)))
        seconds, rows = run.elapsed, [row for row in rows_of(run_dir) if _ACCURACY in row]
    if rows[-1][_ACCURACY] < TARGET_ACCURACY:
        raise MeasurementFailed(f"verl-ext did not reach the target in {len(rows)} steps.")
    return {
        "seconds": seconds - sum(row["timing_s/testing"] for row in rows),
        "step_s": [row["timing_s/step"] for row in rows],
        "accuracy": [row[_ACCURACY] for row in rows],
    }


def quick_answers(folder: Path) -> dict[str, float]:
    """Return the seconds that `--help` and a config error take."""
    seconds = {}
    for name, argument in {"help_s": "--help", "error_s": "trainer.no_such_key=1"}.items():
        with watch("recipes.dapo", [argument], folder / "log") as command:
            command.process.wait(60)
            seconds[name] = command.elapsed
    return seconds


def _events(run_dir: Path, step: int) -> list[dict[str, Any]]:
    try:
        return json.loads((run_dir / "profile" / f"step_{step}.json").read_text())["traceEvents"]
    except (OSError, ValueError):  # not yet written
        return []


def _spans(events: list[dict[str, Any]]) -> list[tuple[str, float, float]]:
    begins, ends = ([event for event in events if event["ph"] == phase] for phase in "be")
    return [(begin["name"], begin["ts"] / 1e6, end["ts"] / 1e6) for begin, end in zip(begins, ends, strict=True)]
