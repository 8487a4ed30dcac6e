"""The FLOPs that a run cannot avoid: matmuls and attention, counted once for each distinct prefix.

Padded, repeated or abandoned work does not count, and neither do the optimizer and the small operations.
"""

from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from transformers import AutoConfig, AutoTokenizer

from benchmarks.workloads import MODEL
from verl_ext.kernels.prefix_tree import PrefixTree, TokenSequence
from verl_ext.tracking.history import read_rows

_config = cache(AutoConfig.from_pretrained)


def forward(sequences: list[TokenSequence]) -> int:
    """Return the FLOPs of one forward pass over these sequences."""
    if not sequences:
        return 0
    model, tree = _config(MODEL), PrefixTree(sequences)
    width, layers = model.hidden_size, model.num_hidden_layers
    key_width = width * model.num_key_value_heads // model.num_attention_heads
    body = layers * width * (2 * width + 2 * key_width + 3 * model.intermediate_size)
    attention = 2 * layers * width * int((tree.positions + 1).sum())
    head = width * model.vocab_size * len(np.unique(tree.predictors))
    return 2 * (body * len(tree.tokens) + head + attention)


def joined(parts: list[tuple[list[int], bool]]) -> TokenSequence:
    """Build a sequence from runs of tokens, each with a flag for whether it was sampled."""
    sampled = [is_sampled for tokens, is_sampled in parts for _ in tokens]
    return TokenSequence.of(np.array([token for tokens, _ in parts for token in tokens]), np.array(sampled))


def of_steps(run_dir: str, steps: int) -> dict[str, list[int]]:
    """Count each step's FLOPs from the dumps. They lack the template's tokens between turns, so episodes count low."""
    tokenizer = AutoTokenizer.from_pretrained(MODEL)

    def sequence(answer: dict[str, Any]) -> TokenSequence:
        turns = answer.get("turns") or [{"text": answer["response"], "trained": True}]
        parts = [(answer["prompt"], False), *((turn["text"], turn["trained"]) for turn in turns)]
        return joined([(tokenizer.encode(text) or [tokenizer.eos_token_id], sampled) for text, sampled in parts])

    dumps = [list(read_rows(Path(run_dir) / "rollouts" / f"{step}.jsonl")) for step in range(1, steps + 1)]
    return {
        "generation_flop": [forward(list(map(sequence, answers))) for answers in dumps],
        "update_flop": [
            3 * forward([sequence(answer) for answer in answers if answer["advantage"]]) for answers in dumps
        ],
    }
