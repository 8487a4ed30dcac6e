"""The fast paths in bfloat16, each against a plain one in float32.

Rounding alone moves the results. So a fast path may be `_MARGIN` times as far from float32 as the plain path is in
bfloat16.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from benchmarks.check_gpu.models import Setup
from tests.samples import sample, segment, sequence, update
from verl_ext.engines.base import Request, Sampling
from verl_ext.engines.torch.gpu_probe import complete
from verl_ext.engines.torch.model import TorchModel
from verl_ext.kernels import kernels_for
from verl_ext.kernels.attention import AttentionOptions, Window
from verl_ext.kernels.base import Kernels
from verl_ext.kernels.fused_head import FusedHead
from verl_ext.kernels.log_probs import LogitTransform
from verl_ext.kernels.prefix_tree import PrefixTree
from verl_ext.kernels.tree_attention import PlainAttention
from verl_ext.learner.learner import Learner
from verl_ext.learner.network import Network
from verl_ext.learner.ranks import Ranks

_MARGIN = 2
_PATHS = (torch.bfloat16, True), (torch.bfloat16, False), (torch.float32, False)
"""The dtype, and whether it is the fast path, in the order of `_within_rounding`'s arguments."""
_ATTENTION_LIMIT = 0.02
_TEMPERATURE = 0.7


def attention(setup: Setup) -> Iterator[str]:
    config, device, rng = setup.config, torch.device(setup.device), np.random.default_rng(0)
    tree = PrefixTree([sequence(np.arange(200), rng.integers(0, 99, size)) for size in (1, 90, 300, 400)])
    heads = config.num_attention_heads, *[config.num_key_value_heads] * 2
    rounded = [torch.randn(1, count, len(tree.tokens), config.head_dim, device=device).bfloat16() for count in heads]
    sinks, direction = torch.randn(heads[0], device=device), torch.randn_like(rounded[0].transpose(1, 2))
    kinds = {"causal": {}, "window": {"window": Window(150)}, "soft cap": {"softcap": 2.0}, "sinks": {"sinks": sinks}}
    for name, more in kinds.items():
        results, ours = [], kernels_for(setup.device).attention(tree, device)
        for attend, dtype in ((ours, torch.bfloat16), (PlainAttention(tree), torch.float32)):
            parts = [tensor.to(dtype, copy=True).requires_grad_() for tensor in rounded]
            output = attend(*parts, AttentionOptions(config.head_dim**-0.5, **more))
            results.append([output, *torch.autograd.grad(output, parts, direction.to(dtype))])
        worst = max(map(_error, *results))
        yield f"{name}: values and gradients within {worst:.2%} of plain attention"
        assert worst < _ATTENTION_LIMIT


def head(setup: Setup) -> Iterator[str]:
    """On a GPU the rows fill more than one chunk. Most have several targets."""
    config, rng, rows = setup.config, np.random.default_rng(0), 16 * setup.length
    layer = torch.nn.Linear(config.hidden_size, config.vocab_size, device=setup.device).bfloat16()
    hidden = 4 * torch.randn(rows, config.hidden_size, device=setup.device).bfloat16()
    positions, targets = rng.integers(0, rows, 3 * rows), rng.integers(0, config.vocab_size, 3 * rows)
    directions = torch.randn(2, 3 * rows, device=setup.device).unbind()

    def values_and_gradients(transform: LogitTransform, dtype: torch.dtype, is_fast: bool) -> list[Tensor]:
        inputs = hidden.to(dtype, copy=True).requires_grad_()
        if is_fast:
            scores = FusedHead(layer.to(dtype), transform, _TEMPERATURE, Kernels())(inputs, positions, targets)
        else:
            log_probs = (transform(layer.to(dtype)(inputs)) / _TEMPERATURE).log_softmax(-1)
            scores = log_probs[positions, targets], -(log_probs.exp() * log_probs).sum(-1)[positions]
        gradients = torch.autograd.grad(scores, [inputs, *layer.parameters()], directions)
        return [torch.cat(scores).detach(), *gradients]

    names = "log-probs and entropy", "the input's gradient", "the weight's gradient", "the bias's gradient"
    for kind, transform in {"": LogitTransform(), " with a scale and a cap": LogitTransform(1.5, 8.0)}.items():
        for name, *results in zip(names, *(values_and_gradients(transform, *path) for path in _PATHS), strict=True):
            yield from _within_rounding(name + kind, *results)


