"""Loading a causal LM the same way for the engine and the learner."""

from typing import Any

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM

from verl_ext.config.schema import Model
from verl_ext.seeding import seeded


def load_causal_lm(path: str, settings: Model, dtype: torch.dtype | str) -> Any:
    """Load in eval mode, which is what keeps dropout off. In the file's dtype, weights stay memory-mapped."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    config = AutoConfig.from_pretrained(path, trust_remote_code=settings.trust_remote_code, **settings.override_config)
    with seeded(0):  # weights that the file lacks must come out alike in every process
        model = AutoModelForCausalLM.from_pretrained(
            path, config=config, dtype=dtype, trust_remote_code=settings.trust_remote_code
        )
    return model.eval()
