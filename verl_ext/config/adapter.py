"""The settings that follow from a LoRA adapter that the run starts from."""

import json
import re
from pathlib import Path
from typing import Any

from verl_ext.compat.verl.keys import ARR
from verl_ext.core.errors import UserError
from verl_ext.core.hub import find_file, with_revision

MODEL = f"{ARR}.model"
ADAPTER_KEYS = f"{MODEL}.path", f"{MODEL}.lora_adapter_path"
_FILE = "adapter_config.json"
_BEYOND_PLAIN_LORA = (
    "rank_pattern",
    "alpha_pattern",
    "modules_to_save",
    "trainable_token_indices",
    "lora_bias",
    "layer_replication",
    "alora_invocation_tokens",
)
_VARIANT = re.compile(r"use_(?!rslora)\w+|(?!eva_)\w+_config")
"""How peft names the switches and the settings of LoRA's variants."""
_PLAIN_INITIALISATIONS = True, False, "gaussian", "eva", "orthogonal"
"""Other initialisations, such as PiSSA, change the base's weights, so the adapter fits only that changed base."""


def adapter_settings(model_path: str | None, adapter_path: str | None) -> dict[str, Any]:
    """Return the config values that the adapter dictates, by key. Empty if neither path names an adapter."""
    in_place_of_model = bool(model_path) and Path(model_path or "", _FILE).expanduser().exists()
    if in_place_of_model and adapter_path:
        raise UserError(f"{MODEL}.path and lora_adapter_path both name an adapter. Set the first to the base model.")
    if not (adapter := model_path if in_place_of_model else adapter_path):
        return {}
    stored = _read(adapter)
    unusual = [] if stored.get("init_lora_weights", True) in _PLAIN_INITIALISATIONS else ["init_lora_weights"]
    unusual += [name for name in stored if stored[name] and (name in _BEYOND_PLAIN_LORA or _VARIANT.fullmatch(name))]
    unusual += [name for name, plain in (("peft_type", "LORA"), ("bias", "none")) if stored.get(name, plain) != plain]
    if unusual:
        raise UserError(
            f"The adapter {adapter} has {unusual[0]}={stored[unusual[0]]}, and only plain LoRA can be trained on. "
            f"Merge it into its base with peft's merge_and_unload(), and name the result as {MODEL}.path."
        )
    if not (base := model_path if model_path and not in_place_of_model else recorded_base(adapter)):
        raise UserError(f"{adapter} names no base model. Give that as {MODEL}.path, and this as lora_adapter_path.")
    rank, targets = stored.get("r", 8), stored.get("target_modules") or []
    return {
        f"{MODEL}.path": base,
        f"{MODEL}.lora_adapter_path": adapter,
        f"{MODEL}.lora_rank": rank,
        f"{MODEL}.lora_alpha": stored.get("lora_alpha", 8) * (rank**0.5 if stored.get("use_rslora") else 1),
        f"{MODEL}.target_modules": targets if isinstance(targets, str) else sorted(targets),
        f"{MODEL}.exclude_modules": stored.get("exclude_modules"),
        f"{MODEL}.target_parameters": stored.get("target_parameters"),
    }


def recorded_base(adapter: str) -> str | None:
    """The base model that the adapter's config names, with its revision."""
    config = _read(adapter)
    return (name := config.get("base_model_name_or_path")) and with_revision(name, config.get("revision"))


def _read(adapter: str) -> dict[str, Any]:
    try:
        return dict(json.loads(find_file(adapter, _FILE).read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise UserError(
            f"Cannot read the adapter {adapter}: {cause} Name a folder or hub model with {_FILE}."
        ) from None
