"""When rewards count as different. The filter and the advantages must agree on it."""

from collections.abc import Sequence

TOLERANCE = 1e-6


def varies(values: Sequence[float]) -> bool:
    return max(values) - min(values) > TOLERANCE
