"""Converting a transformers model's tensors back to the names and layout of its published checkpoint.

On loading, transformers renames tensors, stacks experts and splits fused layers. We run its rules forwards over the
stored names, which tells exactly where each tensor went. Only the reshaping is run backwards.
"""

import copy
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from verl_ext.core.errors import RunError
from verl_ext.core.seeding import Generators
from verl_ext.kernels.rounding import add_rounded
from verl_ext.models.adapters import Adapter
from verl_ext.models.internals import conversion_rules, rename_source_key, revert_weight_conversion
from verl_ext.models.layers import towers_of, vision_towers_of
from verl_ext.models.loading import auto_class

NamedTensor = tuple[str, Tensor]


def empty_model(config: Any, trust_remote_code: bool = False) -> Any:
    """Build the model, towers included, on the meta device."""
    # `Generators` is also a lock, which is needed because transformers patches torch while it builds a model.
    with Generators(0), torch.device("meta"):
        return auto_class(config).from_config(copy.deepcopy(config), trust_remote_code=trust_remote_code)


def as_transformers_stores(model: Any, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Convert tensors to the layout that `save_pretrained` writes, for when the original files are not at hand."""
    return revert_weight_conversion(model, tensors)


def require_arrival(needed: Iterable[str], arrived: Collection[str], engine: str) -> None:
    """Stop the run if a weight update left out a tensor that the engine needs."""
    if missing := sorted(name for name in needed if name not in arrived):
        raise RunError(
            f"{engine} needs {len(missing)} tensor(s) that the update did not bring, such as {missing[0]}. "
            "It would sample from another model than the learner's, so the run stops."
        )


class CheckpointLayout:
    """Maps the tensors of a loaded language model to those in its published files.

    Engines and exported models get their weights in that layout.

    Example:
        layout = CheckpointLayout.of(empty_model(config), stored_names(path))
        files = dict(layout.convert(trained.named_parameters()))
    """

    def __init__(self, parameters: Iterable[str], model: Any = None) -> None:
        """Make the identity mapping, which suits a model with remote code. `of` makes the real mapping."""
        self.model = model or torch.nn.Module()
        self.parameters = list(parameters)
        """The learner's names of the parameters, among which a tied head does not appear."""
        self.buffers: list[str] = []
        """The names of the buffers that the files hold, such as a router's bias."""
        self.others: dict[str, bool] = {}
        """The stored tensors that no learner holds: True for a tower's, False for those that the model never loads."""
        self._tied: dict[str, str] = {}
        """Maps a tied parameter's second name, such as the head's, to its first."""
        self._renamed: dict[str, str] = {}
        """Maps the model's name to the stored name, for the tensors that are stored in the same shape."""
        self._reshaped: dict[str, _Reshaping] = {}
        """Maps the model's name to the way back, for the tensors that transformers stacked, fused or split."""

    @classmethod
    def of(cls, model: Any, names: Iterable[str], trains_tower: bool = False) -> "CheckpointLayout":
        """Work out the mapping for a model from `empty_model`, given the tensor names in its files.

        With `trains_tower`, the vision tower's parameters are among the learner's.
        """
        state = model.state_dict(keep_vars=True)
        trained = vision_towers_of(model) if trains_tower else []
        towers = tuple(f"{name}." for name in towers_of(model) if name not in trained)
        first_name = {tensor: name for name, tensor in model.named_parameters()}
        self = cls((name for name in first_name.values() if not name.startswith(towers)), model)
        self._tied = {
            name: first_name[tensor] for name, tensor in state.items() if first_name.get(tensor, name) != name
        }
        renamings, converters = conversion_rules(model)
        for name in names:
            # `target` is the model's name for this stored tensor. `pattern` is None unless a converter reshapes it.
            target, pattern = rename_source_key(name, renamings, converters, model.base_model_prefix, state)
            if target not in state and name in state:
                target, pattern = name, None  # the files already use the model's name
            if target not in state or target.startswith(towers):
                self.others[name] = target in state
            elif pattern is None:
                self._renamed[target] = name
            else:
                renamed = rename_source_key(name, renamings, [])[0]  # renamed, but not yet converted
                if target not in self._reshaped:
                    rule = next(converter for converter in converters if converter.rename_source_key(renamed)[1])
                    reshaping = _Reshaping(model, rule, target, state)
                    self._reshaped |= dict.fromkeys(reshaping.sources, reshaping)
                self._reshaped[target].stored[_without_prefix(renamed, model)] = name
        self.buffers = [name for name in saved_buffers(model) if name in self._renamed]
        return self

    def is_reshaped(self, name: str) -> bool:
        return name in self._reshaped

    def groups(self, names: Iterable[str]) -> list[list[str]]:
        """Group parameter names, so that those which are fused into one stored tensor are together."""
        groups = defaultdict(list)
        for name in names:
            groups[self._reshaped[name].sources[0] if name in self._reshaped else name].append(name)
        return list(groups.values())

    def untie(self, names: Collection[str]) -> None:
        """Stop treating these names as tied, as transformers does if the files have a separate head."""
        self.parameters += [name for name in self._tied if name in names]
        self._tied = {name: first for name, first in self._tied.items() if name not in names}

    def convert(self, tensors: Iterable[NamedTensor]) -> Iterator[NamedTensor]:
        """Convert a stream of the model's tensors. Each stored tensor is yielded once all its sources have arrived."""
        waiting: dict[str, Tensor] = {}
        for name, tensor in tensors:
            if reshaping := self._reshaped.get(name):
                # A tensor that waits for others is copied, because its bucket may be reused.
                waiting[name] = tensor if len(reshaping.sources) == 1 else tensor.clone()
                if all(source in waiting for source in reshaping.sources):
                    yield from reshaping.undo({source: waiting.pop(source) for source in reshaping.sources})
            else:
                aliases = [name, *(alias for alias, first in self._tied.items() if first == name)]
                stored_names = [self._renamed[alias] for alias in aliases if alias in self._renamed]
                for stored in stored_names or [name]:
                    yield stored, tensor

    def merged(
        self,
        stored: Mapping[str, Tensor],
        adapters: Mapping[str, Adapter],
        names: Iterable[str],
        device: str = "cpu",
        dtype: torch.dtype = torch.float32,
    ) -> Iterator[NamedTensor]:
        """Yield the stored tensors behind the parameters `names`. One with an adapter comes merged, in `dtype`."""
        for group in self.groups(names):
            if any(name in adapters for name in group):
                changes = [(name, self._change(name, adapters.get(name), device)) for name in group]
                for name, change in self.convert(changes):
                    yield name, add_rounded(stored[name].to(device, dtype), change)
            else:
                yield from ((name, stored[name].to(device)) for name in self.stored_for(group) if name in stored)

    def stored_for(self, group: list[str]) -> list[str]:
        """Return the stored names that correspond to one of the `groups`."""
        if reshaping := self._reshaped.get(group[0]):
            return list(reshaping.stored.values())
        return [name for name, _ in self.convert((name, torch.empty(0)) for name in group)]

    def _change(self, name: str, adapter: Adapter | None, device: str) -> Tensor:
        if adapter is None:
            return torch.zeros(self.model.get_parameter(name).shape, device=device)
        return adapter._replace(down=adapter.down.to(device), up=adapter.up.to(device)).change()


class _Reshaping:
    """The reverse of one of transformers' converters, such as the one that stacks a layer's experts.

    `sources` names the model's tensors that it takes, and `undo` turns those into stored tensors.
    """

    def __init__(self, model: Any, rule: Any, first: str, state: Collection[str]) -> None:
        """`first` is one of the tensors that `rule` makes, and `state` holds the names of all the model's tensors."""
        self._model = model
        self._backwards = rule.reverse_transform()
        self._name = self._backwards.rename_source_key(first)[0]
        # The other sources are the tensors nearby that the reversed rule sends to the same name. If a stored `qkv_proj`
        # was split, "layers.0.attn.q_proj.weight" leads to a search under "layers.0.attn", which finds k and v.
        layer = first.rsplit(".", 2)[0]
        found = {name: self._backwards.rename_source_key(name) for name in state if name.startswith(layer)}
        self._patterns = {name: pattern for name, (into, pattern) in found.items() if pattern and into == self._name}
        self.sources = sorted(
            self._patterns, key=lambda source: self._backwards.source_patterns.index(found[source][1])
        )
        self.stored: dict[str, str] = {}
        """Maps the converter's name for each stored tensor to its name in the files."""

    def undo(self, tensors: dict[str, Tensor]) -> Iterator[NamedTensor]:
        converter = copy.deepcopy(self._backwards)
        for name, tensor in tensors.items():
            converter.add_tensor(self._name, name, self._patterns[name], tensor)
        for name, made in converter.convert(self._name, model=self._model, config=self._model.config).items():
            yield self.stored[_without_prefix(name, self._model)], made[0] if isinstance(made, list) else made


def _without_prefix(name: str, model: Any) -> str:
    return name.removeprefix(f"{model.base_model_prefix}.")


def saved_buffers(model: Any) -> dict[str, Tensor]:
    """Return the buffers that belong to the state dict, such as a router's bias."""
    saved = model.state_dict().keys()
    return {name: buffer for name, buffer in model.named_buffers() if name in saved}
