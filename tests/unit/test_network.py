import weakref

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.samples import sequence
from tests.tiny import tiny_model
from verl_ext.kernels.attention import AttentionOptions
from verl_ext.kernels.cpu.block_attention import BlockAttention
from verl_ext.kernels.cpu.kernels import CpuKernels
from verl_ext.kernels.log_probs import Head, LogitTransform
from verl_ext.kernels.prefix_tree import PrefixTree
from verl_ext.learner.network import Network
from verl_ext.learner.packing import micro_batch_splitter

CPU = torch.device("cpu")


def rows():
    """Long and short branches, a duplicate, an answer that is a prefix of another, and a lone token."""
    rng = np.random.default_rng(0)
    shared, long = rng.integers(4, 44, 20), rng.integers(4, 44, 110)
    first, second = np.append(shared, [5, 6]), np.append(shared, [7])
    answers = [long, long, long[:9], np.append(long[:30], rng.integers(4, 44, 100)), np.array([0])]
    short = [rng.integers(4, 7, length) for length in (2, 3, 5, 8)]
    return (
        [sequence(first, a) for a in answers]
        + [sequence(second, a) for a in short]
        + [sequence(np.array([9]), short[1])]
    )


def notes_of(network):
    network.choose_path(True)
    return network.notes


def micro_batches(batch, budget, most, packed):
    return micro_batch_splitter([[row] for row in batch], most, packed)(budget)[0]


def outputs_and_gradients(network):
    """The gradients are those of two passes, added up."""
    network.zero_grad()
    for temperature, entropy_share in ((1.0, 0), (0.7, 0.3)):
        chosen, entropy, *_ = network(rows(), temperature)
        weights = torch.linspace(-1, 1, len(chosen))
        ((chosen * weights).mean() + (entropy_share and entropy_share * (entropy * weights.flip(0)).mean())).backward()
    return [chosen, entropy, *(parameter.grad.clone() for parameter in network.parameters())]


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("llama", {}),
        ("llama", {"tie_word_embeddings": False}),
        ("llama", {"mlp_bias": True, "pad_token_id": 5}),
        ("mistral", {"sliding_window": 4}),
        ("smollm3", {}),
        ("qwen2", {}),
        ("qwen3", {}),
        ("gpt2", {}),
        ("phi", {}),  # a head with a bias
        ("granite", {"logits_scaling": 4.0}),
        ("gemma2", {"attn_logit_softcapping": None, "final_logit_softcapping": 0.5}),
    ],
)
def test_packed_chunked_and_lean_match_plain_in_values_and_gradients(family, config, monkeypatch, each_product_library):
    monkeypatch.setattr(CpuKernels, "max_logits_per_chunk", 48 * 50)
    monkeypatch.setattr(CpuKernels, "max_logits_per_block", 48 * 16)
    network = Network(tiny_model(family, **config), CPU, torch.float32)
    for norm in (parameter for name, parameter in network.named_parameters() if "norm" in name):
        norm.data += torch.linspace(-0.5, 0.5, len(norm))  # at their first values, they could be left out unnoticed
    expected = outputs_and_gradients(network)
    assert notes_of(network) == []
    assert network.packed and network.chunked and network.kernels.uses_fused_layers
    torch.testing.assert_close(outputs_and_gradients(network), expected, atol=1e-5, rtol=1e-4)


def test_a_soft_capped_head_frees_each_chunk_before_it_computes_the_next(monkeypatch):
    earlier, log_softmax = [], Head.log_softmax

    def watched(*arguments):
        assert all(reference() is None for reference in earlier)
        log_probs_and_slope = log_softmax(*arguments)
        earlier.extend(map(weakref.ref, log_probs_and_slope))
        return log_probs_and_slope

    monkeypatch.setattr(Head, "log_softmax", watched)
    monkeypatch.setattr(CpuKernels, "max_logits_per_chunk", 2 * 8)
    head = Head(torch.nn.Linear(4, 8), LogitTransform(softcap=0.5), 1.0, CpuKernels())
    hidden, positions = torch.ones(6, 4, requires_grad=True), np.arange(6)
    head(hidden, positions, np.arange(6))[0].sum().backward()
    with torch.no_grad():
        head.reduce_rows(hidden, positions, lambda log_probs: log_probs.sum(-1), None)
    assert len(earlier) == 2 * (3 + 2 + 3)  # the backward pass reuses the last of the three chunks


