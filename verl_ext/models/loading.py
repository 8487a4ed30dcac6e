"""Loading a model in the same way for every role, and refusing one whose files do not match its config."""

import copy
import re
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from verl_ext.config.settings import ModelSettings
from verl_ext.core.errors import UserError
from verl_ext.core.hub import split_revision
from verl_ext.core.seeding import Generators
from verl_ext.data.vision_families import FAMILIES
from verl_ext.models.config import load_model_config
from verl_ext.models.internals import build_from_config
from verl_ext.models.layers import decoder_of, drop_towers, is_wrapper, towers_of, vision_towers_of
from verl_ext.models.rotary import fix_rotary_scaling
from verl_ext.models.tower import split_off_tower

# An unused head or tower in the files is harmless. An unused tensor inside a decoder layer means that a part of the
# model would be left out. The first pattern matches "model.layers.3.mlp.up_proj.weight" or "gpt.h.3.c_proj.bias".
# The second exempts the layers of towers and of multi-token prediction, as in "model.visual.layers.3.fc1.weight".
_PART_OF_A_LAYER = re.compile(r"\.(layers|h)\.\d+\..*(weight\w*|(proj|fc\d?|dense)\.bias)$")
_OTHER_PARTS = re.compile(r"(^|\.)(mtp|vis\w+|audio\w*|multi_modal\w*)\.")
_LORA_WRAPPER = re.compile(r"^base_model\.|\.(base_layer|lora_\w+)\.")  # as in "model.q_proj.lora_A.weight"
_HALF = torch.bfloat16, torch.float16


def auto_class(config: Any) -> Any:
    """Return the auto class that loads a model as the class that it was published as."""
    return AutoModelForImageTextToText if is_wrapper(config) else AutoModelForCausalLM


def load_causal_lm(settings: ModelSettings, dtype: torch.dtype | str, needs_head: bool = True, **options: Any) -> Any:
    """Load and check a language model, in eval mode so that dropout is off.

    If `dtype` is that of the files, the weights stay memory-mapped. A critic passes `needs_head=False`, since its files
    may lack the output head.
    """
    path = settings.path
    if Path(path, "adapter_config.json").exists():
        raise UserError(f"{path} is a LoRA adapter. Name a whole model, as `python -m verl_ext export --merge` writes.")
    config = load_model_config(path, settings.trust_remote_code, settings.override_config)
    model, missing, unused = load_checked(
        auto_class(config), path, config=config, dtype=dtype, trust_remote_code=settings.trust_remote_code, **options
    )
    needed = vision_towers_of(model) if _needs_tower(model, settings) else []
    towers = tuple(f"{name}." for name in towers_of(model) if name not in needed)
    missing = [name for name in missing if not name.startswith(towers)]
    if not needs_head:
        missing = [name for name in missing if name.startswith(f"{model.base_model_prefix}.")]
    if "num_hidden_layers" in settings.override_config:  # the user has cut layers off on purpose
        unused = []
    require_matching_tensors(path, missing, unused)
    if getattr(model, "is_quantized", False):
        raise UserError(f"{path} is quantised, and such weights cannot be trained. Name the model that it came from.")
    if config.is_encoder_decoder or any(
        getattr(part, "is_causal", None) is False for part in decoder_of(model).modules()
    ):
        raise UserError(f"{path} reads later tokens too, so it is no causal language model. Name a decoder-only one.")
    return prepare_for_text(model, settings)


def prepare_for_text(model: Any, settings: ModelSettings) -> Any:
    """Leave a plain language model that computes what its config says. `take_tower` then gets its vision tower."""
    _recompute_constants(model)
    if _needs_tower(model, settings):
        split_off_tower(model, settings)
    drop_towers(model)
    if getattr(model.config.get_text_config(), "attn_logit_softcapping", None):
        decoder_of(model).set_attn_implementation("eager")  # the default implementation silently ignores the soft cap
    fix_rotary_scaling(model, settings)
    return model


