"""Loading a causal LM the same way for the engine and the learner."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM

from verl_ext.config.plan import Plan
from verl_ext.config.schema import Model
from verl_ext.errors import UserError
from verl_ext.seeding import seeded


@contextmanager
def one_thread() -> Iterator[None]:
    """Engine and learner load side by side, and two full teams of threads would mostly wait for each other."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def release_freed_memory() -> None:
    """Hand the holes in glibc's heap back to the system. Workers otherwise keep them for the next pass."""
    with suppress(AttributeError):  # another C library
        ctypes.CDLL(None).malloc_trim(0)


def load_model_config(path: str, settings: Model) -> Any:
    try:
        return AutoConfig.from_pretrained(
            path, trust_remote_code=settings.trust_remote_code, **settings.override_config
        )
    except (OSError, ValueError) as error:
        raise UserError(
            f"Cannot read the model {path}: {error} Name a hub model or a folder that every node has."
        ) from None


def require_context(plan: Plan) -> None:
    config = load_model_config(plan.model_path, plan.config.model).get_text_config()
    limit = getattr(config, "max_position_embeddings", None)
    if not limit or plan.max_length <= limit or (getattr(config, "rope_parameters", None) or {}).get("factor"):
        return
    raise UserError(
        f"data.max_prompt_length and data.max_response_length add up to {plan.max_length} tokens, but the model has "
        f"{limit} positions. Lower them, or set actor_rollout_ref.model.override_config.max_position_embeddings."
    )


def load_causal_lm(path: str, settings: Model, dtype: torch.dtype | str) -> Any:
    """Load in eval mode, which is what keeps dropout off. In the file's dtype, weights stay memory-mapped."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    config = load_model_config(path, settings)
    try:
        with seeded(0):  # weights that the file lacks must come out alike in every process
            model = AutoModelForCausalLM.from_pretrained(
                path, config=config, dtype=dtype, trust_remote_code=settings.trust_remote_code
            )
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot load {path} as a causal language model: {str(error).splitlines()[0]}") from None
    return model.eval()
