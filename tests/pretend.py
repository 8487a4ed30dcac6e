"""One learner rank of many, with no other rank and no memory behind its weights."""

from contextlib import contextmanager
from unittest.mock import patch

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.testing._internal.distributed.fake_pg import FakeStore

from verl_ext.kernels import flex_attention
from verl_ext.kernels import fused_head as head
from verl_ext.kernels.base import Kernels
from verl_ext.learner import network
from verl_ext.learner.expert_split import ExpertSplit
from verl_ext.learner.network import Network
from verl_ext.learner.ranks import Ranks


@contextmanager
def lone_rank(mesh, rank=0):
    """Its collectives return at once."""
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=mesh.ranks)
    try:
        (ranks := Ranks(mesh, rank)).make_mesh()
        yield ranks
    finally:
        dist.destroy_process_group()


def trusting_probes():
    """For where no number means anything."""
    return patch.object(Network, "_mismatch", lambda *_: None)


def fused_attention():
    """In place of the compiled kernel: one that keeps the same tensors for the backward pass, and no scores."""

    def attend(query, key, value, mask, scale, softcap):
        parts = (part.transpose(1, 2) for part in (query, key, value))
        output = F.scaled_dot_product_attention(*parts, is_causal=True, enable_gqa=True)
        return output, output.new_empty(output.shape[:-1], dtype=torch.float32)

    return patch.object(flex_attention, "_attend", attend)


def even_routing():
    """Where the tokens' experts are unknown, every rank gets as many tokens as it sends."""
    return patch.object(ExpertSplit, "_run_lengths", lambda self, _, __, pairs: [[pairs // self.size] * self.size] * 2)


def on_gpu_kernels():
    return patch.object(network, "kernels_for", lambda _: Kernels())


def fused_head():
    """In place of the compiled kernels, which keep no intermediate results."""
    return patch.object(
        head, "run_compiled", lambda _, logits, *__: logits.new_empty(len(logits), 3, dtype=torch.float32)
    )
