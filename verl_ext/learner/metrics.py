"""A step's learner metrics, under verl's names."""

import math

import torch

from verl_ext.algorithms.kl import clamp_log_ratio
from verl_ext.algorithms.sample import Sample
from verl_ext.algorithms.stats import Gather, Stats
from verl_ext.core.columns import SAMPLING_MASK, Ragged
from verl_ext.core.errors import RunError


def step_metrics(samples: list[Sample], stats: Stats, updates: int, gather: Gather) -> dict[str, float]:
    """Combine all ranks' statistics into a step's metrics.

    A name in `stats` that begins with `sum/` is summed within each update, and averaged over the updates. Any other
    name with a slash is a mean. Names without one are inputs to the metrics below.
    """
    for sample in samples:
        _observe(sample, stats)
    stats = stats.pooled(gather)
    metrics = {}
    for name, moments in stats.items():
        if name.startswith("sum/"):
            metrics[name.removeprefix("sum/")] = moments.total / updates
        elif "/" in name:
            metrics[name] = moments.mean
    for name in stats.keys() & {"rewards", "advantages", "returns", "values"}:
        metrics |= {f"critic/{name}/{figure}": getattr(stats[name], figure) for figure in ("mean", "max", "min")}
    if "residuals" in stats:
        metrics["critic/vf_explained_var"] = 1 - stats["residuals"].variance / (stats["returns"].variance + 1e-5)
    if (weights := stats["importance"]).count:
        metrics["rollout_corr/rollout_is_mean"], metrics["rollout_corr/rollout_is_max"] = weights.mean, weights.max
        # The effective sample size, (sum w)^2 / sum w^2, as a share of the count.
        metrics["rollout_corr/rollout_is_eff_sample_size"] = weights.total * weights.mean / max(weights.squares, 1e-30)
    if (sizes := stats["mask_size"]).count:
        metrics["rollout/sampling_mask_size_mean"], metrics["rollout/sampling_mask_size_max"] = sizes.mean, sizes.max
    gap, probability_gap = stats["gap"], stats["probability_gap"]
    return metrics | {
        "rollout/log_prob_gap_max": gap.max,
        "rollout/log_prob_gap_mean": gap.mean,
        "training/rollout_probs_diff_max": probability_gap.max,
        "training/rollout_probs_diff_mean": probability_gap.mean,
        "training/rollout_probs_diff_std": probability_gap.variance**0.5,
    }


def _observe(sample: Sample, stats: Stats) -> None:
    stats.add("rewards", sample["rewards"].sum())
    for column in sample.keys() & {"advantages", "returns", "values"}:
        stats.add(column, sample[column][sample["mask"]])
    if "values" in sample:
        stats.add("residuals", (sample["returns"] - sample["values"])[sample["mask"]])
    masks = sample.columns.get(SAMPLING_MASK)
    if isinstance(masks, Ragged):
        stats.add("mask_size", torch.from_numpy(masks.lengths))
    if "entropy" in sample:
        stats.add("actor/entropy", sample["entropy"])
    elif masks is None:
        # No pass ran for this answer. If tokens were sampled from the whole vocabulary, -log p estimates the entropy.
        stats.add("actor/entropy", -sample["rollout_log_probs"])


def observe_gap(samples: list[Sample], stats: Stats) -> None:
    """Add the differences between the engine's log-probs and the old policy's to `stats`."""
    for sample in samples:
        if "old_log_probs" in sample:
            old, rollout = sample["old_log_probs"], sample["rollout_log_probs"]
            log_ratio = (old - rollout).double()
            stats.add("gap", log_ratio.abs())
            stats.add("probability_gap", (old.exp() - rollout.exp()).abs())
            stats.add("rollout_corr/kl", -log_ratio)
            bounded = clamp_log_ratio(log_ratio)
            stats.add("rollout_corr/k3_kl", bounded.expm1() - bounded)


def require_small_gap(samples: list[Sample], step: int, limit: float, gather: Gather) -> None:
    """Stop the run if the engine disagrees with the learner.

    Answers that older weights sampled, even in part, are skipped, since a gap is expected there.
    """
    on_policy = [sample for sample in samples if sample.summary.versions[0] == step - 1]
    stats = Stats()
    observe_gap(on_policy, stats)
    gap = stats.pooled(gather)["gap"]
    if gap.count and gap.mean > limit:
        cause = "The new weights did not reach it whole" if step > 1 else "It computes this model in another way"
        raise RunError(
            f"At step {step}, the engine's log-probs differ from the learner's by {gap.mean:.2g} on average and by up "
            f"to {gap.max:.2g}, which rounding does not explain. {cause}, so it samples from another model than the "
            "one that is trained. `python -m verl_ext doctor` with the same settings tests that. To go on regardless, "
            f"raise trainer.max_log_prob_gap from {limit:g}, or set it to 0 for no limit."
        )


def optimizer_metrics(role: str, lr: float, norms: list[float]) -> dict[str, float]:
    """Summarise a step's gradient norms. An update whose norm is not finite was skipped."""
    skipped = sum(not math.isfinite(norm) for norm in norms)
    return {
        f"{role}/lr": lr,
        f"{role}/grad_norm": sum(norms) / len(norms),
        f"{role}/skipped_share": skipped / len(norms),
    }
