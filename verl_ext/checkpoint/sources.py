"""What an export is made of: a checkpoint's policy, its adapter, or a base model with an adapter added in."""

import json
import logging
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch import Tensor

from verl_ext.checkpoint import names
from verl_ext.checkpoint.description import Description, whole_model
from verl_ext.checkpoint.shards import ShardReader, bare_name
from verl_ext.core.errors import UserError
from verl_ext.core.hub import from_pretrained, with_revision
from verl_ext.data.tokenizer import load_tokenizer, stop_token_ids
from verl_ext.models.adapters import AdapterReader
from verl_ext.models.config import KEY, load_model_config
from verl_ext.models.identity import weights_identity
from verl_ext.models.layers import is_wrapper, towers_of
from verl_ext.models.published import Named, Published, as_transformers_stores, empty_model, saved_buffers
from verl_ext.models.stored import stored_tensors

logger = logging.getLogger(__name__)
ADAPTER_CONFIG, _PEFT = "adapter_config.json", "base_model.model."
_PATH, _TEMPLATE = "actor_rollout_ref.model.path", "actor_rollout_ref.model.custom_chat_template"


@dataclass(frozen=True)
class Source:
    """`dict(source.read(source.groups[0]))`"""

    description: Description
    groups: list[list[str]]
    """Names that must be read together."""
    sizes: dict[str, int]
    read: Callable[[list[str]], Iterable[Named]]
    """Gives the tensors under their published names."""
    is_adapter: bool = False


def policy_of(checkpoint: Path, merge: bool) -> Source:
    reader, description = ShardReader(checkpoint / names.POLICY), Description.read(checkpoint)
    settings = json.loads((checkpoint / names.STATE).read_text())["settings"]
    model = _model_in(checkpoint / names.DESCRIPTION, description)
    if not description.dtypes:
        description, model = _of_an_earlier_release(checkpoint, description, model, reader, settings)
    if ADAPTER_CONFIG not in description.files:
        return _whole(description, model, reader)
    tensors = _on_language_model(model, {name: reader.read(name) for name in reader.shapes})
    if tensors.keys() != reader.shapes.keys():
        layers = sorted({name.rpartition(".lora_")[0] for name in tensors})
        description = description.changing(ADAPTER_CONFIG, target_modules=layers)
    if not merge:  # beside a config.json, transformers would look for whole weights here
        sizes = {name: tensor.numel() for name, tensor in tensors.items()}
        adapter = replace(description.without("config.json"), dtypes={}, untrained={})
        return Source(adapter, [list(tensors)], sizes, lambda own: ((_PEFT + n, tensors[n]) for n in own), True)
    config = description.fields(ADAPTER_CONFIG)
    base = with_revision(config["base_model_name_or_path"], config.get("revision"))
    if settings[_PATH].startswith("content ") and settings[_PATH] != weights_identity(base):
        raise UserError(f"{base} no longer holds the weights that the adapter was trained on. Restore them.")
    return _merged(description.without(ADAPTER_CONFIG), model, base, config, tensors)


def base_with_adapter(base: str, adapter: str, trust_remote_code: bool) -> Source:
    """Each is a folder or a hub name. The adapter's own tokenizer, if it has one, goes before the base's."""
    from peft import PeftConfig
    from peft.utils import load_peft_weights

    config = from_pretrained(PeftConfig.from_pretrained, adapter).to_dict()
    settings = whole_model(base, trust_remote_code=trust_remote_code)
    description = Description.of(settings.replace(lora_rank=config["r"], lora_adapter_path=adapter))
    model = empty_model(load_model_config(base, trust_remote_code), trust_remote_code)
    weights = from_pretrained(load_peft_weights, adapter, device="cpu")
    return _merged(description, model, base, config, {name.removeprefix(_PEFT): weights[name] for name in weights})


