"""Loading a model the same way for every role, and refusing one whose files are not what they are taken for."""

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
from verl_ext.models.config import load_model_config
from verl_ext.models.layers import decoder_of, drop_towers, is_wrapper, towers_of
from verl_ext.models.rotary import fix_rotary_scaling

# A stray head or tower beside the model is harmless. A tensor inside one of its layers is a part that would be missed.
_PART_OF_A_LAYER = re.compile(r"\.(layers|h)\.\d+\..*(weight\w*|(proj|fc\d?|dense)\.bias)$")
_OTHER_PARTS = re.compile(r"(^|\.)(mtp|vis\w+|audio\w*|multi_modal\w*)\.")
_HALF = torch.bfloat16, torch.float16


def auto_class(config: Any) -> Any:
    """What loads a model as the class that it was published as."""
    return AutoModelForImageTextToText if is_wrapper(config) else AutoModelForCausalLM


def load_causal_lm(settings: ModelSettings, dtype: torch.dtype | str, needs_head: bool = True, **options: Any) -> Any:
    """Load in eval mode, which is what keeps dropout off. In the file's dtype, weights stay memory-mapped."""
    path = settings.path
    if Path(path, "adapter_config.json").exists():
        raise UserError(f"{path} is a LoRA adapter. Name a whole model, as `python -m verl_ext export --merge` writes.")
    config = load_model_config(path, settings.trust_remote_code, settings.override_config)
    model, missing, unused = load_checked(
        auto_class(config), path, config=config, dtype=dtype, trust_remote_code=settings.trust_remote_code, **options
    )
    towers = tuple(f"{name}." for name in towers_of(model))
    missing = [name for name in missing if not name.startswith(towers)]
    if not needs_head:
        missing = [name for name in missing if name.startswith(f"{model.base_model_prefix}.")]
    require_whole(path, missing, [] if "num_hidden_layers" in settings.override_config else unused)
    if getattr(model, "is_quantized", False):
        raise UserError(f"{path} is quantised, and such weights cannot be trained. Name the model that it came from.")
    if config.is_encoder_decoder or any(getattr(part, "is_causal", 1) is False for part in decoder_of(model).modules()):
        raise UserError(f"{path} reads later tokens too, so it is no causal language model. Name a decoder-only one.")
    return ready_to_run(model, settings)


def ready_to_run(model: Any, settings: ModelSettings) -> Any:
    """Drop the towers, which are never run or trained, and have the stock layers compute what the config says."""
    drop_towers(model)
    if getattr(model.config.get_text_config(), "attn_logit_softcapping", None):
        decoder_of(model).set_attn_implementation("eager")  # the default one leaves the cap out without a word
    _unround_constants(model)
    fix_rotary_scaling(model, settings)
    return model


def _unround_constants(model: Any) -> None:
    """transformers makes constants such as Gemma's embedding scale in the files' precision, whatever is computed in."""
    saved = model.state_dict().keys()
    names = [
        name for name, own in model.named_buffers() if name not in saved and own.dtype in _HALF and not own.is_meta
    ]
    if names:
        with Generators(0), torch.device("meta"):
            twin = type(model)._from_config(copy.deepcopy(model.config), dtype=torch.float32)
        for owner, _, name in (own.rpartition(".") for own in names):
            constant = getattr(model.get_submodule(owner), name).float()
            for each in (model, twin):
                setattr(each.get_submodule(owner), name, constant)
        twin.initialize_weights()  # which fills those, and has no memory behind anything else


def load_checked(auto_class: Any, path: str | None, **options: Any) -> tuple[Any, list[str], list[str]]:
    """Return the model, the names of the tensors that its files lack, and of those that it has no place for."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        with Generators(0):
            # Left to itself, transformers replaces norms, activations and rotary embeddings with code from the hub.
            name, revision = split_revision(path) if path else (None, None)
            model, report = auto_class.from_pretrained(
                name,
                revision=revision,
                output_loading_info=True,
                ignore_mismatched_sizes=True,
                use_kernels=False,
                **options,
            )
    except Exception as error:  # each format and quantiser has errors of its own
        cause = next(iter(str(error).strip().splitlines()), type(error).__name__)
        raise UserError(f"Cannot load the model {path}: {cause}") from None
    for tensor, stored, expected in sorted(report["mismatched_keys"]):
        raise UserError(
            f"{path} does not fit its config: {tensor} has the shape {tuple(stored)}, where {tuple(expected)} is "
            "expected. Restore config.json, or change override_config."
        )
    return model.eval(), sorted(report["missing_keys"]), sorted(report["unexpected_keys"])


def require_whole(path: str, missing: list[str], unused: list[str]) -> None:
    """transformers fills in what is missing at random, and drops what it has no place for."""
    if adapted := [name for name in unused if re.search(r"^base_model\.|\.(base_layer|lora_\w+)\.", name)]:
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
    """Added tokens do not count: some published models have no row for one that text never holds."""
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise UserError(f"{path} has no tokenizer. Save one in that folder.")
    if tokenizer.vocab_size > (rows := model.get_input_embeddings().num_embeddings):
        raise UserError(
            f"The tokenizer has {tokenizer.vocab_size} tokens, but {path} has embeddings for {rows}. "
            "Give the model the tokenizer that it was trained with."
        )
