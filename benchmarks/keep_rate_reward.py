"""A reward with a known keep rate: it varies within the groups of a set share of the rows, and is 0 elsewhere."""

import random
import zlib


def passes(row: int, keep_rate: float) -> bool:
    return random.Random(row).random() < keep_rate


def compute_score(solution_str: str, ground_truth: str, keep_rate: float = 1.0, **_: object) -> float:
    return zlib.crc32(solution_str.encode()) / 2**32 if passes(int(ground_truth), keep_rate) else 0.0
