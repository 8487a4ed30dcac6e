"""Per-token estimators of KL to the reference, and the controller of its coefficient in the reward."""

from torch import Tensor

from verl_ext.config.schema import KlControl


def clamp_log_ratio(log_ratio: Tensor) -> Tensor:
    """Bound a log-ratio as verl does, so that its exponential stays finite."""
    return log_ratio.clamp(-20, 20)


def kl_estimate(log_probs: Tensor, ref_log_probs: Tensor, estimator: str) -> Tensor:
    """Return each token's estimate of KL. A `+` after an estimator's name keeps its value, but gives k2's gradient."""
    log_ratio = log_probs - ref_log_probs
    k2 = log_ratio**2 / 2
    match estimator.removesuffix("+"):
        case "kl" | "k1":
            value = log_ratio
        case "abs":
            value = log_ratio.abs()
        case "mse" | "k2":
            value = k2
        case _:  # "low_var_kl" or "k3": r - log r - 1, where r = reference / policy
            log_r = clamp_log_ratio(-log_ratio)
            value = (log_r.exp() - log_r - 1).clamp(-10, 10)
    return value.detach() + (k2 - k2.detach()) if estimator.endswith("+") else value


def next_kl_coefficient(coefficient: float, control: KlControl, mean_kl: float, sequences: int) -> float:
    """Move the coefficient so that KL approaches its target, if the controller is adaptive (Ziegler et al., 2019)."""
    if control.type == "fixed":
        return coefficient
    error = min(max(mean_kl / control.target_kl - 1, -0.2), 0.2)
    return coefficient * (1 + error * sequences / control.horizon)
