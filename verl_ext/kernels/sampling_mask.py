"""Sampling-mask replay: normalising the learner's log-probs over the tokens that the engine sampled from.

A mask lists the token ids that top-p, top-k and min-p kept at one position (DeepSeek-V3.2, section 3.1).
"""

import numpy as np
import torch
from torch import Tensor

from verl_ext.core.columns import Ragged
from verl_ext.kernels.transfers import to_device


def log_probs_within(sampled: Tensor, kept: Tensor, masks: Ragged) -> Tensor:
    """Return each sampled token's log-prob among the tokens of its mask.

    `sampled` and `kept` are log-probs over the whole vocabulary: one for each mask, and one for each id in the masks.
    For each mask, the result is `sampled - logsumexp(kept)`.
    """
    rows = to_device(masks.row_numbers, kept.device)
    largest = sampled.detach().scatter_reduce(0, rows, kept.detach(), "amax")
    mass = torch.zeros_like(sampled).index_add(0, rows, (kept - largest[rows]).exp())
    # A mask of one token, or of none, gets exactly zero and no gradient, which the subtraction would miss by rounding.
    no_choice = to_device(masks.lengths <= 1, kept.device)
    return (sampled - largest - mass.masked_fill(no_choice, 1).log()).masked_fill(no_choice, 0)


def rows_within(log_probs: Tensor, masks: Ragged) -> Tensor:
    """Renormalise log-probs as [positions, vocabulary] over each position's mask. Tokens outside it get -inf."""
    kept = to_device(masks.row_numbers, log_probs.device), to_device(masks.values.astype(np.int64), log_probs.device)
    return torch.full_like(log_probs, -torch.inf).index_put_(kept, log_probs[kept]).log_softmax(-1)