def _whole(description: Description, model: Any, reader: ShardReader) -> Source:
    published = Published.of(model, description.dtypes) if model else Published(reader.shapes)
    published.untie(reader.shapes)
    found = {name: reader.find(name) for name in [*published.parameters, *published.buffers]}
    if missing := [name for name in found if not found[name]]:
        raise UserError(f"The checkpoint has no {missing[0]}, which its model needs. Export it where it was trained.")
    sizes = {name: math.prod(reader.shapes[own]) for name, own in found.items() if own}
    return Source(
        description, published.groups(found), sizes, lambda own: published.convert((n, reader.read(n)) for n in own)
    )


def _merged(
    description: Description, model: Any, base: str, config: dict[str, Any], tensors: dict[str, Tensor]
) -> Source:
    stored = stored_tensors(base)  # no adapter is on a head, so a tied one and its twin both come as they are stored
    published = Published.of(model, stored) if model else Published(stored)
    scale = config["lora_alpha"] / (config["r"] ** 0.5 if config.get("use_rslora") else config["r"])
    pairs = AdapterReader(published.model, scale, config.get("target_parameters"))
    adapters, wanted = dict(pairs.adapters(tensors.items())), [*published.parameters, *published.buffers]
    if (odd := sorted(adapters.keys() - set(wanted))) or 2 * len(adapters) != len(tensors):
        place = odd[0] if odd else "a tensor that is no half of a pair"
        raise UserError(f"The adapter does not fit the language model of {base}, at {place}. Name its own base.")
    groups = published.groups(wanted)
    sizes = {
        own[0]: sum(stored[name].numel() for name in published.stored_for(own) if name in stored) for own in groups
    }
    description = replace(description, untrained={n: stored[n] for n in published.others if n in description.dtypes})
    return Source(description, groups, sizes, lambda own: published.merged(stored, adapters, own))


def _model_in(folder: Path, description: Description) -> Any:
    """None if it came with its own code, which reading a checkpoint never runs."""
    if "auto_map" in description.fields("config.json") and any(name.endswith(".py") for name in description.files):
        return None
    return empty_model(load_model_config(str(folder)))


def _on_language_model(model: Any, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Format 1 put adapters on towers too, where they never learned, and named some without their wrapper."""
    if not model or not is_wrapper(model.config):
        return tensors
    towers = tuple(f"{name}." for name in towers_of(model))
    layers, found = {bare_name(name): name for name, _ in model.named_modules()}, {}
    for name, tensor in tensors.items():
        layer, mark, half = name.rpartition(".lora_")
        found[layers.get(bare_name(layer), layer) + mark + half] = tensor
    return {name: tensor for name, tensor in found.items() if not name.startswith(towers)}


def _of_an_earlier_release(
    checkpoint: Path, own: Description, model: Any, reader: ShardReader, settings: dict[str, Any]
) -> tuple[Description, Any]:
    """It did not record how the base was stored. A wrapper's towers and processor come from the base itself."""
    if not model:
        return own, None
    described = whole_model(str(checkpoint / names.DESCRIPTION))
    tokenizer, state = load_tokenizer(described), dict(model.named_parameters()) | saved_buffers(model)
    base = whole_model(settings[_PATH], settings.get(KEY)).replace(custom_chat_template=settings.get(_TEMPLATE))
    if is_wrapper(model.config) or model.config.model_type.endswith("_text"):
        try:
            if is_wrapper(config := load_model_config(base.path, False, base.override_config)):
                found = Description.of(base, tokenizer)
                adapter = {name: content for name, content in own.files.items() if name == ADAPTER_CONFIG}
                return replace(found, files=found.files | adapter), empty_model(config)
        except UserError:
            logger.warning(
                "The base model is no longer at %s, so the export has only the checkpoint's parts.", base.path
            )
    towers = tuple(f"{name}." for name in towers_of(model))
    kept = {name: reader.read(name) for name in state if name.startswith(towers) and name in reader.shapes}
    stored = as_transformers_stores(model, state)
    own = replace(own, dtypes=dict.fromkeys(stored, "float32"), untrained=as_transformers_stores(model, kept))
    return own.stopping_at(stop_token_ids(described, tokenizer), model.config), model
