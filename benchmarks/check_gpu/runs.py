"""The checks that train: a repeat across a resume, and the time of a step beside TRL's."""

import json
import os
import random
import statistics
import string
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

import verl_ext
from benchmarks.check_gpu.models import Setup
from benchmarks.workloads import SIBLINGS, chat
from verl_ext.cli.doctor import doctor
from verl_ext.tracking.compare import compare_runs

_PROMPTS = 8
_REPEATED_STEPS, _STOP_AFTER, _TIMED_STEPS = 4, 2, 3
_TEMPLATE_TOKENS = 12
_REPEATED = "trainer.deterministic=true", "trainer.max_staleness=1", f"trainer.total_training_steps={_REPEATED_STEPS}"
_REPEATED += "rollout.n=4", "data.max_response_length=24", "actor.ppo_mini_batch_size=4", "actor.entropy_coeff=0.01"


def preflight(setup: Setup) -> Iterator[str]:
    assert doctor(setup.overrides(f"trainer.default_local_dir={setup.path('doctor')}"), "dapo") == 0
    yield "the doctor found nothing"


def repeat_unbroken(setup: Setup) -> Iterator[str]:
    history = _train(setup, "unbroken", *_REPEATED).history
    gap = max(row["rollout/log_prob_gap_mean"] for row in history)
    yield f"{len(history)} steps at staleness 1, with a mean log-prob gap of up to {gap:.2g}"
    assert all(row["actor/grad_norm"] > 0 == row["training/inexact"] for row in history)


def repeat_stopped(setup: Setup) -> Iterator[str]:
    _compile_apart(setup)
    result = _train(setup, "resumed", *_REPEATED, on_step=lambda metrics: metrics["step"] == _STOP_AFTER)
    yield f"the same run, stopped after step {result.steps}"
    assert result.steps == _STOP_AFTER


def repeat_resumed(setup: Setup) -> Iterator[str]:
    _compile_apart(setup)
    steps: list[int] = []
    _train(setup, "resumed", *_REPEATED, on_step=lambda metrics: steps.append(metrics["step"]))
    assert steps == list(range(_STOP_AFTER + 1, _REPEATED_STEPS + 1)), f"It trained the steps {steps}."
    assert not (difference := compare_runs(setup.path("unbroken"), setup.path("resumed"))), difference
    yield "a resume gives the same bits as the unbroken run"


def step_of_ours(setup: Setup) -> Iterator[str]:
    settings = f"rollout.n={SIBLINGS}", f"trainer.total_training_steps={_TIMED_STEPS}", "rollout.kv_cache_gib=4"
    rows = _train(setup, "timed", *settings).history[1:]  # the first step compiles
    names = "timing_s/step", "response_length/mean", "timing_s/gen", "timing_s/update_actor"
    seconds, length, generation, training = (statistics.mean(row[name] for row in rows) for name in names)
    setup.path("seconds").write_text(str(seconds))
    yield _describe_step(setup, seconds, length)
    rate, mfu = _PROMPTS * SIBLINGS * length / generation, rows[-1].get("perf/mfu/actor")
    yield f"generation {generation:.2f} s, at {rate:,.0f} tokens a second; update {training:.2f} s" + (
        f", at an MFU of {mfu:.1%}" if mfu else ""
    )


def step_of_trl(setup: Setup) -> Iterator[str]:
    """The same model, prompts, lengths and micro-batch, with float32 weights under autocast, and without vLLM too."""
    from benchmarks.trl_peer import steps_in_bfloat16  # only this check needs TRL: pip install 'verl-ext[bench]'

    seconds, length = (
        statistics.mean(values[1:])
        for values in steps_in_bfloat16(str(setup.path()), str(_data(setup)), _PROMPTS, setup.length, _TIMED_STEPS)
    )
    yield _describe_step(setup, seconds, length)
    yield f"that is {seconds / float(setup.path('seconds').read_text()):.2f} times as long as ours"


def random_reward() -> float:
    """A random reward, since a random model's tokens have no text. Reward calls are seeded, so it is reproducible."""
    return random.random()


def _compile_apart(setup: Setup) -> None:
    """Do not take the unbroken run's compiled kernels, which would hide a compiler that does not repeat itself."""
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(setup.path("compiled"))


def _rows(setup: Setup) -> list[dict[str, Any]]:
    """Prompts of the full length. The tokenizer has a token for each character."""
    rng, count = random.Random(0), _PROMPTS * _REPEATED_STEPS
    texts = ["".join(rng.choices(string.ascii_lowercase, k=setup.length - _TEMPLATE_TOKENS)) for _ in range(count)]
    return [{"prompt": chat(text), "data_source": "random", "reward_model": {"ground_truth": "-"}} for text in texts]


def _data(setup: Setup) -> Path:
    (path := setup.path("prompts.jsonl")).write_text("".join(json.dumps(row) + "\n" for row in _rows(setup)))
    return path


def _train(setup: Setup, name: str, *settings: str, on_step: Any = None) -> Any:
    common = f"trainer.default_local_dir={setup.path(name)}", f"data.train_batch_size={_PROMPTS}"
    common += "data.val_split=0", "algorithm.filter_groups.enable=false"
    overrides = setup.overrides(*common, *settings)
    return verl_ext.train(*overrides, data=_rows(setup), reward=random_reward, on_step=on_step)


def _describe_step(setup: Setup, seconds: float, length: float) -> str:
    text = f"{seconds:.2f} s a step of {_PROMPTS} x {SIBLINGS} answers of {length:.0f} tokens"
    text += f", which is {_PROMPTS * SIBLINGS * length / seconds:,.0f} tokens a second"
    return text + (
        f"; {torch.cuda.max_memory_allocated() / 2**30:.1f} GiB at the peak" if setup.device == "cuda" else ""
    )
