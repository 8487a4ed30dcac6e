"""One update on 4,096-token answers, by the packed or the plain path."""

import resource
import sys
import time

import numpy as np
import torch

from benchmarks.plans import model_plan
from benchmarks.workloads import MODEL
from tests import samples
from verl_ext.learner.learner import Learner
from verl_ext.learner.ranks import Ranks
from verl_ext.learner.worker import make_deterministic
from verl_ext.system.machine import local_threads

PROMPT, ANSWER, ANSWERS, LAYERS = 128, 4096, 2, 3


def update(packed: bool, count: int) -> dict[str, list[float] | int]:
    """Time `count` updates. The token budget holds both answers, so the packed path puts them in one tree."""
    plan = model_plan(
        MODEL,
        f"+actor_rollout_ref.model.override_config.num_hidden_layers={LAYERS}",
        f"model.use_remove_padding={packed}",
        f"data.max_response_length={ANSWER}",
        f"actor.ppo_max_token_len_per_gpu={ANSWERS * (PROMPT + ANSWER)}",
    )
    torch.set_num_threads(local_threads())
    make_deterministic(plan.deterministic)
    learner, rng, seconds = Learner(plan.learner, Ranks(plan.learner.mesh), count), np.random.default_rng(0), []
    assert learner.policy.network.packed == packed
    for step in range(1, count + 1):
        prompt = rng.integers(10, 40_000, PROMPT)
        batch = [
            samples.sample(n, 0, n, samples.segment(prompt, rng.integers(10, 40_000, ANSWER))) for n in range(ANSWERS)
        ]
        started = time.perf_counter()
        samples.update(learner, batch, step)
        seconds.append(time.perf_counter() - started)
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return {"step_s": seconds, "bytes": torch.cuda.max_memory_allocated() if plan.device == "cuda" else resident}
