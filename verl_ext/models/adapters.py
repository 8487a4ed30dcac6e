"""LoRA: choosing the tensors that get adapters, injecting the adapters, and computing what they add to the base."""

import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from verl_ext.config.settings import ModelSettings
from verl_ext.core.errors import UserError
from verl_ext.core.hub import from_pretrained, split_revision
from verl_ext.core.seeding import Generators, derive_seed
from verl_ext.models.layers import experts_of, mixers_of

_KEY = "actor_rollout_ref.model"


def adapted_layers(model: Any, lora: ModelSettings) -> list[str]:
    """Return the names of the linear layers that get adapters. Settings that fit no layer raise `UserError`."""
    embedding_and_head = model.get_input_embeddings(), model.get_output_embeddings()
    linear = [
        name
        for name, part in model.named_modules()
        if isinstance(part, (nn.Linear, Conv1D)) or part in embedding_and_head
    ]
    if lora.target_modules == "all-linear":
        # A state-space layer's fused kernels read `out_proj` directly, so peft refuses an adapter there.
        fused = [f"{name}.out_proj" for name, mixer in mixers_of(model).items() if hasattr(mixer, "ssm_state_size")]
        chosen = [name for name in linear if model.get_submodule(name) not in embedding_and_head and name not in fused]
    else:
        chosen = [name for name in linear if _matches(name, lora.target_modules, "target_modules")]
    chosen = [name for name in chosen if not _matches(name, lora.exclude_modules or [], "exclude_modules")]
    if any(model.get_submodule(name) in embedding_and_head for name in chosen):
        raise UserError("LoRA on the embeddings or the output head is not supported. Take them out of target_modules.")
    adapts_only_parameters = lora.target_parameters and not lora.target_modules
    if not chosen and not adapts_only_parameters:
        kinds = ", ".join(
            sorted({name.rpartition(".")[2] for name in linear if model.get_submodule(name) not in embedding_and_head})
        )
        raise UserError(f"{_KEY}.target_modules, less exclude_modules, does not fit this model. It has {kinds}.")
    return chosen


def adapted_parameters(model: Any, targets: list[str] | None) -> list[str]:
    """Return the names of the adapted parameters outside linear layers: stacked experts, or a router's matrix."""
    candidates = [
        f"{owner}.{name}"
        for owner, part in model.named_modules()
        if not isinstance(part, (nn.Linear, Conv1D, nn.Embedding, nn.Conv1d))
        for name, parameter in part.named_parameters(recurse=False)
        if parameter.ndim > 1 and "bias" not in name
    ]
    for target in targets or ():
        if not any(_matches(name, [target], "target_parameters") for name in candidates):
            kinds = ", ".join(sorted({".".join(name.split(".")[-2:]) for name in candidates})) or "no such tensor"
            raise UserError(f"{_KEY}.target_parameters names {target}, but this model has {kinds}.")
    return [name for name in candidates if _matches(name, targets or [], "target_parameters")]


def adapted_tensors(model: Any, lora: ModelSettings) -> list[str]:
    """Return the names of all base tensors that get an adapter."""
    linear_weights = [f"{layer}.weight" for layer in adapted_layers(model, lora)]
    return linear_weights + adapted_parameters(model, lora.target_parameters)


def add_adapters(model: Any, lora: ModelSettings, seed: int) -> list[str]:
    """Freeze the model and inject the adapters. Return notes for the user."""
    from peft import LoraConfig, inject_adapter_in_model

    layers, stacks = adapted_layers(model, lora), adapted_parameters(model, lora.target_parameters)
    base_name, revision = split_revision(lora.path)
    config = LoraConfig(
        r=lora.lora_rank,
        lora_alpha=lora.lora_alpha,  # type: ignore[arg-type]
        target_modules=layers,
        target_parameters=stacks or None,
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
        task_type="CAUSAL_LM",
        base_model_name_or_path=base_name,
        revision=revision,
    )
    try:
        with Generators(derive_seed(seed, "lora")):
            inject_adapter_in_model(config, model)
    except ValueError as error:
        raise UserError(f"{_KEY}.target_modules does not fit this model: {error}") from None
    # peft shortens these names, and in the exported adapter the short ones would also match towers and experts.
    config.target_modules, config.target_parameters = layers, stacks or None
    if lora.lora_adapter_path:
        _load_initial_adapter(model, lora.lora_adapter_path)
    if (experts := experts_of(model)) and not stacks:
        first_layer = next(iter(experts.values()))
        names = [f"experts.{name}" for name, weight in first_layer.named_parameters() if weight.ndim == 3]
        return [f"The routed experts get no adapters. For some, set {_KEY}.target_parameters=[{','.join(names)}]."]
    return []


