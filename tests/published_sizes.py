"""The models of the GPU presets, as far as their sizes go."""

from transformers import AutoConfig

from verl_ext.config.loading import load_config
from verl_ext.config.plan import make_plan
from verl_ext.models.checkpoint_layout import empty_model
from verl_ext.models.shape import shape_of

_FIELDS = "num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads"
_FIELDS += "vocab_size", "tie_word_embeddings"


def _sizes(family, *values, **more):
    return {"model_type": family, **dict(zip(_FIELDS, values, strict=True)), **more}


_EXPERTS = {"head_dim": 128, "num_experts": 128, "num_experts_per_tok": 8, "norm_topk_prob": True}
QWEN3_30B = _sizes("qwen3_moe", 48, 2048, 6144, 32, 4, 151936, False, moe_intermediate_size=768, **_EXPERTS)
QWEN3_235B = _sizes("qwen3_moe", 94, 4096, 12288, 64, 4, 151936, False, moe_intermediate_size=1536, **_EXPERTS)
PRESETS = {
    "gsm8k_one_gpu": _sizes("qwen2", 24, 896, 4864, 14, 2, 151936, True),  # Qwen2.5-0.5B
    "dapo_7b_one_node": _sizes("qwen2", 28, 3584, 18944, 28, 4, 152064, False),
    "dapo_32b": _sizes("qwen2", 64, 5120, 27648, 40, 8, 152064, False),
    "qwen3_one_gpu": _sizes("qwen3", 28, 2048, 6144, 16, 8, 151936, True, head_dim=128),  # 1.7B
    "qwen3_lora_one_gpu": _sizes("qwen3", 36, 4096, 12288, 32, 8, 151936, False, head_dim=128),  # 8B
    "qwen3_30b_one_node": QWEN3_30B,
    "qwen3_30b_four_nodes": QWEN3_30B,
}


def config_of(preset, **changes):
    return AutoConfig.for_model(**PRESETS[preset] | changes)


def plan_and_shape(preset, *overrides):
    plan = make_plan(load_config([f"experiment={preset}", *overrides])[0], gpus_per_node=8)
    return plan, shape_of(empty_model(config_of(preset)))
