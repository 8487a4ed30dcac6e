"""Running a network in float32 for a moment, whatever dtype its weights are stored and gathered in."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from verl_ext.learner.internals import tensor_tables


@contextmanager
def computing_in_float32(network: nn.Module) -> Iterator[None]:
    """Within this context, forward passes run in float32. It is meant for passes without gradients.

    A block is upcast only while it runs, which takes little memory.
    """
    blocks = [module for module in network.modules() if isinstance(module, GradientCheckpointingLayer)]
    within_blocks = {part for block in blocks for part in block.modules()}
    # A unit is a module whose hooks upcast a list of modules: each block its own, and the network all the rest.
    units = {network: [part for part in network.modules() if part not in within_blocks]}
    units |= {block: list(block.modules()) for block in blocks}
    replaced: dict[nn.Module, list[tuple[dict[str, Any], str, Any]]] = {}

    def upcast(unit: nn.Module, _: Any) -> None:
        tables = [table for part in units[unit] for table in tensor_tables(part)]
        replaced[unit] = [(table, name, value) for table in tables for name, value in table.items() if _is_half(value)]
        for table, name, value in replaced[unit]:
            table[name] = value.float()

    def restore(unit: nn.Module, *_: Any) -> None:
        for table, name, value in replaced.pop(unit, ()):
            table[name] = value

    with ExitStack() as hooks:
        for unit in units:  # these run inside FSDP's hooks, which gather the weights and free them again
            hooks.enter_context(unit.register_forward_pre_hook(upcast))
            hooks.enter_context(unit.register_forward_hook(restore, prepend=True, always_call=True))
        yield


def _is_half(value: Tensor | None) -> bool:
    return value is not None and value.dtype in (torch.bfloat16, torch.float16)
