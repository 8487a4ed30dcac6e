"""Attention within a prefix tree on a CPU, without a mask or a score matrix over the whole pack."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from verl_ext.kernels.prefix_tree import Block, Branch, PrefixTree
from verl_ext.kernels.scoring import Scoring, Window, additive_mask
from verl_ext.kernels.tree_attention import BLOCK, PlainAttention

_BUNDLE_TOKENS = 96  # shorter branches share one masked call, since a call costs more than their arithmetic
_HALVED_TOKENS = 1024
_FLASH = "_scaled_dot_product_flash_attention_for_cpu"


def is_available() -> bool:
    """Only these private operators give the log-sum-exp."""
    return hasattr(torch.ops.aten, _FLASH) and hasattr(torch.ops.aten, f"{_FLASH}_backward")


def _flash(*arguments: Any, **options: Any) -> Any:
    return getattr(torch.ops.aten, _FLASH)(*arguments, **options)


def _flash_backward(*arguments: Any, **options: Any) -> Any:
    return getattr(torch.ops.aten, f"{_FLASH}_backward")(*arguments, **options)


class _Piece(NamedTuple):
    """Some queries against some of their keys. A query's pieces are merged by their log-sum-exp."""

    queries: slice
    keys: Tensor
    causal: bool = False
    visible: Tensor | None = None

    @classmethod
    def of(cls, block: Block) -> "_Piece":
        return cls(block.queries, torch.from_numpy(block.keys), visible=torch.from_numpy(block.visible))

    def mask(self, dtype: torch.dtype) -> Tensor | None:
        return None if self.visible is None else additive_mask(self.visible, dtype)


class _Pieces(NamedTuple):
    own: list[_Piece]
    """Each query is in exactly one of these."""
    inherited: list[_Piece]


class BlockAttention:
    """Each branch attends to itself causally and to its ancestors freely. A window takes masked blocks."""

    def __init__(self, tree: PrefixTree) -> None:
        self._tree, self._plain, self._pieces = tree, PlainAttention(tree), dict[Window | None, _Pieces]()

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        if scoring.softcap:  # the kernel has no place for it
            return self._plain(query, key, value, scoring)
        parts = (part.transpose(1, 2).contiguous() for part in (query, key, value))
        return _Blocks.apply(*parts, scoring.sinks, self.pieces(scoring.window), scoring.scale)

    def pieces(self, window: Window | None) -> _Pieces:
        if window not in self._pieces:
            if self._tree.narrowing(window):
                self._pieces[window] = _Pieces(list(map(_Piece.of, self._tree.blocks(BLOCK, window))), [])
            else:
                self._pieces[window] = _by_branch(self._tree)
        return self._pieces[window]


def _by_branch(tree: PrefixTree) -> _Pieces:
    bundles: list[list[Branch]] = []
    for branch in tree.branches:
        if not bundles or branch.stop - bundles[-1][0].start > _BUNDLE_TOKENS:
            bundles.append([])
        bundles[-1].append(branch)
    pieces = _Pieces([], [])
    for bundle in bundles:
        start, stop, ancestors = bundle[0].start, bundle[-1].stop, bundle[0].ancestors
        if len(bundle) > 1:
            pieces.own.append(_Piece.of(tree.block(start, stop)))
            continue
        pieces.own.append(_Piece(slice(start, stop), torch.arange(start, stop), causal=True))
        if len(ancestors):
            pieces.inherited.append(_Piece(slice(start, stop), torch.from_numpy(ancestors)))
    return pieces


