"""Generation alone, by our engine and by vLLM: 8 prompts, 8 answers each, 64 tokens, with their log-probs."""

import asyncio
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
    """Other prompts in every round, so that no cache holds them."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    prompts = [token_ids(tokenizer, json.loads(line)["prompt"]) for line in Path(data).read_text().splitlines()]
    return [prompts[PROMPTS * index : PROMPTS * (index + 1)] for index in range(count)]


def ours(data: str, count: int) -> dict[str, Any]:
    from benchmarks.plans import model_plan
    from verl_ext.engines.base import Request, Sampling
    from verl_ext.engines.torch.engine import TorchEngine

    async def measure() -> list[float]:
        engine = await TorchEngine.start(model_plan(MODEL).engine, local_threads())
        rates, sampling = [], Sampling(max_tokens=TOKENS)
        for prompts in _rounds(data, count):
            started = time.perf_counter()
            requests = [
                Request(id=str(index), prompt=prompts[index // SIBLINGS], sampling=sampling, seed=index)
                for index in range(PROMPTS * SIBLINGS)
            ]
            answers = await asyncio.gather(*map(engine.generate, requests))
            rates.append(sum(len(answer.tokens) for answer in answers) / (time.perf_counter() - started))
        await engine.close()
        return rates

    return {"tokens_per_s": asyncio.run(measure())}


def vllm(data: str, count: int, settings: dict[str, Any]) -> dict[str, Any]:
    from vllm import LLM, SamplingParams

    common = {"dtype": "float32", "max_model_len": 512, "skip_tokenizer_init": True, "generation_config": "vllm"}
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
