"""The settings that follow from a LoRA adapter that the run starts from."""

import json
from pathlib import Path
from typing import Any

from verl_ext.config.verl_keys import ARR
from verl_ext.core.errors import UserError

MODEL = f"{ARR}.model"
ADAPTER_KEYS = f"{MODEL}.path", f"{MODEL}.lora_adapter_path"
_FILE = "adapter_config.json"
_BEYOND_PLAIN_LORA = (
    "use_dora",
    "rank_pattern",
    "alpha_pattern",
    "modules_to_save",
    "trainable_token_indices",
    "lora_bias",
    "layer_replication",
    "alora_invocation_tokens",
)


def adapter_settings(model_path: str | None, adapter_path: str | None) -> dict[str, Any]:
    """Values by key; none if neither path names an adapter."""
    in_place_of_model = bool(model_path) and Path(model_path or "", _FILE).expanduser().exists()
    if in_place_of_model and adapter_path:
        raise UserError(f"{MODEL}.path and lora_adapter_path both name an adapter. Set the first to the base model.")
    if not (adapter := model_path if in_place_of_model else adapter_path):
        return {}
    own = _read(adapter)
    unusual = [name for name in _BEYOND_PLAIN_LORA if own.get(name)]
    unusual += [name for name, plain in (("peft_type", "LORA"), ("bias", "none")) if own.get(name, plain) != plain]
    if unusual:
        raise UserError(
            f"The adapter {adapter} has {unusual[0]}={own[unusual[0]]}, and only plain LoRA can be trained on. "
            f"Merge it into its base model, and name the result as {MODEL}.path."
        )
    if not (base := model_path if model_path and not in_place_of_model else own.get("base_model_name_or_path")):
        raise UserError(f"{adapter} names no base model. Give that as {MODEL}.path, and this as lora_adapter_path.")
    rank, targets = own.get("r", 8), own.get("target_modules") or []
    return {
        f"{MODEL}.path": base,
        f"{MODEL}.lora_adapter_path": adapter,
        f"{MODEL}.lora_rank": rank,
        f"{MODEL}.lora_alpha": own.get("lora_alpha", 8) * (rank**0.5 if own.get("use_rslora") else 1),
        f"{MODEL}.target_modules": targets if isinstance(targets, str) else sorted(targets),
        f"{MODEL}.exclude_modules": own.get("exclude_modules"),
        f"{MODEL}.target_parameters": own.get("target_parameters"),
    }


def _read(adapter: str) -> dict[str, Any]:
    from huggingface_hub import hf_hub_download

    folder = Path(adapter).expanduser()
    try:
        return dict(
            json.loads(Path(folder / _FILE if folder.exists() else hf_hub_download(adapter, _FILE)).read_bytes())
        )
    except (OSError, ValueError, TypeError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise UserError(
            f"Cannot read the adapter {adapter}: {cause} Name a folder or hub model with {_FILE}."
        ) from None
