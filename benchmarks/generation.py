"""Generation alone, by our engine and by vLLM: 8 prompts, 8 answers each, 64 tokens, with their log-probs."""

import asyncio
import itertools
import json
import os
import time
from importlib import metadata
from pathlib import Path
from typing import Any

from benchmarks.workloads import MODEL, SIBLINGS, token_ids
from verl_ext.system.machine import gpu_count, local_threads

PROMPTS, TOKENS = 8, 64


def _rounds(data: str, count: int) -> list[list[list[int]]]:
    """Return different prompts for each round, so that no cache holds them."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    prompts = [token_ids(tokenizer, json.loads(line)["prompt"]) for line in Path(data).read_text().splitlines()]
    return [prompts[PROMPTS * index : PROMPTS * (index + 1)] for index in range(count)]


def ours(data: str, count: int, *settings: str) -> dict[str, Any]:
    from benchmarks.flops import forward, joined
    from benchmarks.plans import model_plan
    from verl_ext.engines.base import Request, Sampling
    from verl_ext.engines.torch.engine import TorchEngine

    async def measure() -> dict[str, Any]:
        engine = await TorchEngine.start(model_plan(MODEL, *settings).engine, local_threads())
        rates, flop_rates, sampling = [], [], Sampling(max_tokens=TOKENS)
        for prompts in _rounds(data, count):
            started = time.perf_counter()
            requests = [
                Request(id=str(index), prompt=prompts[index // SIBLINGS], sampling=sampling, seed=index)
                for index in range(PROMPTS * SIBLINGS)
            ]
            answers = await asyncio.gather(*map(engine.generate, requests))
            seconds, pairs = time.perf_counter() - started, zip(requests, answers, strict=True)
            rates.append(sum(len(answer.tokens) for answer in answers) / seconds)
            flop_rates.append(
                forward([joined([(r.prompt.tokens, False), (a.tokens, True)]) for r, a in pairs]) / seconds
            )
        await engine.close()
        return {"tokens_per_s": rates, "flop_per_s": flop_rates}

    return asyncio.run(measure())


def tail(data: str, groups: int, tokens: int) -> dict[str, Any]:
    """Time one group at a time, as at the end of a batch, with and without drafts. The two alternate pass by pass."""
    import torch

    from benchmarks.plans import model_plan
    from verl_ext.engines.base import Request, Sampling
    from verl_ext.engines.torch.model import TorchModel

    settings = model_plan(MODEL, f"data.max_response_length={tokens}").engine
    batchers = {name: TorchModel(settings).batcher for name in ("drafted", "plain")}
    batchers["plain"].drafter = None
    torch.set_num_threads(local_threads())
    sampling, passes = Sampling(max_tokens=tokens, stop_ids=(2,)), {name: list[float]() for name in batchers}
    for prompt in _rounds(data, 1)[0][:groups]:
        answers: dict[str, dict] = {name: {} for name in batchers}
        for batcher, seed in itertools.product(batchers.values(), range(SIBLINGS)):
            batcher.add(Request(id=str(seed), prompt=prompt, sampling=sampling, seed=seed))
        while busy := [name for name, batcher in batchers.items() if batcher.busy]:
            for name in busy:
                started = time.perf_counter()
                answers[name] |= batchers[name].step()
                passes[name].append(time.perf_counter() - started)
        assert answers["drafted"] == answers["plain"]
    return {name: {"seconds": sum(seconds), "passes": len(seconds)} for name, seconds in passes.items()}


def vllm(data: str, count: int, settings: dict[str, Any]) -> dict[str, Any]:
    from vllm import LLM, SamplingParams

    common = {"max_model_len": 512, "skip_tokenizer_init": True, "generation_config": "vllm"}
    engine, rates = LLM(MODEL, disable_log_stats=True, **common | settings), []
    sampling = SamplingParams(n=SIBLINGS, max_tokens=TOKENS, ignore_eos=True, logprobs=0, detokenize=False)
    for prompts in _rounds(data, count):
        started = time.perf_counter()
        groups = engine.generate([{"prompt_token_ids": prompt} for prompt in prompts], sampling, use_tqdm=False)
        tokens = sum(len(answer.token_ids) for group in groups for answer in group.outputs)
        rates.append(tokens / (time.perf_counter() - started))
    package = metadata.packages_distributions()["vllm"][0]
    version = metadata.version(package)
    if not gpu_count() and "tcmalloc" not in os.environ.get("LD_PRELOAD", ""):
        version += " (without tcmalloc, so not at its best: install libtcmalloc-minimal4)"
    return {"tokens_per_s": rates, "version": {package: version}}
