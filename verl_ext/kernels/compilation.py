"""How the learner's GPU kernels are compiled, so that a call gets the same machine code whatever ran before it."""

import functools
from collections.abc import Callable
from typing import Any

import torch

# Attention has 11 padded sizes up to a million tokens. Each is compiled with and without gradients, and for each shape
# of attention heads in up to four models.
_MAX_COMPILED_SHAPES = 256


def run_compiled(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call the function, compiled if its first argument is on a GPU. Each new shape is compiled on its own."""
    if not arguments[0].is_cuda:
        return function(*arguments)
    with torch.compiler.config.patch(recompile_limit=_MAX_COMPILED_SHAPES):  # type: ignore[attr-defined]
        return compiled(function)(*arguments)


@functools.cache
def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a function.

    With dynamic shapes, the first call's sizes would choose the order of the sums, and a resumed run has another first
    call. Without `fullgraph`, torch could fall back to eager mode, which for attention builds the whole score matrix.
    The options keep timings from choosing among kernels. `torch.use_deterministic_algorithms` sets the first too, but
    only for the thread that calls it.
    """
    options: dict[str, Any] = {"deterministic": True, "triton.autotune_pointwise": False}
    return torch.compile(function, dynamic=False, fullgraph=True, options=options)
