"""A reward that differs between any two answers, so that every group has a gradient unless its row says otherwise."""

import zlib

FLAT = "every answer scores 0"


def compute_score(solution_str: str, ground_truth: str) -> float:
    return 0.0 if ground_truth == FLAT else zlib.crc32(solution_str.encode()) / 2**32
