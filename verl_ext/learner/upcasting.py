"""Running a network in float32 for a moment, whatever dtype its weights are stored and gathered in."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from transformers.modeling_layers import GradientCheckpointingLayer

from verl_ext.learner.internals import tensor_tables


@contextmanager
def computing_in_float32(network: nn.Module) -> Iterator[None]:
    """Within this context, forward passes run in float32. It is meant for passes without gradients.

    A block is upcast only while it runs, which takes little memory.
    """
    # A unit is the network, a block, or whatever else FSDP gathers by itself. Its hooks upcast the modules in it, but
    # not those of a unit within it.
    innermost_unit: dict[nn.Module, nn.Module] = {}
    for module in network.modules():  # outer ones first
        if module is network or isinstance(module, GradientCheckpointingLayer | FSDPModule):
            innermost_unit |= dict.fromkeys(module.modules(), module)
    units = defaultdict[nn.Module, list[nn.Module]](list)
    for part, unit in innermost_unit.items():
        units[unit].append(part)
    replaced: dict[nn.Module, list[tuple[dict[str, Any], str, Any]]] = {}

    def upcast(unit: nn.Module, _: Any) -> None:
        tables = [table for part in units[unit] for table in tensor_tables(part)]
        replaced[unit] = [(table, name, value) for table in tables for name, value in table.items() if _is_half(value)]
        for table, name, value in replaced[unit]:
            # A parameter must stay one. peft takes it out for a pass, and would put a plain tensor back as a buffer.
            table[name] = nn.Parameter(value.float(), False) if isinstance(value, nn.Parameter) else value.float()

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
