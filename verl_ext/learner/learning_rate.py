"""The learning rate as a function of the step, so that there is no schedule state to lose."""

import math

from verl_ext.config.schema import Optim


def learning_rate(optim: Optim, step: int, total_steps: int | None) -> float:
    """Steps count from 1. The warm-up starts above zero, so the first step is not wasted."""
    total = total_steps or 0
    warmup = optim.lr_warmup_steps if optim.lr_warmup_steps > 0 else int(optim.lr_warmup_steps_ratio * total)
    if step <= warmup:
        return optim.lr * step / warmup
    if optim.lr_scheduler_type == "constant":
        return optim.lr
    progress = (step - 1 - warmup) / max(total - warmup, 1)
    wave = (1 + math.cos(2 * math.pi * optim.num_cycles * progress)) / 2
    return optim.lr * (optim.min_lr_ratio + (1 - optim.min_lr_ratio) * wave)
