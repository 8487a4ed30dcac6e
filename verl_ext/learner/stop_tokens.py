"""Scoring the end of an answer with a teacher or a reference that ends its own with another token.

That model finds the policy's stop token unlikely, which would teach the policy never to stop. So all the stop tokens
of both models count as one event.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from verl_ext.algorithms.sample import Sample
from verl_ext.config.settings import LearnerSettings, ModelSettings
from verl_ext.data.tokenizer import load_tokenizer, stop_token_ids
from verl_ext.kernels.transfers import to_device
from verl_ext.models.preflight import tokenizer_of

_UNLIKELY = -20.0
"""The log-prob given to a token that ends the other model's answers, but not the policy's."""


@dataclass(frozen=True)
class StopTokens:
    """The ids that end an answer for the policy, with its usual one first, and those that do for the other model."""

    policy: list[int]
    other: list[int]

    @classmethod
    def if_different(cls, settings: LearnerSettings, other: ModelSettings) -> "StopTokens | None":
        """Return both models' stop tokens, or None if they are the same and need no correction."""
        tokenizer = load_tokenizer(settings.model)
        other_tokenizer = tokenizer_of(other) or tokenizer
        ids, other_ids = stop_token_ids(settings.model, tokenizer), stop_token_ids(other, other_tokenizer)
        if not ids or (ids == other_ids and tokenizer.eos_token_id == other_tokenizer.eos_token_id):
            return None
        usual_first = sorted(ids, key=lambda token: token != tokenizer.eos_token_id)
        return cls(list(dict.fromkeys([*usual_first, *settings.rollout.stop_token_ids])), list(other_ids))

    def ending_log_probs(self, log_probs: Tensor) -> Tensor:
        """For each row of the other model's log-probs, return the log-prob that the answer ends there."""
        return log_probs[:, self._stop_ids_in(log_probs)].logsumexp(1)

    def correct_sampled(self, samples: list[Sample], log_probs: Tensor, ending: Tensor) -> Tensor:
        """Return the other model's log-probs of the sampled tokens, with `ending` wherever the policy stopped.

        `ending` is what `ending_log_probs` gave. Both tensors have one value for each sampled token.
        """
        sampled = np.concatenate([sequence.targets for sample in samples for sequence in sample.sequences])
        policy_stops, other_stops = (
            to_device(np.isin(sampled, ids), log_probs.device) for ids in (self.policy, self.other)
        )
        return torch.where(policy_stops, ending, log_probs.masked_fill(other_stops, _UNLIKELY))

    def merged(self, log_probs: Tensor) -> Tensor:
        """Return the rows of log-probs with the whole probability of ending moved to the policy's usual stop token."""
        usual_stop = self.policy[0]
        missing_columns = max(usual_stop + 1 - log_probs.shape[1], 0)  # the other model's vocabulary may be smaller
        merged = torch.nn.functional.pad(log_probs, (0, missing_columns), value=_UNLIKELY)
        merged.index_fill_(1, self._stop_ids_in(log_probs), _UNLIKELY)
        merged[:, usual_stop] = self.ending_log_probs(log_probs)
        return merged

    def _stop_ids_in(self, log_probs: Tensor) -> Tensor:
        ids = sorted(token for token in {*self.policy, *self.other} if token < log_probs.shape[1])
        return to_device(np.array(ids, np.int64), log_probs.device)
