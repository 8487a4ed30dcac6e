"""Which of verl's scoring rules applies to which data source."""

from verl_ext.compat.verl.geometry3k import geometry3k
from verl_ext.compat.verl.scorers import ScoringRule, gsm8k, math_boxed, math_dapo

MATH_SOURCES = ("lighteval/MATH", "DigitalLearningGmbH/MATH-lighteval", "HuggingFaceH4/MATH-500")


def verl_rule_for(source: str) -> ScoringRule | None:
    """Return the rule that verl applies to a data source, or None if it has none that compares answers."""
    if source in ("math_dapo", "math", "math_dapo_reasoning") or source.startswith("aime"):
        return math_dapo
    if source in MATH_SOURCES:
        return math_boxed
    if source == "hiyouga/geometry3k":
        return geometry3k
    return gsm8k if source == "openai/gsm8k" else None
