"""What a run takes for granted of its models, checked before any worker starts and without reading their weights."""

import logging
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from verl_ext.config.plan import Plan, locate_model
from verl_ext.config.schema import Model
from verl_ext.core.errors import UserError
from verl_ext.data.tokenizer import stop_token_ids
from verl_ext.models.config import load_model_config
from verl_ext.models.loading import load_causal_lm, require_embeddings

logger = logging.getLogger(__name__)


def check_models(plan: Plan, tokenizer: Any) -> Any:
    """Return the policy, with no weights behind its tensors."""
    policy = _skeleton(plan.model_path, plan.config.model, needs_head=True)
    _require_fit(plan.model_path, policy, tokenizer, plan)
    rows = policy.get_input_embeddings().num_embeddings
    if not plan.config.rollout.ignore_eos and not any(token < rows for token in stop_token_ids(plan, tokenizer)):
        raise UserError(
            f"{plan.model_path} names no token that ends an answer. Set eos_token_id in "
            "actor_rollout_ref.model.override_config, or actor_rollout_ref.rollout.ignore_eos=true."
        )
    if plan.uses_critic and plan.config.critic.model.path:
        path = locate_model(plan.config.critic.model.path)
        _require_fit(path, _skeleton(path, plan.config.model, needs_head=False), tokenizer, plan)
        _require_same_tokens(path, tokenizer, plan.config.model.trust_remote_code)
    return policy


def _skeleton(path: str, settings: Model, needs_head: bool) -> Any:
    """A hub model's tensors are checked by the workers, which download it."""
    if Path(path).is_dir() and any(Path(path).glob("*.safetensors")):
        return load_causal_lm(path, settings, "auto", needs_head, device_map="meta")
    config = load_model_config(path, settings.trust_remote_code, settings.override_config)
    try:
        with torch.device("meta"):
            return AutoModelForCausalLM.from_config(config, trust_remote_code=settings.trust_remote_code)
    except (ValueError, KeyError, ImportError) as error:
        raise UserError(f"Cannot build {path} as a causal language model: {str(error).splitlines()[0]}") from None


def _require_fit(path: str, model: Any, tokenizer: Any, plan: Plan) -> None:
    require_embeddings(path, model, tokenizer)
    config = model.config.get_text_config()
    limit = getattr(config, "max_position_embeddings", None)
    if limit and plan.max_length > limit and not (getattr(config, "rope_parameters", None) or {}).get("factor"):
        problem = (
            f"data.max_prompt_length and data.max_response_length add up to {plan.max_length} tokens, but the model "
            f"has {limit} positions ({path}). Lower them, or set "
            "actor_rollout_ref.model.override_config.max_position_embeddings."
        )
        if not plan.config.trainer.dry_run:  # a dry run may size a run with a stand-in for the model
            raise UserError(problem)
        logger.warning("%s", problem)


def _require_same_tokens(path: str, tokenizer: Any, trust_remote_code: bool) -> None:
    try:
        own = AutoTokenizer.from_pretrained(path, trust_remote_code=trust_remote_code).get_vocab()
    except (OSError, ValueError):  # it has none of its own
        return
    if differing := sorted(
        token for token, number in tokenizer.get_vocab().items() if own.get(token, number) != number
    ):
        raise UserError(
            f"The critic {path} numbers its tokens differently from the policy ({differing[0]!r}, for one), but would "
            "read the policy's ids. Set critic.model.path to a model with the same tokenizer."
        )
