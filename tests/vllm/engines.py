"""Starting a real vLLM engine on a tiny model, and comparing it with transformers."""

import asyncio
from contextlib import contextmanager

import psutil
import torch

from verl_ext.config.plan import make_plan
from verl_ext.config.schema import Config
from verl_ext.engines.base import Request, Sampling
from verl_ext.engines.vllm.engine import VllmEngine

PROMPT = [4 + index % 40 for index in range(70)]  # long enough to leave whole blocks in the prefix cache
TEMPERATURE = 0.7


def plan_for(path, gpus=0, model=None, **rollout):
    rollout = {"name": "vllm", "kv_cache_gib": 0.01, "max_num_seqs": 8, "max_num_batched_tokens": 64} | rollout
    settings = {
        "data": {"max_prompt_length": 128, "max_response_length": 512},
        "actor_rollout_ref": {"model": {"path": path} | (model or {}), "rollout": rollout},
    }
    return make_plan(Config.model_validate(settings), gpus).engine


def request(name="a", seed=1, prompt=PROMPT, priority=0, **sampling):
    sampling = Sampling(**{"max_tokens": 12, "temperature": TEMPERATURE} | sampling)
    return Request(id=name, prompt=prompt, sampling=sampling, seed=seed, priority=priority)


@contextmanager
def started(plan):
    with asyncio.Runner() as runner:
        engine = runner.run(VllmEngine.start(plan, threads=1))
        try:
            yield engine, runner.run
        finally:
            runner.run(engine.close())


@torch.no_grad()
def logits_of(model, prompt, answer):
    return model(torch.tensor([prompt + answer.tokens])).logits[0, len(prompt) - 1 : -1] / TEMPERATURE


def gap(model, answer, prompt=PROMPT):
    expected = logits_of(model, prompt, answer).log_softmax(-1)[range(len(answer.tokens)), answer.tokens]
    return (expected - torch.tensor(answer.log_probs)).abs().max().item()


@torch.no_grad()
def perturb(model):
    for parameter in model.parameters():
        parameter.add_(0.03 * torch.randn_like(parameter))


def buckets_of(tensors, size=2):
    """So small that fused layers span buckets."""
    tensors = list(tensors)
    return (dict(tensors[start : start + size]) for start in range(0, len(tensors), size))


def check_updates(engine, run, model):
    assert gap(model, run(engine.generate(request()))) > 0.1  # it has not read the files, since it awaits weights
    run(engine.load_weights(buckets_of(model.named_parameters())))
    for _ in range(3):
        before = run(engine.generate(request()))
        assert gap(model, before) < 1e-3
        perturb(model)
        assert gap(model, before) > 1e-2
        run(engine.sleep())
        run(engine.load_weights(buckets_of(model.named_parameters())))
    assert gap(model, run(engine.generate(request()))) < 1e-3


def engine_core(owner=None):
    (core,) = (child for child in psutil.Process(owner).children() if "EngineCor" in child.name())
    return core


async def until_more_tokens(engine, count):
    target = engine.tokens_generated + count
    while engine.tokens_generated < target:
        await asyncio.sleep(0.001)
