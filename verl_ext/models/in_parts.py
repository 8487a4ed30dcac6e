"""Loading a model so that a rank holds no more than one block of it in memory of its own.

Most tensors stay memory-mapped until they are sharded. But experts are stored one by one and stacked by transformers,
which copies them, so that is put off until each block's turn.
"""

import copy
import re
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

from verl_ext.config.settings import ModelSettings
from verl_ext.models.layers import experts_of
from verl_ext.models.loading import load_causal_lm, load_checked, ready_to_run
from verl_ext.models.stored import stored_tensors

Values = Callable[[nn.Parameter], Tensor]
"""From a parameter of the model to the numbers that it stands for, in their stored precision."""

_ONE_EXPERT = re.compile(r"experts\.\d+\.")


def load_in_parts(settings: ModelSettings, needs_head: bool = True) -> tuple[Any, Values]:
    try:
        stored = stored_tensors(settings.path)
    except Exception:  # a damaged file, which the plain way of loading reports
        stored = {}
    if not any(_ONE_EXPERT.search(name) for name in stored):
        return load_causal_lm(settings, "auto", needs_head), lambda parameter: parameter.data
    skeleton = load_causal_lm(settings, "auto", needs_head, device_map="meta")
    stackers = _take_out_experts(skeleton, stored)
    for name in stackers:  # one number that stands for all, and takes no memory
        stored[name] = (stack := skeleton.get_parameter(name)).new_zeros((), device="cpu").expand(stack.shape)
    options = {"config": skeleton.config, "generation_config": skeleton.generation_config, "dtype": skeleton.dtype}
    model = ready_to_run(load_checked(type(skeleton), None, state_dict=stored, **options)[0], settings)
    names = {model.get_parameter(name): name for name in stackers}

    def values(parameter: nn.Parameter) -> Tensor:
        if (name := names.pop(parameter, None)) is None:
            return parameter.data
        [stack] = stackers.pop(name).convert(name, model=skeleton, config=skeleton.config).values()
        return (stack[0] if isinstance(stack, list) else stack).to(parameter.dtype)

    return model, values


def _take_out_experts(skeleton: Any, stored: dict[str, Tensor]) -> dict[str, Any]:
    """Return, by the name of each stack, transformers' converter with the stored tensors that go into it."""
    mapping = get_model_conversion_mapping(skeleton)
    renamings = [rule for rule in mapping if isinstance(rule, WeightRenaming)]
    converters = [rule for rule in mapping if isinstance(rule, WeightConverter)]
    by_pattern = {pattern: rule for rule in converters for pattern in rule.source_patterns}
    expected, experts, stackers = skeleton.state_dict(), experts_of(skeleton), dict[str, Any]()
    for name in sorted(filter(_ONE_EXPERT.search, stored), key=dot_natural_key):
        target, pattern = rename_source_key(name, renamings, converters, skeleton.base_model_prefix, expected)
        if pattern and target in expected and target.rpartition(".")[0] in experts:
            if target not in stackers:
                stackers[target] = copy.deepcopy(by_pattern[pattern])
            stackers[target].add_tensor(target, name, pattern, stored.pop(name))
    return stackers
