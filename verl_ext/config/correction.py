"""Read the thresholds of `algorithm.rollout_correction`, which verl writes as text."""

import math
import re
from dataclasses import dataclass
from typing import Literal, cast

from verl_ext.config.schema import RolloutCorrection
from verl_ext.core.errors import UserError

Level = Literal["token", "seq_sum", "seq_mean", "seq_max"]
Estimator = Literal["k1", "k2", "k3"]
PREFIX = "algorithm.rollout_correction"


@dataclass(frozen=True)
class Rejection:
    """Keep a token or a sequence while `low <= estimate <= high`."""

    level: Level
    estimator: Estimator
    low: float
    high: float


def parse_rejection(correction: RolloutCorrection) -> list[Rejection]:
    if not correction.rollout_rs:
        return []
    names = [name.strip() for name in correction.rollout_rs.split(",")]
    thresholds = correction.rollout_rs_threshold.split(",") if correction.rollout_rs_threshold else []
    if len(thresholds) not in (1, len(names)):
        raise UserError(f"{PREFIX}.rollout_rs_threshold must give one threshold, or one for each of {names}.")
    return [_rejection(name, thresholds[index % len(thresholds)]) for index, name in enumerate(names)]


def parse_weight_threshold(correction: RolloutCorrection) -> tuple[float | None, float]:
    """`(None, high)` truncates weights at `high`; `(low, high)` zeroes those outside the range."""
    return _bounds("rollout_is_threshold", str(correction.rollout_is_threshold))


def _rejection(name: str, threshold: str) -> Rejection:
    match = re.fullmatch(r"(token|seq_sum|seq_mean|seq_max)_(k[123])", name)
    if not match or name == "seq_max_k1":
        raise UserError(
            f"{PREFIX}.rollout_rs has no form {name!r}: "
            "use {token,seq_sum,seq_mean}_{k1,k2,k3} or seq_max_{k2,k3}."
        )
    level, estimator = cast(Level, match[1]), cast(Estimator, match[2])
    low, high = _bounds("rollout_rs_threshold", threshold)
    if estimator != "k1":
        if low is not None:
            raise UserError(f"{PREFIX}.rollout_rs_threshold={threshold}: {name} takes one number, not a range.")
        return Rejection(level, estimator, -math.inf, high)
    if low is None and high <= 1:
        raise UserError(f"{PREFIX}.rollout_rs_threshold={threshold}: {name} bounds a ratio, so it must be above 1.")
    return Rejection(level, estimator, math.log(low or 1 / high), math.log(high))


def _bounds(key: str, text: str) -> tuple[float | None, float]:
    try:
        *low, high = [float(part) for part in text.split("_")]
        if len(low) <= 1 and 0 < high < math.inf and all(0 < bound < high for bound in low):
            return (low[0] if low else None), high
    except ValueError:
        pass
    raise UserError(f"{PREFIX}.{key}={text}: it should be a positive number, or lo_hi with 0 < lo < hi.")
