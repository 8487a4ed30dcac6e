"""What a generation engine must do. Token ids go in; ids, log-probs and a finish reason come out."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, Protocol

from verl_ext.core.cache_usage import CacheUsage
from verl_ext.core.columns import Columns
from verl_ext.core.model_input import ModelInput
from verl_ext.core.sampling import Sampling

if TYPE_CHECKING:
    import torch

FinishReason = Literal["stop", "length", "abort"]
IsComplete = Callable[[list[int]], bool]


@dataclass(frozen=True, kw_only=True)
class Request:
    id: str
    prompt: ModelInput
    """A list of token ids may be given in its place, for a prompt that is all text."""
    sampling: Sampling
    seed: int
    priority: int = 0
    """Lower goes first."""
    sampled: tuple[range, ...] = ()
    """The positions in the prompt that earlier turns sampled, so that what was cached then serves again."""
    goes_on: bool = False
    """Whether another turn may follow, for which the answer is then kept in the cache while there is room."""
    is_complete: IsComplete | None = None
    """Asked of the answer so far after each token, as for stop strings. True ends it with the reason `stop`."""

    def __post_init__(self) -> None:
        if isinstance(self.prompt, list):
            object.__setattr__(self, "prompt", ModelInput(self.prompt))


@dataclass(frozen=True)
class Completion:
    tokens: list[int]
    log_probs: list[float]
    """Under the distribution that was sampled: after temperature, top-k and top-p."""
    finish_reason: FinishReason
    """After `abort`, the answer is unfinished, and the caller may go on with it in a new request."""
    columns: Columns = field(default_factory=dict)
    """Whatever else the engine recorded, by name, with one row for each token. It reaches the loss unchanged."""


class Engine(Protocol):
    usage: CacheUsage
    notes: list[str]
    """What the user should know about how this engine runs this model."""
    invariance_problem: str | None
    """Why its results depend on the batch, if it was asked for ones that do not."""

    @property
    def tokens_generated(self) -> int:
        """Rises while the engine works, which tells a slow engine from a stalled one."""

    async def generate(self, request: Request) -> Completion: ...

    async def abort(self, request_ids: list[str]) -> None:
        """Make these calls of `generate` return what they have so far. Unknown ids are ignored."""

    async def load_weights(self, buckets: Iterable[dict[str, torch.Tensor]]) -> None:
        """Overwrite weights in place and forget cached prefixes. No request may be running.

        Tensors are whole, on any device, read-only, and named as in `named_parameters()` of the
        transformers model, so a tied head comes once. With LoRA they are the adapters alone,
        as `<layer>.lora_A.weight` and `<layer>.lora_B.weight`.
        """

    async def sleep(self) -> None:
        """Give memory back until the next `load_weights`. Only LoRA's base weights are sure to be kept."""

    async def close(self) -> None: ...
