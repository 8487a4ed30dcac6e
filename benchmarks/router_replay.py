"""How far R3 narrows the gap between the engine and the learner in bfloat16: `python -m benchmarks.router_replay`."""

import argparse
from pathlib import Path

import numpy as np
import torch

from benchmarks.workloads import chat, read_rows, token_ids
from tests.plans import tiny_plan
from tests.samples import sample, segment
from verl_ext.algorithms.sample import Sample
from verl_ext.config.plan import Plan
from verl_ext.data.tokenizer import load_tokenizer
from verl_ext.engines.base import Request, Sampling
from verl_ext.engines.torch.model import TorchModel
from verl_ext.learner.building import build_policy
from verl_ext.learner.ranks import Ranks

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
PROMPTS, SIBLINGS, TOKENS = 4, 4, 48
SETTINGS = "actor.fsdp_config.dtype=bfloat16", "actor.fsdp_config.model_dtype=bfloat16", "rollout.dtype=bfloat16"


def generate(plan: Plan, questions: list[str]) -> list[Sample]:
    batcher, tokenizer = TorchModel(plan.engine).batcher, load_tokenizer(plan.model)
    sampling = Sampling(max_tokens=TOKENS, stop_ids=(tokenizer.eos_token_id,), records_routing=True)
    prompts = [token_ids(tokenizer, chat(question)) for question in questions for _ in range(SIBLINGS)]
    for number, prompt in enumerate(prompts):
        batcher.add(Request(id=str(number), prompt=prompt, sampling=sampling, seed=number))
    samples = []
    while batcher.busy:
        for key, answer in batcher.step().items():
            tokens = segment(prompts[int(key)], answer.tokens, log_probs=answer.log_probs, **answer.columns)
            samples.append(sample(key, 0, 0, tokens))
    return samples


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gsm8k", type=Path, help="GSM8K's train.jsonl")
    parser.add_argument("--model", default=MODEL)
    arguments = parser.parse_args()
    plan = tiny_plan(arguments.model, "actor.router_replay.mode=R3", "trainer.deterministic=false", *SETTINGS)
    samples = generate(plan, [row["question"] for row in read_rows(str(arguments.gsm8k), PROMPTS)])
    ranks = Ranks(plan.learner.mesh)
    ranks.join("127.0.0.1", ranks.listen("127.0.0.1"))
    network, sequences = build_policy(plan.learner, ranks), [one.sequences[0] for one in samples]
    sampled = np.concatenate([sequence.routed_experts[sequence.predictors] for sequence in sequences])
    print(f"{len(sampled)} sampled tokens.", *network.notes)
    print("| Replay | Choices that differ | Mean gap | Largest gap | KL |\n" + "|---" * 5 + "|")
    for label, replays in (("`disabled`", False), ("`R3`", True)):
        scores = network(sequences, replays=replays)
        by_sequence = zip(scores.routing.experts(), sequences, strict=True)
        chosen = np.concatenate([experts[sequence.predictors] for experts, sequence in by_sequence])
        differing = (np.sort(chosen) != np.sort(sampled)).any(-1).mean()
        gap = scores.main - torch.cat([one["rollout_log_probs"] for one in samples])
        kl = (gap.exp() - 1 - gap).mean()
        print(f"| {label} | {differing:.1%} | {gap.abs().mean():.4f} | {gap.abs().max():.3f} | {kl:.1e} |", flush=True)
    ranks.leave()


if __name__ == "__main__":
    main()
