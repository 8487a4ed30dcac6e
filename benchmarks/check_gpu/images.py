"""The checks with images, on tiny models: Gemma's two-way attention, and Qwen3-VL with its tower trained."""

from collections.abc import Iterator

import verl_ext
from benchmarks.check_gpu.models import Setup
from benchmarks.check_gpu.runs import random_reward
from tests.vision_families import noise, save_vision_family
from verl_ext.tracking.compare import compare_runs


def frozen_tower(setup: Setup) -> Iterator[str]:
    yield from _repeat(setup, "gemma3")


def trained_tower(setup: Setup) -> Iterator[str]:
    yield from _repeat(setup, "qwen3_vl", "actor.freeze_vision_tower=false")


def _repeat(setup: Setup, family: str, *settings: str) -> Iterator[str]:
    """Train two steps twice: at once, and with a resume between them and no cache of features."""
    rows = [{"prompt": f"Row {n}?", "images": [noise(n + more) for more in range(n % 3)]} for n in range(6)]
    settings += f"model.path={save_vision_family(setup.path(family), family)}", "trainer.deterministic=true"
    settings += "data.max_prompt_length=128", "data.max_response_length=8", "data.train_batch_size=3", "rollout.n=4"
    settings += "data.val_split=0", "algorithm.filter_groups.enable=false"

    def train(name: str, steps: int, *more: str) -> list[dict[str, float]]:
        run = f"trainer.default_local_dir={setup.path(f'{family} {name}')}", f"trainer.total_training_steps={steps}"
        return verl_ext.train(*setup.overrides(*settings, *run, *more), data=rows, reward=random_reward).history

    gap = max(row["rollout/log_prob_gap_mean"] for row in train("unbroken", 2))
    yield f"{family}: a mean log-prob gap of up to {gap:.2g}"
    train("resumed", 1)
    train("resumed", 2, "model.image_cache_mib=0")
    assert not (difference := compare_runs(setup.path(f"{family} unbroken"), setup.path(f"{family} resumed"))), (
        difference
    )
    yield "a resume gives the same bits as the unbroken run"
