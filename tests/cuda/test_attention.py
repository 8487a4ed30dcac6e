"""The learner's attention, compiled down to machine code for the GPU, forward and backward. None of it is executed."""

import numpy as np
import pytest
import torch

from tests.cuda.fakes import CUDA
from tests.samples import sequence
from verl_ext.kernels import flex_attention
from verl_ext.kernels.attention import AttentionOptions, Window
from verl_ext.kernels.prefix_tree import PrefixTree


def attend(nodes, heads, key_heads, width, learns=(True, True, True), dtype=torch.bfloat16, **options):
    tree = PrefixTree([sequence(np.arange(1), np.arange(nodes))])
    parts = [
        torch.empty(1, nodes, count, width, device=CUDA, dtype=dtype, requires_grad=is_trained).transpose(1, 2)
        for count, is_trained in zip((heads, key_heads, key_heads), learns, strict=True)
    ]
    with torch.set_grad_enabled(any(learns)):
        output = flex_attention.FlexAttention(tree, CUDA)(*parts, AttentionOptions(width**-0.5, **options))
    assert output.shape == (1, nodes, heads, width)
    if any(learns):
        [gradient] = torch.autograd.grad(output.sum(), parts[0])
        assert gradient.shape == parts[0].shape


def test_every_length_compiles_and_there_are_two_graphs_for_each_doubling(built):
    """With Qwen3-8B's heads. Twelve graphs are more than Dynamo would keep by itself."""
    for nodes in (1, 9, 32, 33, 64, 127, 128, 129, 1024, 1025, 3000, 4097, 16384, 22527):
        for learns in ((False, False, False), (True, True, True), (True, False, True)):  # the last as under LoRA
            attend(nodes, 32, 8, 128, learns)
        attend(nodes, 32, 8, 128, window=Window(512))
    assert built.graphs == 12
    assert sum("flex_attention_backward" in name and "_tem_" in name for name in built.kernels) == 6


@pytest.mark.parametrize(
    ("heads", "more"),
    [
        ((14, 2, 64), {}),
        ((28, 4, 128), {}),
        ((20, 4, 128), {}),
        ((5, 1, 128), {}),
        ((16, 16, 192), {}),
        ((8, 4, 256), {"softcap": 50.0}),
        ((2, 1, 512), {}),
        ((64, 8, 64), {"sinks": True}),
        ((9, 3, 64), {"dtype": torch.float32}),
    ],
    ids=["Qwen2.5-0.5B", "7B", "32B over 2", "32B over 8", "latent", "Gemma 2", "Gemma 4", "gpt-oss", "float32"],
)
def test_a_layout_of_heads_compiles(built, heads, more):
    if "sinks" in more:
        more = {"sinks": torch.empty(heads[0], device=CUDA, requires_grad=True)}
    attend(100, *heads, learns=(False, False, False), **more)
    attend(5000, *heads, **more)
    assert sum("_tem_" in name for name in built.kernels) == 3
