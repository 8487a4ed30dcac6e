"""Converting what users' code returns to plain JSON values."""

import math
import numbers
from collections.abc import Mapping
from decimal import Decimal
from typing import Any


def as_extras(output: Any) -> dict[str, Any]:
    """Convert a reward function's result to a dict with a float `score`. Raise `ValueError` if it has no finite one."""
    extras = plain(output if isinstance(output, Mapping) else {"score": output})
    if not isinstance(extras.get("score"), int | float) or not isinstance(extras.get("acc", 0), int | float):
        raise ValueError(
            f"It returned {output!r:.200}. Return a finite number, or a dict whose 'score' (and 'acc', if any) is one."
        )
    return extras | {"score": float(extras["score"])}


def plain(value: Any) -> Any:
    """Convert any value to JSON types. NaN and infinities become None, and unknown objects become text."""
    value = value.tolist() if hasattr(value, "tolist") else value  # NumPy and torch
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, numbers.Real | Decimal):
        return float(value) if math.isfinite(value) else None
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set):
        return [plain(item) for item in (sorted(value, key=str) if isinstance(value, set) else value)]
    return str(value)
