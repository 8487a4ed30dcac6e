"""What a run takes for granted of its models, checked before any worker starts and without reading their weights."""

from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer

from verl_ext.config.settings import ModelSettings
from verl_ext.core.errors import UserError
from verl_ext.data.tokenizer import stop_token_ids
from verl_ext.models.adapters import adapted_tensors
from verl_ext.models.config import load_model_config
from verl_ext.models.loading import auto_class, load_causal_lm, ready_to_run, require_embeddings


def check_models(settings: ModelSettings, critic: ModelSettings | None, tokenizer: Any, needs_stop: bool) -> Any:
    """Return the policy, with no weights behind its tensors."""
    policy = _skeleton(settings, needs_head=True)
    require_embeddings(settings.path, policy, tokenizer)
    rows = policy.get_input_embeddings().num_embeddings
    if needs_stop and not any(token < rows for token in stop_token_ids(settings, tokenizer)):
        raise UserError(
            f"{settings.path} names no token that ends an answer. Set eos_token_id in "
            "actor_rollout_ref.model.override_config, or actor_rollout_ref.rollout.ignore_eos=true."
        )
    if settings.lora:
        adapted_tensors(policy, settings.lora)
    if critic and critic.path != settings.path:
        require_embeddings(critic.path, _skeleton(critic, needs_head=False), tokenizer)
        _require_same_tokens(critic, tokenizer, "critic", "critic.model.path")
    return policy


def check_frozen_model(settings: ModelSettings, tokenizer: Any, role: str, key: str) -> int:
    """Return its number of parameters."""
    require_embeddings(settings.path, model := _skeleton(settings, needs_head=True), tokenizer)
    _require_same_tokens(settings, tokenizer, role, key)
    return sum(parameter.numel() for parameter in model.parameters())


def has_local_tensors(path: str) -> bool:
    return Path(path).is_dir() and any(Path(path).glob("*.safetensors"))


def _skeleton(settings: ModelSettings, needs_head: bool) -> Any:
    """A hub model's tensors are checked by the workers, which download it."""
    path = settings.path
    if has_local_tensors(path):
        return load_causal_lm(settings, "auto", needs_head, device_map="meta")
    config = load_model_config(path, settings.trust_remote_code, settings.overrides)
    try:
        with torch.device("meta"):
            return ready_to_run(
                auto_class(config).from_config(config, trust_remote_code=settings.trust_remote_code), settings
            )
    except (ValueError, KeyError, ImportError) as error:
        raise UserError(f"Cannot build {path} as a causal language model: {str(error).splitlines()[0]}") from None


def context_problem(settings: ModelSettings) -> str | None:
    config = load_model_config(settings.path, settings.trust_remote_code, settings.overrides).get_text_config()
    limit = getattr(config, "max_position_embeddings", None)
    if not limit or settings.max_length <= limit or (getattr(config, "rope_parameters", None) or {}).get("factor"):
        return None
    return (
        f"data.max_prompt_length and data.max_response_length add up to {settings.max_length} tokens, but the model "
        f"has {limit} positions ({settings.path}). Lower them, or set "
        "actor_rollout_ref.model.override_config.max_position_embeddings."
    )


def _require_same_tokens(model: ModelSettings, tokenizer: Any, role: str, key: str) -> None:
    try:
        own = AutoTokenizer.from_pretrained(model.path, trust_remote_code=model.trust_remote_code).get_vocab()
    except (OSError, ValueError):  # it has none of its own
        return
    if differing := sorted(
        token for token, number in tokenizer.get_vocab().items() if own.get(token, number) != number
    ):
        raise UserError(
            f"The {role} {model.path} numbers its tokens differently from the policy ({differing[0]!r}, for one), but "
            f"would read the policy's ids. Set {key} to a model with the same tokenizer."
        )
