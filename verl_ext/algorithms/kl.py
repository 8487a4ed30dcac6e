"""Per-token estimators of KL to the reference, and the controller of its coefficient in the reward."""

from torch import Tensor

from verl_ext.config.schema import KlControl


def kl_estimate(log_probs: Tensor, ref_log_probs: Tensor, estimator: str) -> Tensor:
    """Return each token's estimate of KL. A `+` after an estimator's name gives it k2's gradient."""
    gap = log_probs - ref_log_probs
    squared = gap**2 / 2
    match estimator.removesuffix("+"):
        case "kl" | "k1":
            value = gap
        case "abs":
            value = gap.abs()
        case "mse" | "k2":
            value = squared
        case _:
            reverse = (-gap).clamp(-20, 20)
            value = (reverse.exp() - reverse - 1).clamp(-10, 10)
    return value.detach() + (squared - squared.detach()) if estimator.endswith("+") else value


def next_kl_coefficient(coefficient: float, control: KlControl, mean_kl: float, sequences: int) -> float:
    """Move the coefficient so that KL approaches its target, if the controller is adaptive."""
    if control.type == "fixed":
        return coefficient
    error = min(max(mean_kl / control.target_kl - 1, -0.2), 0.2)
    return coefficient * (1 + error * sequences / control.horizon)
