"""The GPU's attention, as far as a CPU runs it: uncompiled, and forward only."""

import numpy as np
import pytest
import torch

from tests.samples import sequence
from verl_ext.kernels.attention import AttentionOptions, Window
from verl_ext.kernels.flex_attention import FlexAttention, block_mask, padded_size
from verl_ext.kernels.prefix_tree import PrefixTree
from verl_ext.kernels.tree_attention import BLOCK, PlainAttention

CPU = torch.device("cpu")
WINDOWS = [None, Window(5), Window(300), Window(200, chunked=True)]


def forest(seed=0, looks_ahead=False):
    rng = np.random.default_rng(seed)
    prompts = [rng.integers(4, 44, size) for size in (3, 140, 400)]
    tree = PrefixTree(
        [sequence(prompt, rng.integers(4, 44, size)) for prompt in prompts for size in rng.integers(1, 300, 2)]
    )
    if not looks_ahead:
        return tree
    last_seen, image = np.arange(len(tree.tokens)), tree.paths[-1][60:330]  # an image across several blocks
    last_seen[image] = image[-1]
    return tree.looking_ahead(last_seen)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize(
    "options",
    [
        *(AttentionOptions(0.3, window) for window in WINDOWS),
        AttentionOptions(0.3, softcap=2.0),
        AttentionOptions(0.3, sinks=torch.arange(4.0)),
    ],
)
@pytest.mark.parametrize("looks_ahead", [False, True])
def test_it_matches_plain_attention(options, looks_ahead):
    tree, generator = forest(looks_ahead=looks_ahead), torch.Generator().manual_seed(0)
    parts = [torch.randn(1, heads, len(tree.tokens), 16, generator=generator) for heads in (4, 2, 2)]
    with torch.no_grad():
        found, expected = (attend(*parts, options) for attend in (FlexAttention(tree, CPU), PlainAttention(tree)))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("window", WINDOWS)
@pytest.mark.parametrize("seed", range(3))
def test_the_blocks_that_the_kernel_skips_or_takes_unmasked_are_empty_or_full(window, seed):
    """Uncompiled, torch looks at every pair, and so would not notice a wrong list of blocks."""
    mask = block_mask(tree := forest(seed, looks_ahead=seed == 2), window, CPU)
    nodes = torch.arange(padded_size(len(tree.tokens)))
    blocks = mask.mask_mod(0, 0, nodes[:, None], nodes).unflatten(0, (-1, BLOCK)).unflatten(2, (-1, BLOCK))
    seen = blocks.sum((1, 3))
    for row in range(len(seen)):
        partial = mask.kv_indices[0, 0, row, : mask.kv_num_blocks[0, 0, row]].tolist()
        full = mask.full_kv_indices[0, 0, row, : mask.full_kv_num_blocks[0, 0, row]].tolist()
        assert set(seen[row].nonzero().flatten().tolist()) <= {*partial, *full} and not {*partial} & {*full}
        assert (seen[row, full] == BLOCK**2).all()
    assert mask.sparsity() > 50
