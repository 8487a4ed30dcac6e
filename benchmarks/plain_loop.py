"""A policy-gradient update as one would write it on transformers alone: padded rows, full logits, autocast."""

from collections.abc import Callable

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM

Pairs = list[tuple[np.ndarray, np.ndarray]]
"""Prompts and answers."""


def trainer(path: str, device: torch.device, tokens_per_pass: int, recomputes: bool) -> Callable[[Pairs], float]:
    model = AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32).to(device).train()
    if recomputes:
        model.gradient_checkpointing_enable()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)

    def step(pairs: Pairs) -> float:
        waiting, total = sorted(pairs, key=lambda pair: -sum(map(len, pair))), sum(len(answer) for _, answer in pairs)
        while waiting:
            rows = max(1, tokens_per_pass // sum(map(len, waiting[0])))
            batch, waiting = waiting[:rows], waiting[rows:]
            inputs = pad_sequence([torch.from_numpy(np.append(*pair)) for pair in batch], True).to(device)
            trained = [torch.arange(len(prompt) + len(answer)) >= len(prompt) for prompt, answer in batch]
            with torch.autocast(device.type, torch.bfloat16):
                logits = model(inputs[:, :-1], use_cache=False).logits
            log_probs = logits.float().log_softmax(-1).gather(2, inputs[:, 1:, None])[..., 0]
            (-(log_probs * pad_sequence(trained, True)[:, 1:].to(device)).sum() / total).backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return norm.item()

    return step
