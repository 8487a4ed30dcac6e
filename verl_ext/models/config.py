"""Loading a model's config with `override_config` applied. An override either takes effect or is refused."""

import copy
import difflib
import inspect
from collections.abc import Mapping
from typing import Any

from transformers import AutoConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS, RopeParameters

from verl_ext.core.errors import UserError
from verl_ext.core.hub import from_pretrained

KEY = "actor_rollout_ref.model.override_config"
_ROPE_FIELDS = ("rope_scaling", "rope_parameters", "rope_theta", "partial_rotary_factor")
_LOADING_OPTIONS = ("attn_implementation", "_attn_implementation", "experts_implementation")
_ROPE_KEYS = {*inspect.get_annotations(RopeParameters), "mscale", "mscale_all_dim", "truncate"}


def load_model_config(path: str, trust_remote_code: bool = False, overrides: Mapping[str, Any] | None = None) -> Any:
    """Return the transformers config of a folder or hub model, with `overrides` applied."""
    try:
        config = from_pretrained(AutoConfig.from_pretrained, path, trust_remote_code=trust_remote_code)
    except (OSError, ValueError) as error:
        raise UserError(
            f"Cannot read the model {path}: {error} Name a hub model or a folder that every node has."
        ) from None
    wanted = {name: value for name, value in (overrides or {}).items() if not is_ignored_override(name)}
    return _overridden(config, wanted, KEY) if wanted else config


def is_ignored_override(name: str) -> bool:
    """Return whether an override is ignored because the trainer decides it. verl's scripts often set dropout."""
    return name.endswith(("dropout", "pdrop")) or name in ("use_cache", "dtype", "torch_dtype")


def changed_fields(path: str, trust_remote_code: bool, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return every field that the overrides change, even indirectly, for an engine that loads the config itself."""

    def difference(before: Any, after: Any) -> dict[str, Any]:
        old, new = before.to_dict(), after.to_dict()
        return {
            name: difference(getattr(before, name), getattr(after, name)) if name in after.sub_configs else new[name]
            for name in new
            if new[name] != old.get(name)
        }

    if not overrides:
        return {}
    return difference(load_model_config(path, trust_remote_code), load_model_config(path, trust_remote_code, overrides))


def _overridden(config: Any, overrides: dict[str, Any], where: str) -> Any:
    """Build the config again with the overrides, so that derived fields follow the new values.

    `where` is the dotted key of these overrides, for messages.
    """
    fields = config.to_dict()
    wanted = {config.attribute_map.get(name, name): value for name, value in overrides.items()}  # resolves aliases
    options = {name.lstrip("_"): wanted.pop(name) for name in _LOADING_OPTIONS if name in wanted}
    # A multimodal wrapper never reads its copies of the text model's fields, so apply those overrides to `text_config`.
    if "text_config" in fields:
        known = {*fields["text_config"], *_ROPE_FIELDS}
        if moved := {name: wanted[name] for name in wanted if name in known}:
            wanted = {name: wanted[name] for name in wanted if name in fields or name not in moved}
            wanted["text_config"] = moved | wanted.get("text_config", {})
    if "rope_parameters" in fields:
        rope = {name: wanted.pop(name) for name in _ROPE_FIELDS if name in wanted}
        if rope:
            fields = {name: value for name, value in fields.items() if name not in rope}
            fields["rope_parameters"] = _merged_rope(config.rope_parameters, rope, where)
    sub_configs = [name for name in wanted if name in config.sub_configs and isinstance(wanted[name], dict)]
    for name in sub_configs:
        fields[name] = _overridden(getattr(config, name), wanted.pop(name), f"{where}.{name}")
    _require_known(wanted, fields, where)
    try:
        if "layer_types" in fields:
            fields["layer_types"] = _layer_types(fields, wanted)
        changed = type(config)(**(fields | wanted | options))
    except Exception as error:  # transformers' checks raise several types of error
        raise UserError(f"{where} does not fit this model: {' '.join(str(error).split())}") from None
    result = changed.to_dict()
    for name, value in wanted.items():
        if result.get(name) != value:
            raise UserError(
                f"{where}.{name}={value} has no effect: this model derives {result.get(name)} from its other fields."
            )
    return changed


def _layer_types(fields: dict[str, Any], wanted: dict[str, Any]) -> list[str] | None:
    """Return `layer_types` for the overridden config, or None to make the config derive them again."""
    if wanted.keys() & {"use_sliding_window", "max_window_layers"}:
        return None
    layer_types = fields["layer_types"]
    if not layer_types:
        return layer_types
    return layer_types[: wanted.get("num_hidden_layers")]  # all of them, unless the model is made shallower


def _merged_rope(current: dict[str, Any], overrides: dict[str, Any], where: str) -> dict[str, Any]:
    """Return `rope_parameters` with the overrides merged in.

    Overrides may use the older keys `rope_theta` and `rope_scaling`. transformers now keeps these in one mapping, or in
    one mapping for each type of layer.
    """
    merged = copy.deepcopy(current)
    by_layer = isinstance(merged.get("full_attention"), dict)
    for name, value in overrides.items():
        if name in ("rope_theta", "partial_rotary_factor"):
            value = {name: value}
        elif not value:  # `rope_scaling: null` turns scaling off
            value = {"rope_type": "default"}
        elif not isinstance(value, dict):
            raise UserError(f"{where}.{name} must be a mapping, such as {{type: yarn, factor: 4.0}}.")
        if not by_layer:
            _update_rope(merged, value, f"{where}.{name}")
        elif value.keys() <= merged.keys():  # the override is by type of layer too
            for layer_type, changes in value.items():
                _update_rope(merged[layer_type], changes, f"{where}.{name}")
        else:
            _update_rope(merged["full_attention"], value, f"{where}.{name}")
    return merged


def _update_rope(parameters: dict[str, Any], changes: dict[str, Any], where: str) -> None:
    """Apply `changes` to one mapping of rotary parameters, in place. `type` is the older name of `rope_type`."""
    changes = {"rope_type" if name == "type" else name: value for name, value in changes.items()}
    _require_known(changes, dict.fromkeys([*_ROPE_KEYS, *parameters]), where)
    kind = changes.get("rope_type", parameters["rope_type"])
    if kind != parameters["rope_type"]:
        kinds = ["default", *ROPE_INIT_FUNCTIONS]
        if kind not in kinds:
            raise UserError(f"{where}.type={kind}: it should be one of {', '.join(kinds)}.")
        for name in (_ROPE_KEYS | {"type"}) - {"rope_theta", "partial_rotary_factor"}:
            parameters.pop(name, None)  # these belong to the old type of scaling
    parameters |= changes
    scaling = changes.keys() & (_ROPE_KEYS - {"rope_type", "rope_theta", "partial_rotary_factor"})
    if scaling and parameters["rope_type"] == "default":
        raise UserError(f"{where}.{min(scaling)} has no effect without a kind of scaling. Add {where}.type=yarn.")


def _require_known(names: Mapping[str, Any], known: Mapping[str, Any], where: str) -> None:
    for name in names:
        if name not in known:
            guess = difflib.get_close_matches(name, known, n=1, cutoff=0.7)
            fix = f"Did you mean {guess[0]}?" if guess else "Its config.json has the fields that it knows."
            raise UserError(f"{where}.{name} would have no effect: this model has no such field. {fix}")