def test_key_heads_that_are_spread_over_threads_get_the_plain_gradient():
    torch.set_num_threads(2)
    network = Network(tiny_model(num_attention_heads=6, num_key_value_heads=3, hidden_size=96), CPU, torch.float32)
    expected = outputs_and_gradients(network)
    assert notes_of(network) == [] and network.packed
    torch.testing.assert_close(outputs_and_gradients(network), expected, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(("threads", "lengths"), [(2, (1025, 1026)), (4, (1027, 1028))])  # each amount of padding
def test_long_branches_that_are_halved_get_plain_attentions_gradient(threads, lengths):
    torch.set_num_threads(threads)
    tree = PrefixTree([sequence(np.arange(5), np.full(length, length)) for length in lengths])
    nodes, generator = np.arange(len(tree.tokens)), torch.Generator().manual_seed(0)
    visible = torch.from_numpy((nodes <= nodes[:, None]) & (nodes[:, None] < tree.subtree_end))
    *parts, grad = (torch.randn(1, heads, len(nodes), 8, generator=generator) for heads in (3, 1, 1, 3))
    parts = [part.requires_grad_() for part in parts]
    plain = torch.nn.functional.scaled_dot_product_attention(*parts, visible, scale=0.3, enable_gqa=True)
    packed = BlockAttention(tree)(*parts, AttentionOptions(0.3)).transpose(1, 2)
    found, expected = (torch.autograd.grad(output, parts, grad) for output in (packed, plain))
    torch.testing.assert_close(found, expected, atol=2e-5, rtol=1e-4)


def test_what_cannot_be_packed_exactly_takes_the_plain_path_and_says_so():
    network = Network(tiny_model("bloom"), CPU, torch.float32)
    expected = outputs_and_gradients(network)
    [note] = notes_of(network)
    assert "plain" in note and not network.packed
    torch.testing.assert_close(outputs_and_gradients(network), expected, atol=1e-5, rtol=1e-4)


def test_the_probe_catches_an_unknown_transform_of_the_logits():
    model = tiny_model()
    model.register_forward_hook(lambda _, inputs, output: setattr(output, "logits", output.logits * 2))
    network = Network(model, CPU, torch.float32)
    assert "full logits" in notes_of(network)[0]


def test_the_probe_catches_a_layer_that_only_has_a_known_name():
    model = tiny_model()
    stock = type(model.model.norm)
    model.model.norm.__class__ = type(stock.__name__, (stock,), {"forward": lambda self, x: 2 * stock.forward(self, x)})
    network = Network(model, CPU, torch.float32)
    expected = outputs_and_gradients(network)
    notes_of(network)
    assert network.packed and not network.kernels.uses_fused_layers
    torch.testing.assert_close(outputs_and_gradients(network), expected, atol=1e-5, rtol=1e-4)


def test_no_mask_spans_the_pack():
    answers = np.random.default_rng(0).integers(4, 44, (4, 4096))
    attention = BlockAttention(PrefixTree([sequence(np.arange(50), answer) for answer in answers]))
    assert all(piece.visible is None for kind in attention.pieces(None) for piece in kind)


tokens = st.lists(st.integers(0, 2), min_size=1, max_size=6).map(np.array)
row_lists = st.lists(st.builds(sequence, tokens, tokens), min_size=1, max_size=8)


@given(row_lists, st.integers(1, 30))
@settings(derandomize=True, max_examples=60, deadline=None, database=None)
def test_the_tree_holds_each_prefix_once_and_micro_batches_keep_the_budget(batch, budget):
    tree = PrefixTree(batch)
    assert len(tree.tokens) == len({tuple(row.inputs[: end + 1]) for row in batch for end in range(len(row.inputs))})
    contexts = [row.inputs[: position + 1].tolist() for row in batch for position in row.predictors]
    nodes = np.arange(len(tree.tokens))
    assert [tree.tokens[(nodes <= q) & (q < tree.subtree_end)].tolist() for q in tree.predictors] == contexts
    parts = micro_batches(batch, budget, None, packed=True)
    assert sorted(index for part in parts for index in part) == list(range(len(batch)))
    assert all(len(part) == 1 or len(PrefixTree([batch[i] for i in part]).tokens) <= budget for part in parts)


def test_micro_batches_can_be_limited_by_sequences_and_count_padding_on_the_plain_path():
    batch = [sequence(np.arange(4), np.arange(length)) for length in (1, 1, 1, 7)]
    assert micro_batches(batch, 100, 3, packed=True) == [[0, 1, 2], [3]]
    assert micro_batches(batch, 30, None, packed=False) == [[0, 1, 2], [3]]