def _load_initial_adapter(model: Any, adapter: str) -> None:
    """Initialise the injected adapters from a saved one."""
    from peft.utils import load_peft_weights

    weights = from_pretrained(load_peft_weights, adapter, device="cpu")
    stored = {name.removeprefix("base_model.model."): tensor for name, tensor in weights.items()}
    trained = {
        name.replace(".default.", "."): weight for name, weight in model.named_parameters() if weight.requires_grad
    }
    mismatched = sorted(stored.keys() ^ trained.keys())
    if not mismatched:
        mismatched = [name for name in trained if trained[name].shape != stored[name].shape]
    if mismatched:
        raise UserError(
            f"The adapter {adapter} does not fit the language model of its base, at {mismatched[0]}. Name the base "
            f"that it was trained on, or merge the two and name the result as {_KEY}.path."
        )
    for name, parameter in trained.items():
        parameter.data = stored[name].float()


def _matches(name: str, wanted: str | list[str], key: str) -> bool:
    """Match as peft does: a string is a regular expression for the whole name, and a list holds suffixes."""
    if not isinstance(wanted, str):
        return any(f".{name}".endswith(f".{suffix}") for suffix in wanted)
    try:
        return bool(re.fullmatch(wanted, name))
    except re.error as error:
        raise UserError(f"{_KEY}.{key}={wanted} is no regular expression: {error}. Give a list of names.") from None


class Adapter(NamedTuple):
    """One LoRA adapter, which adds `up @ down * scale` to a base matrix, or to each of a stack of experts."""

    down: Tensor
    """[rank, inputs], or [experts, rank, inputs]."""
    up: Tensor
    """[outputs, rank], or [experts, outputs, rank]."""
    scale: float
    transposed: bool
    """Whether the base is stored as [inputs, outputs]."""

    def change(self) -> Tensor:
        """Return what is added to the base tensor, in that tensor's layout and in float32."""
        change = self.up.float() @ self.down.float() * self.scale
        return change.mT if self.transposed else change


class AdapterReader:
    """Turns the `lora_A` and `lora_B` tensors that the learner sends into `Adapter`s, named by their base tensors.

    `model` is the base model without adapters. Only its structure is read, so it may be on the meta device.
    """

    def __init__(self, model: Any, scale: float, stacked_targets: list[str] | None) -> None:
        self._scale = scale
        self._transposed = {name for name, part in model.named_modules() if isinstance(part, Conv1D)}
        self._stacks: dict[str, tuple[str, torch.Size, bool]] = {}
        """By the name of peft's wrapper: the adapted parameter's name, its shape, and whether it is transposed."""
        stacks = adapted_parameters(model, stacked_targets)
        for index, name in enumerate(stacks):
            # peft wraps a layer once for each of its adapted tensors, and the first tensor's wrapper is the innermost.
            # With both of a layer's stacks adapted, `experts` wraps the second, and `experts.base_layer` the first.
            owner = name.rpartition(".")[0]
            depth = sum(later.rpartition(".")[0] == owner for later in stacks[index + 1 :])
            transposed = getattr(model.get_submodule(owner), "is_transposed", False)
            self._stacks[owner + ".base_layer" * depth] = name, model.get_parameter(name).shape, transposed

    def adapters(self, tensors: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Adapter]]:
        """Yield each adapter with the name of its base tensor, as soon as both of its halves have arrived."""
        waiting: dict[str, Tensor] = {}
        for name, tensor in tensors:
            # "mlp.up_proj.lora_A.weight" has the layer "mlp.up_proj" and the half "A".
            layer, _, half = name.removesuffix(".weight").rpartition(".lora_")
            if layer not in waiting:
                waiting[layer] = tensor.clone()  # its bucket may be reused before the other half arrives
            elif half == "B":
                yield self._paired(layer, down=waiting.pop(layer), up=tensor)
            else:
                yield self._paired(layer, down=tensor, up=waiting.pop(layer))

    def _paired(self, layer: str, down: Tensor, up: Tensor) -> tuple[str, Adapter]:
        if layer not in self._stacks:
            return f"{layer}.weight", Adapter(down, up, self._scale, layer in self._transposed)
        name, shape, transposed = self._stacks[layer]
        if len(shape) == 3:
            experts = shape[0]
            down = down.unflatten(0, (experts, -1))  # peft keeps it as [experts * rank, inputs]
            up = up.unflatten(1, (-1, experts)).permute(2, 0, 1)  # and this as [outputs, rank * experts]
        return name, Adapter(down, up, self._scale, transposed)
