"""Rewards for tiny random models. TASK_JITTER_S adds random delays without changing the config."""

import os
import random
import time


def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    time.sleep(random.SystemRandom().random() * float(os.environ.get("TASK_JITTER_S", 0)))
    digits = sum(character.isdigit() for character in solution_str)
    spread = (
        random.random() if int(ground_truth) < 11 else 0
    )  # varies for 8 of the 12 training rows, whatever the model
    return {"score": digits / 8 + random.random() / 100, "acc": digits >= 3, "spread": spread}


def sometimes_broken(solution_str, **_):
    if solution_str.startswith(("a", "b", "c", "d")):
        raise ValueError("cannot parse this answer")
    if solution_str.startswith("e"):
        time.sleep(3600)
    return len(solution_str) % 2


def mostly_broken(solution_str, extra_info, **_):
    if len(solution_str) > 3 and not solution_str[0].isupper() and solution_str[0] not in "0123456789":
        raise ValueError("cannot parse this answer")
    return 1.0


def sometimes_raising(solution_str, **_):
    if solution_str.startswith(("a", "b", "c", "d")):
        raise ValueError("cannot parse this answer")
    return len(solution_str) % 2
