"""Exporting a model from a checkpoint of an earlier format."""

import logging
from collections.abc import Callable, Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor

from verl_ext.checkpoint import names
from verl_ext.checkpoint.description import ADAPTER_CONFIG, Description, whole_model
from verl_ext.checkpoint.migrations.tensor_names import NameMatcher
from verl_ext.core.errors import UserError
from verl_ext.data.tokenizer import load_tokenizer, stop_token_ids
from verl_ext.models.checkpoint_layout import as_transformers_stores, empty_model, saved_buffers
from verl_ext.models.config import KEY, load_model_config
from verl_ext.models.layers import is_wrapper, towers_of

logger = logging.getLogger(__name__)
_MODEL_KEY = "actor_rollout_ref.model.path"
_TEMPLATE_KEY = "actor_rollout_ref.model.custom_chat_template"


def upgrade_description(
    checkpoint: Path,
    description: Description,
    model: Any,
    settings: dict[str, Any],
    tensor_names: Collection[str],
    read_tensor: Callable[[str], Tensor],
) -> tuple[Description, Any]:
    """Complete a description of format 1, which did not record how the base model was stored. Others stay as they are.

    A multimodal model's towers and processor are taken from the base model, if that still exists. Return the
    description together with the empty model that fits it.
    """
    if description.dtypes or not model:
        return description, model
    saved = whole_model(str(checkpoint / names.DESCRIPTION))
    tokenizer = load_tokenizer(saved)
    state = dict(model.named_parameters()) | saved_buffers(model)
    base = whole_model(settings[_MODEL_KEY], settings.get(KEY)).replace(
        custom_chat_template=settings.get(_TEMPLATE_KEY)
    )
    # A type such as `gemma3_text` may be the language model of a multimodal base, which format 1 loaded alone.
    if is_wrapper(model.config) or model.config.model_type.endswith("_text"):
        try:
            if is_wrapper(config := load_model_config(base.path, base.trust_remote_code, base.override_config)):
                of_base = Description.of(base, tokenizer)
                adapter = {name: content for name, content in description.files.items() if name == ADAPTER_CONFIG}
                return replace(of_base, files=of_base.files | adapter), empty_model(config)
        except UserError:
            logger.warning(
                "The base model is no longer at %s, so the export has only the checkpoint's parts.", base.path
            )
    towers = _tower_prefixes(model)
    untrained = {name: read_tensor(name) for name in state if name.startswith(towers) and name in tensor_names}
    description = replace(
        description,
        dtypes=dict.fromkeys(as_transformers_stores(model, state), "float32"),
        untrained=as_transformers_stores(model, untrained),
    )
    return description.with_stop_tokens(stop_token_ids(saved, tokenizer), model.config), model


def upgrade_adapter(
    description: Description, model: Any, tensors: dict[str, Tensor]
) -> tuple[Description, dict[str, Tensor]]:
    """Give a multimodal model's LoRA tensors today's names, and drop those on its towers.

    Format 1 put adapters on the towers too, where they never learned.
    """
    if not model or not is_wrapper(model.config):
        return description, tensors
    layers = NameMatcher(name for name, _ in model.named_modules())
    renamed = {}
    for name, tensor in tensors.items():
        layer, separator, matrix = name.rpartition(".lora_")  # as in `model.layers.0.mlp.up_proj.lora_A.weight`
        renamed[(layers.find(layer) or layer) + separator + matrix] = tensor
    towers = _tower_prefixes(model)
    kept = {name: tensor for name, tensor in renamed.items() if not name.startswith(towers)}
    if kept.keys() != tensors.keys():
        targets = sorted({name.rpartition(".lora_")[0] for name in kept})
        description = description.with_fields(ADAPTER_CONFIG, target_modules=targets)
    return description, kept


def _tower_prefixes(model: Any) -> tuple[str, ...]:
    return tuple(f"{name}." for name in towers_of(model))
