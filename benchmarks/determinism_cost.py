"""What deterministic mode costs the torch engine and the learner, on the quick start's model.

python -m benchmarks.determinism_cost

Each mode runs in a process of its own, since some of its settings are read when torch loads. Times are the best of
two, for 4 prompts of 32 tokens with 8 answers of 12 tokens each.
"""

import os
import subprocess
import sys
import time

from tests.plans import tiny_plan
from verl_ext.config.plan import Plan
from verl_ext.runtime.machine import core_count, kernel_environment


def measure(plan: Plan) -> None:
    import torch

    from verl_ext.algorithms.sample import Sample
    from verl_ext.core.records import Tag
    from verl_ext.engines.base import Completion, Request, Sampling
    from verl_ext.engines.torch.model import TorchModel
    from verl_ext.learner.learner import Learner, configure_torch
    from verl_ext.learner.ranks import Ranks

    torch.set_num_threads(core_count())
    prompts = torch.randint(100, 9000, (4, 32), generator=torch.Generator().manual_seed(0))
    generation, update, answers = [], [], dict[str, Completion]()
    with torch.no_grad():
        batcher = TorchModel(plan).batcher
        for _ in range(2):
            batcher.cache.reset()
            started = time.perf_counter()
            for j in range(32):
                batcher.add(
                    Request(id=str(j), prompt=prompts[j // 8].tolist(), sampling=Sampling(max_tokens=12), seed=j)
                )
            while batcher.busy:
                answers |= batcher.step()
            generation.append(time.perf_counter() - started)
    configure_torch(plan, core_count())
    learner = Learner(plan, Ranks(plan), {}, None)
    tags = [Tag(key=str(j), draw=j // 8, score=j % 2, prompt_length=32, response_length=12) for j in range(32)]
    for step in (1, 2):
        columns = [
            {"response": answers[tag.key].tokens, "rollout_log_probs": answers[tag.key].log_probs} for tag in tags
        ]
        samples = [
            Sample(tag, {"prompt": prompts[tag.draw]} | {name: torch.tensor(values) for name, values in own.items()})
            for tag, own in zip(tags, columns, strict=True)
        ]
        update.append(learner.update(step, tags, samples, 0).metrics["timing_s/update_actor"])
    print(f"deterministic={plan.deterministic}: generation {min(generation):.2f} s, update {min(update):.2f} s")


if __name__ == "__main__":
    for mode in sys.argv[1:] or ("true", "false"):
        chosen = tiny_plan("HuggingFaceTB/SmolLM2-135M-Instruct", f"trainer.deterministic={mode}")
        if sys.argv[1:]:
            measure(chosen)
        else:
            subprocess.run(
                [sys.executable, "-m", __spec__.name, mode],
                env=os.environ | kernel_environment(chosen.deterministic),
                check=True,
            )
