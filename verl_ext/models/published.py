"""From the tensors of a transformers model to the names and layout in which it was published.

On loading, transformers renames tensors, stacks experts and splits fused layers. Its rules are run forwards over the
stored names, which tells exactly where each went; only the reshaping is run backwards.
"""

import copy
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    rename_source_key,
    revert_weight_conversion,
)

from verl_ext.core.errors import RunError
from verl_ext.core.seeding import Generators
from verl_ext.models.adapters import Adapter
from verl_ext.models.layers import towers_of
from verl_ext.models.loading import auto_class

Named = tuple[str, Tensor]


def empty_model(config: Any, trust_remote_code: bool = False) -> Any:
    """The model with its towers, and no weights behind its tensors."""
    with Generators(0), torch.device("meta"):  # one at a time: transformers patches torch while it builds
        return auto_class(config).from_config(copy.deepcopy(config), trust_remote_code=trust_remote_code)


def as_transformers_stores(model: Any, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """For when the model's own files are not at hand."""
    return revert_weight_conversion(model, tensors)


def require_arrival(needed: Iterable[str], arrived: Collection[str], engine: str) -> None:
    if missing := sorted(name for name in needed if name not in arrived):
        raise RunError(
            f"{engine} needs {len(missing)} tensor(s) that the update did not bring, such as {missing[0]}. "
            "It would sample from another model than the learner's, so the run stops."
        )


class Published:
    """How a model's language part was stored.

    published = Published.of(empty_model(config), stored_names(path))
    files = dict(published.convert(trained.named_parameters()))
    """

    def __init__(self, parameters: Iterable[str], model: Any = None) -> None:
        """By itself it changes nothing, which is right for a model that brings its own code."""
        self.model = model or torch.nn.Module()
        self.parameters = list(parameters)
        """As the learner names them, so a tied head is left out."""
        self.buffers: list[str] = []
        self.others: dict[str, bool] = {}
        """The stored tensors that no learner holds, and whether the model has a place for each, as in a tower."""
        self._tied: dict[str, str] = {}
        self._renamed: dict[str, str] = {}
        self._reshaped: dict[str, _Reshaping] = {}

    @classmethod
    def of(cls, model: Any, names: Iterable[str]) -> "Published":
        """`model` is from `empty_model`, and `names` are those in its files."""
        state, towers = model.state_dict(keep_vars=True), tuple(f"{name}." for name in towers_of(model))
        first_name = {tensor: name for name, tensor in model.named_parameters()}
        self = cls((name for name in first_name.values() if not name.startswith(towers)), model)
        self._tied = {name: first_name[own] for name, own in state.items() if first_name.get(own, name) != name}
        rules = get_model_conversion_mapping(model)
        renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
        for name in names:
            target, pattern = rename_source_key(name, renamings, converters, model.base_model_prefix, state)
            if target not in state and name in state:
                target, pattern = name, None
            if target not in state or target.startswith(towers):
                self.others[name] = target in state
            elif pattern is None:
                self._renamed[target] = name
            else:
                renamed = rename_source_key(name, renamings, [])[0]
                if target not in self._reshaped:
                    rule = next(own for own in converters if own.rename_source_key(renamed)[1])
                    reshaping = _Reshaping(model, rule, target, state)
                    self._reshaped |= dict.fromkeys(reshaping.sources, reshaping)
                self._reshaped[target].stored[_without_prefix(renamed, model)] = name
        self.buffers = [name for name in saved_buffers(model) if name in self._renamed]
        return self

    def is_reshaped(self, name: str) -> bool:
        return name in self._reshaped

    def groups(self, names: Iterable[str]) -> list[list[str]]:
        """The names, with those together that are stored in one tensor."""
        groups = defaultdict(list)
        for name in names:
            groups[self._reshaped[name].sources[0] if name in self._reshaped else name].append(name)
        return list(groups.values())

    def untie(self, names: Collection[str]) -> None:
        """transformers gives a head its own weights if the files do, whatever the config says."""
        self.parameters += [name for name in self._tied if name in names]
        self._tied = {name: first for name, first in self._tied.items() if name not in names}

    def convert(self, tensors: Iterable[Named]) -> Iterator[Named]:
        """Yield each stored tensor as soon as all that it is made of has come."""
        waiting: dict[str, Tensor] = {}
        for name, tensor in tensors:
            if reshaping := self._reshaped.get(name):
                waiting[name] = tensor if len(reshaping.sources) == 1 else tensor.clone()  # its bucket may be reused
                if all(source in waiting for source in reshaping.sources):
                    yield from reshaping.undo({source: waiting.pop(source) for source in reshaping.sources})
            else:
                twins = [name, *(twin for twin, first in self._tied.items() if first == name)]
                for stored in [self._renamed[own] for own in twins if own in self._renamed] or [name]:
                    yield stored, tensor

    def merged(
        self, stored: Mapping[str, Tensor], adapters: Mapping[str, Adapter], names: Iterable[str], device: str = "cpu"
    ) -> Iterator[Named]:
        """The stored tensors that these of the model's stand for. Those with an adapter get it added, in float32."""
        for group in self.groups(names):
            if any(name in adapters for name in group):
                changes = [(name, self._change(name, adapters.get(name), device)) for name in group]
                yield from ((name, stored[name].to(device) + change) for name, change in self.convert(changes))
            else:
                yield from ((name, stored[name].to(device)) for name in self.stored_for(group) if name in stored)

    def stored_for(self, group: list[str]) -> list[str]:
        if reshaping := self._reshaped.get(group[0]):
            return list(reshaping.stored.values())
        return [name for name, _ in self.convert((name, torch.empty(0)) for name in group)]

    def _change(self, name: str, adapter: Adapter | None, device: str) -> Tensor:
        if adapter is None:
            return torch.zeros(self.model.get_parameter(name).shape, device=device)
        return adapter._replace(down=adapter.down.to(device), up=adapter.up.to(device)).change()


class _Reshaping:
    """Some stored tensors, and those that one of transformers' converters makes of them."""

    def __init__(self, model: Any, rule: Any, first: str, state: Collection[str]) -> None:
        self._model, self._backwards = model, rule.reverse_transform()
        self._name, layer = self._backwards.rename_source_key(first)[0], first.rsplit(".", 2)[0]
        found = {name: self._backwards.rename_source_key(name) for name in state if name.startswith(layer)}
        self._patterns = {name: pattern for name, (into, pattern) in found.items() if pattern and into == self._name}
        self.sources = sorted(self._patterns, key=lambda own: self._backwards.source_patterns.index(found[own][1]))
        self.stored: dict[str, str] = {}
        """From the name that the converter knows a tensor by to that in the files."""

    def undo(self, tensors: dict[str, Tensor]) -> Iterator[Named]:
        converter = copy.deepcopy(self._backwards)
        for name, tensor in tensors.items():
            converter.add_tensor(self._name, name, self._patterns[name], tensor)
        for name, made in converter.convert(self._name, model=self._model, config=self._model.config).items():
            yield self.stored[_without_prefix(name, self._model)], made[0] if isinstance(made, list) else made


def _without_prefix(name: str, model: Any) -> str:
    return name.removeprefix(f"{model.base_model_prefix}.")


def saved_buffers(model: Any) -> dict[str, Tensor]:
    saved = model.state_dict().keys()
    return {name: buffer for name, buffer in model.named_buffers() if name in saved}
