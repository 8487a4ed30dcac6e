"""How far R3 narrows the gap between the engine and the learner in bfloat16: `python -m benchmarks.router_replay`.

Without a MODEL, it takes a random Qwen3-MoE with the 128 experts and the top 8 of Qwen3-30B-A3B.
"""

import argparse
import random
import tempfile

import numpy as np
import torch

from tests.families import save_family
from tests.plans import tiny_plan
from tests.samples import sample, segment
from verl_ext.engines.base import Request, Sampling
from verl_ext.engines.torch.model import TorchModel
from verl_ext.learner.learner import Learner
from verl_ext.learner.ranks import Ranks

PROMPTS, SIBLINGS, TOKENS = 4, 4, 64
SIZES = {"num_hidden_layers": 8, "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 48}


@torch.no_grad()
def measure(path: str) -> None:
    precision = "actor.fsdp_config.dtype=bfloat16", "rollout.dtype=bfloat16"
    plan = tiny_plan(path, "actor.router_replay.mode=R3", *precision)
    batcher, sampling = TorchModel(plan.engine).batcher, Sampling(max_tokens=TOKENS, records_routing=True)
    prompts = [random.Random(n // SIBLINGS).choices(range(4, 44), k=32) for n in range(PROMPTS * SIBLINGS)]
    for number, prompt in enumerate(prompts):
        batcher.add(Request(id=str(number), prompt=prompt, sampling=sampling, seed=number))
    samples = []
    while batcher.busy:
        for key, answer in batcher.step().items():
            tokens = segment(prompts[int(key)], answer.tokens, log_probs=answer.log_probs, **answer.columns)
            samples.append(sample(key, 0, 0, tokens))
    ranks = Ranks(plan.learner.mesh)
    ranks.join("127.0.0.1", ranks.listen("127.0.0.1"))
    network, sequences = Learner(plan.learner, ranks, None).policy.network, [one.sequences[0] for one in samples]
    sampled = np.concatenate([sequence.routed_experts for sequence in sequences])
    print("| Replay | Routers that differ | Mean gap | Largest gap | KL |\n" + "|---" * 5 + "|")
    for label, replays in (("`disabled`", False), ("`R3`", True)):
        scores = network(sequences, replays=replays)
        differing = (np.sort(np.concatenate(scores.routing.experts())) != np.sort(sampled)).any(-1).mean()
        gap = scores.main - torch.cat([one["rollout_log_probs"] for one in samples])
        kl = (gap.exp() - 1 - gap).mean()
        print(f"| {label} | {differing:.1%} | {gap.abs().mean():.4f} | {gap.abs().max():.3f} | {kl:.1e} |")
    ranks.leave()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", metavar="MODEL")
    with tempfile.TemporaryDirectory() as scratch:
        measure(parser.parse_args().model or save_family(scratch, "qwen3_moe", **SIZES))


if __name__ == "__main__":
    main()
