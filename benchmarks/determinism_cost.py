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
from verl_ext.kernels import process_variables
from verl_ext.system.machine import core_count


def measure(plan: Plan) -> None:
    import torch

    from tests import samples
    from verl_ext.engines.base import Completion, Request, Sampling
    from verl_ext.engines.torch.model import TorchModel
    from verl_ext.learner.learner import Learner
    from verl_ext.learner.ranks import Ranks
    from verl_ext.learner.worker import make_deterministic

    torch.set_num_threads(core_count())
    prompts = torch.randint(100, 9000, (4, 32), generator=torch.Generator().manual_seed(0))
    generation, update, answers = [], [], dict[str, Completion]()
    with torch.no_grad():
        batcher = TorchModel(plan.engine).batcher
        for _ in range(2):
            batcher.forget()
            started = time.perf_counter()
            for j in range(32):
                batcher.add(
                    Request(id=str(j), prompt=prompts[j // 8].tolist(), sampling=Sampling(max_tokens=12), seed=j)
                )
            while batcher.busy:
                answers |= batcher.step()
            generation.append(time.perf_counter() - started)
    make_deterministic(plan.deterministic)
    learner = Learner(plan.learner, Ranks(plan.learner.mesh), None)
    for step in (1, 2):
        batch = [
            samples.sample(j, j // 8, j % 2, samples.segment(prompts[j // 8], answers[str(j)].tokens))
            for j in range(32)
        ]
        update.append(samples.update(learner, batch, step).metrics["timing_s/update_actor"])
    print(f"deterministic={plan.deterministic}: generation {min(generation):.2f} s, update {min(update):.2f} s")


if __name__ == "__main__":
    for mode in sys.argv[1:] or ("true", "false"):
        chosen = tiny_plan(
            "HuggingFaceTB/SmolLM2-135M-Instruct", f"trainer.deterministic={mode}", "trainer.max_log_prob_gap=0"
        )
        if sys.argv[1:]:
            measure(chosen)
        else:
            subprocess.run(
                [sys.executable, "-m", __spec__.name, mode],
                env=os.environ | process_variables("cpu", chosen.deterministic, trains=False, contended=False),
                check=True,
            )
