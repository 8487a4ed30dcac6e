"""Rewards for tiny random models. TASK_JITTER_S adds random delays without changing the config."""

import os
import random
import time


def compute_score(data_source, solution_str, ground_truth, extra_info=None, wait_s=0.0):
    time.sleep(wait_s + random.SystemRandom().random() * float(os.environ.get("TASK_JITTER_S", 0)))
    digits = sum(character.isdigit() for character in solution_str)
    return {"score": digits / 8 + random.random() / 100, "acc": digits >= 3}


def always_wrong(**_):
    return 0.0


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
