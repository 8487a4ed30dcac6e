"""How tokens are sampled, and how far the engine's log-probs may differ from the learner's."""

from dataclasses import dataclass

DEFAULT_MASK_TOP_K = 512
"""The `top_k` that bounds the sampling masks of a run that sets only `top_p` or `min_p`."""


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """The sampling parameters of one request to an engine."""

    max_tokens: int
    temperature: float = 1.0
    """The divisor of the logits. 0 means greedy decoding."""
    top_p: float = 1.0
    top_k: int = -1
    min_p: float = 0.0
    stop_ids: tuple[int, ...] = ()
    """The only tokens that end an answer. The one that ended it stays in the answer."""
    banned_ids: tuple[int, ...] = ()
    """The tokens that are never sampled: the placeholders of images, video and audio. Log-probs leave them out."""
    records_mask: bool = False
    """Whether the engine records the tokens that truncation kept. This needs a `top_k`, which bounds the record."""
    records_routing: bool = False
    """Whether the engine records the experts that each position went to, if the model has any."""

    @property
    def is_truncated(self) -> bool:
        """Whether some tokens of the vocabulary are left out before one is drawn."""
        return self.top_p < 1 or self.top_k > 0 or self.min_p > 0


@dataclass(frozen=True)
class Tolerance:
    """The difference between two computations of a log-prob that rounding can explain.

    In bfloat16 single tokens can be far off, so the mean difference is tested there, and otherwise the largest.
    """

    statistic: str
    """Either `max` or `mean`."""
    limit: float
    fatal_mean_gap: float
    """A mean difference so large that the weights or the computation must be wrong."""

    @classmethod
    def of(cls, *dtypes: object) -> "Tolerance":
        if any("bfloat16" in str(dtype) for dtype in dtypes):
            return cls("mean", limit=0.1, fatal_mean_gap=0.3)
        return cls("max", limit=1e-3, fatal_mean_gap=0.01)

    def allows(self, largest: float, mean: float) -> bool:
        return (mean if self.statistic == "mean" else largest) < self.limit
