"""The interface of a generation engine: it takes a `ModelInput`, and returns tokens, log-probs and named columns."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, Protocol, runtime_checkable

from verl_ext.core.cache_usage import CacheUsage
from verl_ext.core.columns import Columns
from verl_ext.core.images import Images
from verl_ext.core.model_input import ModelInput
from verl_ext.core.sampling import Sampling

if TYPE_CHECKING:
    import torch

FinishReason = Literal["stop", "length", "abort"]
IsComplete = Callable[[list[int]], bool]


@dataclass(frozen=True, kw_only=True)
class Request:
    """One answer for an engine to sample."""

    id: str
    prompt: ModelInput
    """A list of token ids may be given in its place, for a prompt that is all text."""
    sampling: Sampling
    seed: int
    priority: int = 0
    """Requests with a lower number are served first."""
    sampled: tuple[range, ...] = ()
    """The positions in the prompt that earlier turns sampled. With them, the engine can reuse what it cached then."""
    recorded: int = 0
    """How many of the prompt's first positions a `PerPosition` column leaves out, since earlier answers have them."""
    may_continue: bool = False
    """True if another turn may follow. The answer then stays in the prefix cache while there is room."""
    is_complete: IsComplete | None = None
    """A test of the answer so far, such as for stop strings. It runs after each token, and True ends with `stop`."""

    def __post_init__(self) -> None:
        if isinstance(self.prompt, list):
            object.__setattr__(self, "prompt", ModelInput(self.prompt))


@dataclass(frozen=True)
class Completion:
    """An engine's answer to a `Request`."""

    tokens: list[int]
    log_probs: list[float]
    """Each token's log-prob under the distribution that was sampled: after temperature, top-k, top-p and min-p."""
    finish_reason: FinishReason
    """After `abort`, the answer is unfinished, and the caller may go on with it in a new request."""
    columns: Columns = field(default_factory=dict)
    """Whatever else the engine recorded, by name, with one row for each token. It reaches the loss unchanged."""


class Engine(Protocol):
    """Samples answers for many requests at once, and takes new weights between them."""

    usage: CacheUsage
    notes: list[str]
    """Notes for the user on how this engine runs this model."""
    invariance_problem: str | None
    """The reason why its results depend on the batch, if the run asked for results that do not."""

    @property
    def tokens_generated(self) -> int:
        """The number of tokens sampled so far. The driver uses it to tell a slow engine from a stalled one."""

    async def generate(self, request: Request) -> Completion:
        """Sample one answer. Concurrent calls are batched together."""

    async def abort(self, request_ids: list[str]) -> None:
        """Make these calls of `generate` return what they have so far. Unknown ids are ignored."""

    async def load_weights(self, buckets: Iterable[dict[str, torch.Tensor]]) -> None:
        """Overwrite weights in place and forget cached prefixes. No request may be running.

        Tensors are whole, on any device, read-only, and named as in `named_parameters()` of the
        transformers model, so a tied head comes once. With LoRA they are the adapters alone,
        as `<layer>.lora_A.weight` and `<layer>.lora_B.weight`.
        """

    async def sleep(self) -> None:
        """Free memory until the next `load_weights`. Only the base weights under LoRA are certain to be kept."""

    async def close(self) -> None: ...


@runtime_checkable
class SharesFeatures(Protocol):
    """An engine that can hand on what its vision tower has computed."""

    async def image_features(self, images: Images) -> dict[str, bytes]:
        """Return each image's `ImageFeatures` as bytes, by its digest."""
