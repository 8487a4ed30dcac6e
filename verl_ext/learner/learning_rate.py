"""The learning rate as a function of the step, so that there is no schedule state to lose."""

import math

from verl_ext.config.settings import OptimizerSettings


def learning_rate(settings: OptimizerSettings, step: int, total_steps: int | None) -> float:
    """Steps count from 1. The warm-up starts above zero, so the first step is not wasted."""
    total = total_steps or 0
    warmup = settings.warmup_steps or int(settings.warmup_fraction * total)
    if step <= warmup:
        return settings.lr * step / warmup
    if settings.cosine_cycles is None:
        return settings.lr
    progress = (step - 1 - warmup) / max(total - warmup, 1)
    wave = (1 + math.cos(2 * math.pi * settings.cosine_cycles * progress)) / 2
    return settings.lr * (settings.floor + (1 - settings.floor) * wave)
