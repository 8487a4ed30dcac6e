import pytest
import torch

from tests.unit.test_network import rows
from verl_ext.kernels.cpu.block_attention import BlockAttention
from verl_ext.kernels.prefix_tree import PrefixTree
from verl_ext.kernels.tree_attention import FlexAttention


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_the_gpu_kernel_matches_the_cpu_one():
    """Without a GPU this runs the kernel uncompiled, and forward only."""
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    tree, generator = PrefixTree(rows()), torch.Generator().manual_seed(0)
    parts = [torch.randn(1, heads, len(tree.tokens), 32, generator=generator) for heads in (4, 2, 2)]
    parts = [part.requires_grad_(device.type == "cuda") for part in parts]
    expected = BlockAttention(tree, torch.float32)(*parts, 0.3)
    output = FlexAttention(tree, device)(*(part.to(device) for part in parts), 0.3).cpu()
    torch.testing.assert_close(output, expected, atol=1e-4, rtol=1e-4)
    if device.type == "cuda":
        gradients = [torch.autograd.grad(result.square().sum(), parts) for result in (output, expected)]
        torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-3)
