"""One update on 4,096-token answers, by the packed or the plain path."""

import resource
import sys
import time

import numpy as np
import torch

from benchmarks.plans import model_plan
from benchmarks.workloads import MODEL
from verl_ext.algorithms.sample import Sample
from verl_ext.core.records import Tag
from verl_ext.learner.learner import Learner, configure_torch
from verl_ext.learner.ranks import Ranks
from verl_ext.runtime.machine import local_threads

PROMPT, ANSWER, ANSWERS, LAYERS = 128, 4096, 2, 3


def update(packed: bool, count: int) -> dict[str, list[float] | int]:
    """The token budget holds both answers, so the packed path puts them in one tree."""
    plan = model_plan(
        MODEL,
        f"+actor_rollout_ref.model.override_config.num_hidden_layers={LAYERS}",
        f"model.use_remove_padding={packed}",
        f"data.max_response_length={ANSWER}",
        f"actor.ppo_max_token_len_per_gpu={ANSWERS * (PROMPT + ANSWER)}",
    )
    configure_torch(plan, local_threads())
    learner, rng, seconds = Learner(plan, Ranks(plan), {}, count), np.random.default_rng(0), []
    assert learner.policy.network.packed == packed
    for step in range(1, count + 1):
        prompt, samples = torch.from_numpy(rng.integers(10, 40_000, PROMPT)), []
        for index in range(ANSWERS):
            tag = Tag(key=str(index), draw=0, score=index, prompt_length=PROMPT, response_length=ANSWER)
            response = torch.from_numpy(rng.integers(10, 40_000, ANSWER))
            columns = {"prompt": prompt, "response": response, "rollout_log_probs": torch.zeros(ANSWER)}
            samples.append(Sample(tag, columns))
        started = time.perf_counter()
        learner.update(step, [sample.tag for sample in samples], samples, 0.0)
        seconds.append(time.perf_counter() - started)
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return {"step_s": seconds, "bytes": torch.cuda.max_memory_allocated() if plan.device == "cuda" else resident}