def learner(setup: Setup) -> Iterator[str]:
    sequences = [sequence(*pair) for pair in _prompts_and_answers(setup)]

    def log_probs_and_gradient(dtype: torch.dtype, is_fast: bool) -> tuple[Tensor, Tensor]:
        network = Network(setup.plain_model(dtype), torch.device(setup.device), dtype)
        if is_fast:
            network.choose_path(pack=True)
            assert network.packed and network.chunked, network.notes
        scores = network(sequences, _TEMPERATURE)
        (scores.main @ torch.linspace(-1, 1, len(scores.main), device=setup.device) + scores.entropy.sum()).backward()
        return scores.main.detach(), torch.cat([parameter.grad.flatten() for parameter in network.parameters()])

    by_path = [log_probs_and_gradient(*path) for path in _PATHS]
    for name, *results in zip(("log-probs", "gradient"), *by_path, strict=True):
        yield from _within_rounding(name, *results)


@torch.no_grad()
def engine(setup: Setup) -> Iterator[str]:
    sampling = Sampling(max_tokens=12, temperature=_TEMPERATURE)
    prompts = [np.append(*pair)[: 2 * setup.length - 12].tolist() for pair in _prompts_and_answers(setup)]
    requests = [Request(id=str(n), prompt=prompt, sampling=sampling, seed=n) for n, prompt in enumerate(prompts * 10)]
    references = [setup.plain_model(dtype) for dtype in (torch.bfloat16, torch.float32)]
    for mode in ("false", "true"):
        model = TorchModel(setup.plan(f"trainer.deterministic={mode}").engine)
        assert not model.notes, model.notes
        together = complete(model.batcher, requests)
        pairs = [(prompt, together[str(n)].tokens) for n, prompt in enumerate(prompts)]
        fast = torch.tensor([together[str(n)].log_probs for n in range(len(prompts))]).flatten()
        plain, exact = (torch.cat([_log_probs(reference, *pair) for pair in pairs]) for reference in references)
        yield from _within_rounding(f"log-probs with deterministic={mode}", fast, plain, exact)
    assert complete(model.batcher, requests[::-1]) == together, "A cache hit or another order changes the bits."
    for request in requests[::9]:
        model.batcher.forget()
        assert complete(model.batcher, [request])[request.id] == together[request.id], "The batch changes the bits."
    yield f"an answer has the same bits alone, in a batch of {len(requests)} and from the cache"


def no_waiting(setup: Setup) -> Iterator[str]:
    """Have torch raise at any operation in a pass that waits for the GPU."""
    settings = setup.plan("trainer.max_log_prob_gap=0", "actor.entropy_coeff=0.01").learner
    (ranks := Ranks(settings.mesh)).join("127.0.0.1", ranks.listen("127.0.0.1"))
    trained, pairs = Learner(settings, ranks, None), _prompts_and_answers(setup)
    run_pass = trained.policy._pass

    def strict_pass(*arguments: Any) -> None:
        torch.cuda.set_sync_debug_mode("error")
        run_pass(*arguments)
        torch.cuda.set_sync_debug_mode("default")

    for step in (1, 2):  # the first compiles
        update(trained, [sample(n, n // 4, n % 2, segment(*pair)) for n, pair in enumerate(pairs)], step)
        trained.policy._pass = strict_pass if setup.device == "cuda" else run_pass
    ranks.leave()
    yield "no pass of an update waits for the GPU" if setup.device == "cuda" else "only a GPU can show this"


def _prompts_and_answers(setup: Setup) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return two groups of four answers of unequal lengths."""
    rng, vocabulary = np.random.default_rng(0), setup.config.vocab_size
    return [
        (prompt, rng.integers(4, vocabulary, setup.length // divisor))
        for prompt in rng.integers(4, vocabulary, (2, setup.length - 3))
        for divisor in (1, 2, 3, 30)
    ]


def _log_probs(model: Any, prompt: list[int], answer: list[int]) -> Tensor:
    logits = model(torch.tensor([prompt + answer[:-1]], device=model.device)).logits[0, -len(answer) :]
    return (logits.float() / _TEMPERATURE).log_softmax(-1)[range(len(answer)), answer].cpu()


def _within_rounding(name: str, fast: Tensor, plain: Tensor, exact: Tensor) -> Iterator[str]:
    ours, theirs = _error(fast, exact), _error(plain, exact)
    yield f"{name}: {ours:.3%} from float32, where the plain path in bfloat16 is {theirs:.3%} from it"
    assert ours < _MARGIN * theirs


def _error(found: Tensor, exact: Tensor) -> float:
    """Return the relative error. One that is not finite is infinite, so that `max` cannot skip it."""
    return ((found - exact).norm() / exact.norm()).nan_to_num(torch.inf).item()