def _needs_tower(model: Any, settings: ModelSettings) -> bool:
    """A teacher in a run with images may be a text model, if it gets text rows only."""
    return bool(settings.reads_images) and model.config.model_type in FAMILIES


def _recompute_constants(model: Any) -> None:
    """Recompute half-precision constant buffers, such as Gemma's embedding scale, in float32.

    transformers creates them in the files' dtype, so they would stay rounded even when we compute in float32. To get
    exact values, float32 buffers are put both in the model and in a twin on the meta device, and the twin is
    initialised, which fills them in place.
    """
    saved = model.state_dict().keys()
    names = [
        name
        for name, buffer in model.named_buffers()
        if name not in saved and buffer.dtype in _HALF and not buffer.is_meta
    ]
    if names:
        with Generators(0), torch.device("meta"):
            twin = build_from_config(type(model), copy.deepcopy(model.config), torch.float32)
        for owner, _, name in (path.rpartition(".") for path in names):
            constant = getattr(model.get_submodule(owner), name).float()
            for target in (model, twin):
                setattr(target.get_submodule(owner), name, constant)
        twin.initialize_weights()  # only the shared constants have memory, so nothing else is written


def load_checked(auto_class: Any, path: str | None, **options: Any) -> tuple[Any, list[str], list[str]]:
    """Call `from_pretrained`, and turn a failure or a wrong shape into a `UserError`.

    Return the model, the names of the tensors that its files lack, and the names of the stored ones that it ignores.
    """
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        with Generators(0):
            name, revision = split_revision(path) if path else (None, None)
            model, report = auto_class.from_pretrained(
                name,
                revision=revision,
                output_loading_info=True,
                ignore_mismatched_sizes=True,  # reported below, with a better message
                use_kernels=False,  # or norms, activations and rotary embeddings are replaced by code from the hub
                **options,
            )
    except Exception as error:  # each file format and quantiser has its own types of error
        cause = next(iter(str(error).strip().splitlines()), type(error).__name__)
        raise UserError(f"Cannot load the model {path}: {cause}") from None
    if mismatched := sorted(report["mismatched_keys"]):
        tensor, stored, expected = mismatched[0]
        raise UserError(
            f"{path} does not fit its config: {tensor} has the shape {tuple(stored)}, where {tuple(expected)} is "
            "expected. Restore config.json, or change override_config."
        )
    return model.eval(), sorted(report["missing_keys"]), sorted(report["unexpected_keys"])


def require_matching_tensors(path: str, missing: list[str], unused: list[str]) -> None:
    """Refuse a model with missing or left-over tensors. transformers would fill in the first and drop the second."""
    if adapted := [name for name in unused if _LORA_WRAPPER.search(name)]:
        raise UserError(
            f"{path} was saved from inside a LoRA wrapper: it has tensors such as {adapted[0]}. "
            "Call merge_and_unload() before save_pretrained(), and name that folder."
        )
    if missing:
        instead = f" It has {unused[0]} instead: save it without that wrapper or prefix." if unused else ""
        raise UserError(
            f"{path} lacks {len(missing)} tensor(s), such as {missing[0]}, which would be random."
            + (instead or " Check that its files are whole, and that config.json and override_config belong to them.")
        )
    if dropped := [name for name in unused if _PART_OF_A_LAYER.search(name) and not _OTHER_PARTS.search(name)]:
        raise UserError(
            f"{path} has {len(dropped)} tensor(s) that its config has no place for, such as {dropped[0]}, so a part "
            "of the model would be left out. Restore the config.json that belongs to them."
        )


def require_embeddings(path: str, model: Any, tokenizer: Any) -> None:
    """Refuse a tokenizer that is empty, or has more tokens than the model has embeddings.

    Added tokens are not counted, because some published models have no row for one that never occurs in text.
    """
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise UserError(f"{path} has no tokenizer. Save one in that folder.")
    if tokenizer.vocab_size > (rows := model.get_input_embeddings().num_embeddings):
        raise UserError(
            f"The tokenizer has {tokenizer.vocab_size} tokens, but {path} has embeddings for {rows}. "
            "Give the model the tokenizer that it was trained with."
        )
