"""The GPUs' output head, uncompiled. `tests/cuda/test_head.py` compiles it."""

import numpy as np
import pytest
import torch

from tests.samples import masked_samples
from tests.tiny import tiny_model
from verl_ext.kernels import fused_head
from verl_ext.kernels.base import Kernels
from verl_ext.kernels.fused_head import FusedHead
from verl_ext.kernels.log_probs import LogitTransform
from verl_ext.learner.network import Network

VOCABULARY, WIDTH = 50, 16
CASES = [(LogitTransform(), 1.0), (LogitTransform(0.25), 0.7), (LogitTransform(2.0, softcap=3.0), 1.3)]


@pytest.fixture(autouse=True)
def several_chunks(monkeypatch):
    monkeypatch.setattr(fused_head, "BLOCK_ROWS", 4)
    monkeypatch.setattr(fused_head, "CHUNK_BYTES", 2 * 4 * VOCABULARY * 4)


def plain_head(layer, transform, temperature, _):
    def score(hidden, positions, targets):
        rows = (transform(layer(hidden)) / temperature).log_softmax(-1)[positions]
        return rows[range(len(targets)), targets], -(rows.exp() * rows).sum(-1)

    return score


def values_and_gradients(make_head, transform, temperature, entropy_share=0.3, dtype=torch.float32):
    """Some positions have no target, some several, and some the same one twice."""
    rng = np.random.default_rng(0)
    hidden, weight, bias = (torch.from_numpy(rng.normal(size=size)) for size in [(30, WIDTH), (VOCABULARY, WIDTH), 50])
    layer, hidden = torch.nn.Linear(WIDTH, VOCABULARY, dtype=dtype), hidden.to(dtype).requires_grad_()
    layer.load_state_dict({"weight": weight, "bias": bias})
    positions, targets = (np.resize(rng.integers(0, stop, 40), 45) for stop in (30, VOCABULARY))
    log_probs, entropy = make_head(layer, transform, temperature, Kernels())(hidden, positions, targets)
    weights = torch.linspace(-1, 1, 45)
    loss = log_probs @ weights + (entropy_share and entropy_share * entropy @ weights.flip(0))
    return [log_probs, entropy, *torch.autograd.grad(loss, [hidden, *layer.parameters()])]


@pytest.mark.parametrize("entropy_share", [0, 0.3])
@pytest.mark.parametrize(("transform", "temperature"), CASES)
def test_it_matches_full_logits_in_values_and_gradients(transform, temperature, entropy_share):
    found, expected = (
        values_and_gradients(head, transform, temperature, entropy_share) for head in (FusedHead, plain_head)
    )
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-4)


def test_in_bfloat16_a_nearly_certain_token_keeps_its_gradient():
    """Its probability, 0.999, would round to 1."""
    layer = torch.nn.Linear(1, 2, bias=False, dtype=torch.bfloat16)
    layer.load_state_dict({"weight": torch.tensor([[7.0], [0.0]])})
    head, first = FusedHead(layer, LogitTransform(), 1.0, Kernels()), np.zeros(1, int)
    head(torch.ones(1, 1, dtype=torch.bfloat16), first, first)[0].backward()
    rest = 1 / (1 + np.exp(7))
    assert layer.weight.grad.flatten().tolist() == pytest.approx([rest, -rest], rel=0.01)


def test_in_a_network_it_replays_sampling_masks_and_reduces_rows():
    network = Network(tiny_model(), torch.device("cpu"), torch.float32)
    sequences, results = [sequence for sample in masked_samples()[:3] for sequence in sample.sequences], []
    network.kernels = Kernels()
    for chunked in (True, False):
        network.chunked = chunked
        scores = network(sequences, 0.7, replays=True)
        with torch.no_grad():
            reduced = network(sequences, 0.7, lambda rows: rows.amax(-1), replays=True).reduced
        gradients = torch.autograd.grad((scores.main + scores.entropy).mean(), list(network.parameters()))
        results.append([scores.main, scores.entropy, scores.full_log_probs, reduced, *gradients])
    torch.testing.assert_close(*results, atol=1e-5, rtol=1e-4)