def _operands(piece: _Piece, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
    parts = query[:, piece.queries], key.index_select(1, piece.keys), value.index_select(1, piece.keys)
    return [part.transpose(1, 2) for part in parts]


def _gradients(tensors: list[Tensor], causal: bool, mask: Tensor | None, scale: float) -> list[Tensor]:
    """Takes the output's gradient, query, key, value, output and log-sum-exp, as [batch, heads, nodes, ...].

    The kernel gives each thread whole key heads. Where they do not share out evenly, a long triangle is halved, or
    each query head gets a copy.
    """
    grad, query, key, value, *results = tensors
    uneven, sharing = len(key) * key.shape[1] % torch.get_num_threads(), query.shape[1] // key.shape[1]
    if uneven and causal and len(query) == 1 and query.shape[2] >= _HALVED_TOKENS:
        return _gradients_in_halves(tensors, scale)
    if spread := uneven and sharing > 1 and query.shape[2] > _BUNDLE_TOKENS:
        key, value = key.repeat_interleave(sharing, 1), value.repeat_interleave(sharing, 1)
    own, *others = _flash_backward(grad, query, key, value, *results, 0.0, causal, attn_mask=mask, scale=scale)
    return [own, *(part.unflatten(1, (-1, sharing)).sum(2) if spread else part for part in others)]


def _gradients_in_halves(tensors: list[Tensor], scale: float) -> list[Tensor]:
    """A causal triangle is two smaller ones and a square, which is two oblongs. Each pair is a batch."""

    def fold(part: Tensor) -> Tensor:
        return part[0].unflatten(1, (2, -1)).transpose(0, 1)

    def unfold(part: Tensor) -> Tensor:
        return part.transpose(0, 1).flatten(1, 2)[None]

    length = tensors[0].shape[2]  # padding has no gradient, and only padding sees it
    halves = [fold(F.pad(part, (0, 0) * (part.dim() - 3) + (0, -length % 4))) for part in tensors]
    own, *others = _gradients(halves, True, None, scale)
    oblongs = [fold(part[1:]) for part in halves]
    oblongs[2:4] = [part[:1].expand_as(part) for part in halves[2:4]]
    more_own, *more_others = _gradients(oblongs, False, None, scale)
    own[1:] += unfold(more_own)
    for part, more in zip(others, more_others, strict=True):
        part[0] += more.sum(0)
    return [unfold(part)[:, :, :length] for part in (own, *others)]


class _Blocks(torch.autograd.Function):
    """Gathers keys again in the backward pass, so it stores no more than plain attention does.

    Tensors are [1, nodes, heads, width].
    """

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, plan: _Pieces, scale: float
    ) -> Tensor:
        def attend(piece: _Piece) -> list[Tensor]:
            mask = piece.mask(query.dtype)
            results = _flash(*_operands(piece, query, key, value), 0.0, piece.causal, attn_mask=mask, scale=scale)
            return [result.transpose(1, 2) for result in results]

        output, log_sum = (torch.cat(parts, dim=1) for parts in zip(*map(attend, plan.own), strict=True))
        for piece in plan.inherited:
            extra, extra_log_sum = attend(piece)
            merged = torch.logaddexp(log_sum[:, piece.queries], extra_log_sum)
            output[:, piece.queries].lerp_(extra, (extra_log_sum - merged).exp()[..., None].to(extra.dtype))
            log_sum[:, piece.queries] = merged
        if sinks is not None:  # one more piece, whose values are zero
            output *= (log_sum - sinks).sigmoid()[..., None].to(output.dtype)
            log_sum = torch.logaddexp(log_sum, sinks.to(log_sum.dtype))
        ctx.save_for_backward(query, key, value, sinks, output, log_sum)
        ctx.plan, ctx.scale = plan, scale
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, sinks, output, log_sum = ctx.saved_tensors
        grad_query, grad_key, grad_value = map(torch.zeros_like, (query, key, value))
        for piece in ctx.plan.own + ctx.plan.inherited:
            own_grad, *results = (part[:, piece.queries].transpose(1, 2) for part in (grad, output, log_sum))
            tensors = [own_grad, *_operands(piece, query, key, value), *results]
            grads = _gradients(tensors, piece.causal, piece.mask(query.dtype), ctx.scale)
            grad_query[:, piece.queries] += grads[0].transpose(1, 2)
            grad_key[0].index_add_(0, piece.keys, grads[1][0].transpose(0, 1))
            grad_value[0].index_add_(0, piece.keys, grads[2][0].transpose(0, 1))
        grad_sinks = None if sinks is None else -((sinks - log_sum).exp() * (grad * output).sum(-1)).sum((0, 1))
        return grad_query, grad_key, grad_value, grad_sinks, None, None
