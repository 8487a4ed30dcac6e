"""Scoring the end of an answer with a teacher or a reference that ends its own with another token.

Taken as they are, its log-probs would teach the policy never to stop. So all the stop tokens count as one event.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from verl_ext.algorithms.sample import Sample
from verl_ext.config.settings import LearnerSettings, ModelSettings
from verl_ext.data.tokenizer import load_tokenizer, stop_token_ids
from verl_ext.models.preflight import tokenizer_of

_UNLIKELY = -20.0
"""The log-prob of a stop token that would not stop the policy."""


@dataclass(frozen=True)
class StopTokens:
    """The ids that end an answer for the policy, with its usual one first, and for the other model."""

    policy: list[int]
    other: list[int]

    @classmethod
    def if_different(cls, settings: LearnerSettings, other: ModelSettings) -> "StopTokens | None":
        tokenizer = load_tokenizer(settings.model)
        its_tokenizer = tokenizer_of(other) or tokenizer
        ids, its_ids = stop_token_ids(settings.model, tokenizer), stop_token_ids(other, its_tokenizer)
        if not ids or (ids == its_ids and tokenizer.eos_token_id == its_tokenizer.eos_token_id):
            return None
        usual_first = sorted(ids, key=lambda token: token != tokenizer.eos_token_id)
        return cls(list(dict.fromkeys([*usual_first, *settings.rollout.stop_token_ids])), list(its_ids))

    def of_ending(self, log_probs: Tensor) -> Tensor:
        """For each row of the other model's log-probs, that of ending there."""
        return log_probs[:, self._within(log_probs)].logsumexp(1)

    def of_sampled(self, samples: list[Sample], log_probs: Tensor, of_ending: Tensor) -> Tensor:
        """Correct the other model's log-probs of the sampled tokens."""
        sampled = np.concatenate([sequence.targets for sample in samples for sequence in sample.sequences])
        stops, would_stop = (
            torch.from_numpy(np.isin(sampled, ids)).to(log_probs.device) for ids in (self.policy, self.other)
        )
        return torch.where(stops, of_ending, log_probs.masked_fill(would_stop, _UNLIKELY))

    def merged(self, log_probs: Tensor) -> Tensor:
        """Whole rows, with the chance of ending on the policy's usual stop token."""
        merged = torch.nn.functional.pad(
            log_probs, (0, max(self.policy[0] + 1 - log_probs.shape[1], 0)), value=_UNLIKELY
        )
        merged[:, self._within(log_probs)] = _UNLIKELY
        merged[:, self.policy[0]] = self.of_ending(log_probs)
        return merged

    def _within(self, log_probs: Tensor) -> list[int]:
        return sorted(token for token in {*self.policy, *self.other} if token < log_probs.shape[1])
