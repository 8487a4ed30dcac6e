"""The models of the GPU presets, as far as their sizes go."""

from transformers import AutoConfig

from verl_ext.config.loading import load_config
from verl_ext.config.plan import make_plan
from verl_ext.models.checkpoint_layout import empty_model
from verl_ext.models.shape import shape_of

_FIELDS = "num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads"
_FIELDS += "vocab_size", "tie_word_embeddings"
PRESETS = {  # Qwen2.5 of 0.5, 7 and 32 billion parameters
    "gsm8k_one_gpu": (24, 896, 4864, 14, 2, 151936, True),
    "dapo_7b_one_node": (28, 3584, 18944, 28, 4, 152064, False),
    "dapo_32b": (64, 5120, 27648, 40, 8, 152064, False),
}


def config_of(preset, **changes):
    return AutoConfig.for_model("qwen2", **dict(zip(_FIELDS, PRESETS[preset], strict=True)) | changes)


def plan_and_shape(preset, *overrides):
    plan = make_plan(load_config([f"experiment={preset}", *overrides])[0], gpus_per_node=8)
    return plan, shape_of(empty_model(config_of(preset)))
