"""Reading tokens, log-probs, sampling masks and routed experts from vLLM's outputs.

vLLM returns sampling masks itself only with its Model Runner V2, which needs a GPU. Elsewhere, they are recovered from
its top log-probs: those are taken after truncation, so exactly the kept tokens have a finite one.
"""

from __future__ import annotations

import functools
import logging
from collections.abc import Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, cast

import numpy as np

from verl_ext.core.columns import ROUTED_EXPERTS, SAMPLING_MASK, Columns, PerPosition, Ragged
from verl_ext.core.errors import RunError
from verl_ext.engines.base import Completion, FinishReason

if TYPE_CHECKING:
    from vllm import CompletionOutput
    from vllm.logprobs import FlatLogprobs

logger = logging.getLogger(__name__)


class Answer:
    """Collects one request's outputs."""

    def __init__(
        self, records_mask: bool, vocab_size: int, replayed_layers: Sequence[int] = (), prompt_rows: int = 0
    ) -> None:
        """The routing of the `replayed_layers` is kept, from the prompt's last `prompt_rows` positions on."""
        self._records_mask, self._vocab_size = records_mask, vocab_size
        self._replayed_layers, self._prompt_rows = list(replayed_layers), prompt_rows
        self._routing: np.ndarray | None = None
        self._is_finished = False
        self.tokens: list[int] = []
        self._log_probs: list[float] = []
        self._masks: list[np.ndarray] = []

    @property
    def awaits_routing(self) -> bool:
        """Whether the request's last output is still needed. It alone has the routing, also after an abort."""
        return bool(self._replayed_layers) and not self._is_finished

    def add(self, output: CompletionOutput) -> None:
        """Take in one of vLLM's `CompletionOutput`s.

        Its `FlatLogprobs` lists the ids and log-probs of all positions end to end. A position's entries begin at its
        start index, with those of the sampled token.
        """
        self._routing, self._is_finished = output.routed_experts, output.finished()
        if not output.token_ids:
            return
        table = cast("FlatLogprobs", output.logprobs)
        self.tokens += output.token_ids
        if self._records_mask and output.sampling_mask is None:
            for start, stop in pairwise([*table.start_indices, len(table.logprobs)]):
                self._add_from_top(
                    np.array(table.token_ids[start:stop], np.int32), np.array(table.logprobs[start:stop])
                )
            return
        log_probs = list(table.logprobs)  # newer releases keep an array, which is slow to read by the item
        self._log_probs += [log_probs[start] for start in table.start_indices]
        if self._records_mask and output.sampling_mask is not None:
            self._masks += [np.array(ids, np.int32) for ids in output.sampling_mask.token_ids]

    def completion(self, reason: FinishReason, length: int | None = None) -> Completion:
        """Return the answer so far, or its first `length` tokens."""
        columns: Columns = {SAMPLING_MASK: Ragged.of(self._masks[:length])} if self._masks else {}
        tokens = self.tokens[:length]
        if self._replayed_layers and tokens:
            columns[ROUTED_EXPERTS] = self._routed_experts(len(tokens))
        return Completion(tokens, self._log_probs[:length], reason, columns)

    def _routed_experts(self, tokens: int) -> PerPosition:
        """Return the routing up to the position that predicted the last of so many tokens."""
        expected, found = self._prompt_rows + len(self.tokens) - 1, 0 if self._routing is None else len(self._routing)
        if self._routing is None or found != expected:
            raise RunError(
                f"vLLM returned the routed experts of {found} positions, where {expected} were expected. Set "
                "actor_rollout_ref.actor.router_replay.mode=R2, which does not need them."
            )
        entries = self._routing[: self._prompt_rows + tokens - 1, self._replayed_layers]  # vLLM lists dense layers too
        return PerPosition.ending_with(tokens, np.ascontiguousarray(entries))

    def _add_from_top(self, ids: np.ndarray, log_probs: np.ndarray) -> None:
        """Add one position from its top log-probs. The sampled token comes first, and may be listed again."""
        kept = np.isfinite(log_probs)
        mask, first_indices = np.unique(ids[kept], return_index=True)
        log_prob = log_probs[0]
        if kept.all() and len(mask) < self._vocab_size:
            # vLLM may have kept more tokens than it listed. Normalise over the listed ones, as the learner will.
            log_prob -= np.logaddexp.reduce(log_probs[first_indices])
            _warn_of_ties()
        self._log_probs.append(float(log_prob))
        self._masks.append(mask)


@functools.cache
def _warn_of_ties() -> None:
    logger.warning(
        "So many tokens tied for the last place of top_k that vLLM did not list them all. At such positions, the "
        "engine's and the learner's log-probs are both normalised over the listed tokens, which leaves the others out."
    )
