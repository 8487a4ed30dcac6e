"""Loading a model so that a rank never holds more than one unsharded block in private memory.

Most tensors stay memory-mapped until they are sharded. Experts are the exception: files store them one by one, and
transformers copies them into stacks as it loads. So we load placeholders, and stack a block's experts only when that
block is about to be sharded.
"""

import copy
import re
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from verl_ext.config.settings import ModelSettings
from verl_ext.models.internals import conversion_rules, dot_natural_key, rename_source_key
from verl_ext.models.layers import experts_of
from verl_ext.models.loading import load_causal_lm, load_checked, prepare_for_text
from verl_ext.models.stored import stored_tensors
from verl_ext.models.tower import take_tower

Values = Callable[[nn.Parameter], Tensor]
"""Returns the real values of one of the model's parameters, in their stored precision."""

_ONE_EXPERT = re.compile(r"experts\.\d+\.")  # as in "model.layers.0.mlp.experts.7.up_proj.weight"


def load_in_parts(settings: ModelSettings, needs_head: bool = True) -> tuple[Any, Values]:
    """Return the model, whose experts may be placeholders, and the function that gives each parameter's values."""
    try:
        stored = stored_tensors(settings.path)
    except Exception:  # a damaged file, which `load_causal_lm` reports with a good message
        stored = {}
    if not any(_ONE_EXPERT.search(name) for name in stored):
        return load_causal_lm(settings, "auto", needs_head), lambda parameter: parameter.data
    skeleton = load_causal_lm(settings, "auto", needs_head, device_map="meta")
    stackers = _take_out_experts(skeleton, stored)
    for name in stackers:  # each placeholder is one expanded zero, which takes no memory
        stack = skeleton.get_parameter(name)
        stored[name] = stack.new_zeros((), device="cpu").expand(stack.shape)
    config = tower.config if (tower := take_tower(skeleton)) else skeleton.config  # a tower's keeps the placeholders
    options = {"config": config, "generation_config": skeleton.generation_config, "dtype": skeleton.dtype}
    model, _, _ = load_checked(type(skeleton), path=None, state_dict=stored, **options)
    model = prepare_for_text(model, settings)
    placeholder_names = {model.get_parameter(name): name for name in stackers}

    def values(parameter: nn.Parameter) -> Tensor:
        if (name := placeholder_names.pop(parameter, None)) is None:
            return parameter.data
        [stack] = stackers.pop(name).convert(name, model=skeleton, config=skeleton.config).values()
        return (stack[0] if isinstance(stack, list) else stack).to(parameter.dtype)

    return model, values


def _take_out_experts(skeleton: Any, stored: dict[str, Tensor]) -> dict[str, Any]:
    """Remove the experts' tensors from `stored`. Return, by each stack's name, a converter that will stack them."""
    renamings, converters = conversion_rules(skeleton)
    by_pattern = {pattern: rule for rule in converters for pattern in rule.source_patterns}
    expected = skeleton.state_dict()
    experts = experts_of(skeleton)
    stackers: dict[str, Any] = {}
    for name in sorted(filter(_ONE_EXPERT.search, stored), key=dot_natural_key):  # expert 2 before expert 10
        target, pattern = rename_source_key(name, renamings, converters, skeleton.base_model_prefix, expected)
        if pattern and target in expected and target.rpartition(".")[0] in experts:
            if target not in stackers:
                stackers[target] = copy.deepcopy(by_pattern[pattern])
            stackers[target].add_tensor(target, name, pattern, stored.pop(name))
    return stackers
