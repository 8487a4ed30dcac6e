"""Read the thresholds of `algorithm.rollout_correction`, which verl writes as text."""

import math
import re

from verl_ext.compat.verl.keys import CORRECTION
from verl_ext.config.schema import RolloutCorrection
from verl_ext.config.settings import Correction, Rejection
from verl_ext.core.errors import UserError


def correction_settings(correction: RolloutCorrection) -> Correction:
    """Parse and check the section's thresholds and rejection rules."""
    level = None if correction.rollout_is == "auto" else correction.rollout_is
    if correction.bypass_mode and correction.loss_type == "ppo_clip":
        level = None  # PPO's own ratio is then the importance weight
    return Correction(
        **dict(correction),
        level=level,
        bounds=_bounds("rollout_is_threshold", str(correction.rollout_is_threshold)),
        rules=_rejections(correction),
    )


def _rejections(correction: RolloutCorrection) -> list[Rejection]:
    if not correction.rollout_rs:
        return []
    names = [name.strip() for name in correction.rollout_rs.split(",")]
    thresholds = correction.rollout_rs_threshold.split(",") if correction.rollout_rs_threshold else []
    if len(thresholds) not in (1, len(names)):
        raise UserError(f"{CORRECTION}.rollout_rs_threshold must give one threshold, or one for each of {names}.")
    if len(thresholds) == 1:
        thresholds *= len(names)
    return [_rejection(name, threshold) for name, threshold in zip(names, thresholds, strict=True)]


def _rejection(name: str, threshold: str) -> Rejection:
    """Parse one rule, such as `seq_mean_k1` with the threshold `0.5_2`."""
    match = re.fullmatch(r"(token|seq_sum|seq_mean|seq_max)_(k[123])", name)
    if not match or name == "seq_max_k1":
        raise UserError(
            f"{CORRECTION}.rollout_rs has no form {name!r}: "
            "use {token,seq_sum,seq_mean}_{k1,k2,k3} or seq_max_{k2,k3}."
        )
    level, estimator = match.groups()
    low, high = _bounds("rollout_rs_threshold", threshold)
    if estimator != "k1":
        if low is not None:
            raise UserError(f"{CORRECTION}.rollout_rs_threshold={threshold}: {name} takes one number, not a range.")
        return Rejection(level=level, estimator=estimator, low=-math.inf, high=high)
    if low is None and high <= 1:
        raise UserError(f"{CORRECTION}.rollout_rs_threshold={threshold}: {name} bounds a ratio, so it must be above 1.")
    # k1 is a log-ratio, but its threshold is given as a ratio. A single number t stands for the range [1/t, t].
    return Rejection(level=level, estimator=estimator, low=math.log(low or 1 / high), high=math.log(high))


def _bounds(key: str, text: str) -> tuple[float | None, float]:
    """Parse `0.5_2` as (0.5, 2.0), and `2` as (None, 2.0)."""
    try:
        *low, high = [float(part) for part in text.split("_")]
        if len(low) <= 1 and 0 < high < math.inf and all(0 < bound < high for bound in low):
            return (low[0] if low else None), high
    except ValueError:
        pass
    raise UserError(f"{CORRECTION}.{key}={text}: it should be a positive number, or lo_hi with 0 < lo < hi.")
