"""The CPU time that a rollout worker spends on each token that vLLM generates.

    .venv-vllm/bin/python -m benchmarks.vllm_front_end

The engine core is another process, so the model's own work does not count.
"""

import asyncio
import tempfile
import time

from tests.plans import tiny_plan
from tests.tiny import save_tiny
from verl_ext.engines.base import Request, Sampling
from verl_ext.engines.vllm.engine import VllmEngine

ANSWERS, TOKENS = 256, 500


async def microseconds_per_token(model: str) -> list[float]:
    chosen = "rollout.name=vllm", f"rollout.max_num_seqs={ANSWERS}", f"data.max_response_length={TOKENS}"
    engine, rounds = await VllmEngine.start(tiny_plan(model, *chosen).engine, threads=1), []
    try:
        for _ in range(3):
            sampling, began = Sampling(max_tokens=TOKENS), time.process_time()
            requests = (Request(id=str(n), prompt=[5, 6, 7], sampling=sampling, seed=n) for n in range(ANSWERS))
            await asyncio.gather(*map(engine.generate, requests))
            rounds.append(1e6 * (time.process_time() - began) / (ANSWERS * TOKENS))
    finally:
        await engine.close()
    return rounds


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        print(
            *(f"{micros:.1f} µs a token" for micros in asyncio.run(microseconds_per_token(save_tiny(folder)))), sep="\n"
        )
