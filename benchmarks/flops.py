"""The arithmetic that a run's updates could not do without."""

from pathlib import Path

import numpy as np
from transformers import AutoConfig, AutoTokenizer

from benchmarks.workloads import MODEL
from tests.samples import sequence
from verl_ext.kernels.prefix_tree import PrefixTree
from verl_ext.tracking.history import read_rows


def of_updates(run_dir: str, steps: int) -> dict[str, list[int]]:
    """Count forward and backward products once for each distinct prefix of the dumped answers that have a gradient.

    Shared, padded or recomputed work does not count, and neither does anything but matrix products.
    """
    tokenizer, model = AutoTokenizer.from_pretrained(MODEL), AutoConfig.from_pretrained(MODEL)
    width, layers = model.hidden_size, model.num_hidden_layers
    key_width = width * model.num_key_value_heads // model.num_attention_heads
    body = layers * width * (2 * width + 2 * key_width + 3 * model.intermediate_size)
    totals = []
    for step in range(1, steps + 1):
        answers = read_rows(Path(run_dir) / "rollouts" / f"{step}.jsonl")
        rows = [
            sequence(*(np.array(tokenizer.encode(answer[part])) for part in ("prompt", "response")))
            for answer in answers
            if answer["advantage"] and answer["response"]
        ]
        if not rows:
            totals.append(0)
            continue
        tree = PrefixTree(rows)
        attention = 2 * layers * width * int((tree.positions + 1).sum())
        head = width * model.vocab_size * len(np.unique(tree.predictors))
        totals.append(6 * (body * len(tree.tokens) + head + attention))
    return {"flop": totals}
