"""How much of SmolLM2's training at a rate of 1e-6 survives rounding to bfloat16: `python -m benchmarks.rounding`."""

import tempfile
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.workloads import MODEL, read_rows, token_ids
from tests.commands import run
from tests.plans import spell
from verl_ext.checkpoint import names
from verl_ext.checkpoint.shards import ShardReader
from verl_ext.kernels.rounding import round_stochastically

STEPS, UPDATES_A_STEP, HELD_OUT = 4, 4, 64
ROUNDINGS = {
    "float32": lambda values: values,
    "nearest": lambda values: values.bfloat16(),
    "stochastic": lambda values: round_stochastically(values, torch.bfloat16),
}


@torch.no_grad()
def mean_log_prob(model: Any, tokenizer: Any) -> float:
    """Return the mean log-prob of the right sum and the end of the turn, over held-out questions."""
    total, by_length = 0.0, {}
    for row in read_rows("builtin://addition/validation", HELD_OUT):
        answer = [*tokenizer.encode(row["reward_model"]["ground_truth"]), tokenizer.eos_token_id]
        by_length.setdefault(len(answer), []).append(token_ids(tokenizer, row["prompt"]) + answer)
    for length, rows in by_length.items():  # all prompts are equally long
        tokens = torch.tensor(rows)
        log_probs = model(tokens[:, :-1], logits_to_keep=length).logits.log_softmax(-1)
        total += log_probs.gather(2, tokens[:, -length:, None]).sum().item()
    return total / HELD_OUT


def main() -> None:
    tokenizer, model = (
        AutoTokenizer.from_pretrained(MODEL),
        AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32"),
    )
    published = {name: values.detach().clone() for name, values in model.named_parameters()}
    with tempfile.TemporaryDirectory() as scratch:
        settings = ["experiment=quickstart", "trainer.runtime=local", "data.val_max_samples=0", "actor.optim.lr=1e-6"]
        settings += [f"data.train_batch_size={UPDATES_A_STEP}", "actor.ppo_mini_batch_size=1", "trainer.save_freq=1"]
        settings += [f"trainer.total_training_steps={STEPS}", f"trainer.default_local_dir={scratch}/run"]
        run(spell(settings), Path(scratch, "log"))
        start = mean_log_prob(model, tokenizer)
        print(f"The right answer's log-prob begins at {start:.3f}. Its gain, and the share of weights that changed:")
        print(f"| Updates | {' | '.join(ROUNDINGS)} |\n" + "|---" * 4 + "|")
        for step in (1, STEPS):
            reader, cells = ShardReader(names.checkpoint_folder(Path(scratch, "run"), step) / names.POLICY), []
            for rounding in ROUNDINGS.values():
                for name, parameter in model.named_parameters():
                    parameter.data.copy_(rounding(reader.read(name)))
                changed = sum((values != published[name]).sum().item() for name, values in model.named_parameters())
                cells.append(f"{mean_log_prob(model, tokenizer) - start:+.4f}, {changed / model.num_parameters():.2%}")
            print(f"| {step * UPDATES_A_STEP} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
