"""Tiny random models of published families, stored as their makers store them: in bfloat16, under hub names.

Windows are 16 tokens long, so that short sequences cross them.
"""

import copy

import torch
from transformers import AutoConfig

from tests.tiny import tiny_tokenizer
from verl_ext.models.loading import auto_class

VOCABULARY = 272
TOKENS = {"vocab_size": VOCABULARY, "bos_token_id": None, "eos_token_id": 0, "pad_token_id": 0}
SIZES = {"hidden_size": 128, "intermediate_size": 192, "num_attention_heads": 4, "num_key_value_heads": 2}
DEPTHLESS = TOKENS | SIZES | {"max_position_embeddings": 1024, "initializer_range": 0.06}
PLAIN = DEPTHLESS | {"num_hidden_layers": 2}
DENSE = PLAIN | {"head_dim": 32}
ROUTED = {"moe_intermediate_size": 64, "num_experts_per_tok": 2}
WINDOWS = {"sliding_window": 16, "layer_types": ["sliding_attention", "full_attention"]}


def rope(kind="default", theta=1e6, **more):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": theta, **more}}


DELTA_NET = DENSE | {"layer_types": ["linear_attention", "full_attention"]}
DELTA_NET |= {"linear_key_head_dim": 32, "linear_value_head_dim": 32}
DELTA_NET |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
QWEN3_5 = DELTA_NET | rope(partial_rotary_factor=0.25, mrope_section=[2, 1, 1], mrope_interleaved=True)
GEMMA = DENSE | WINDOWS | {"query_pre_attn_scalar": 32}
GEMMA4 = DENSE | WINDOWS | {"num_hidden_layers": 4, "layer_types": WINDOWS["layer_types"] * 2, "global_head_dim": 64}
GEMMA4 |= {"vocab_size_per_layer_input": VOCABULARY, "hidden_size_per_layer_input": 16}
GEMMA4 |= {"num_kv_shared_layers": 2, "final_logit_softcapping": 30.0}
GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 64}
LATENT = PLAIN | ROUTED | {"num_key_value_heads": 4, "n_routed_experts": 8, "n_group": 2, "topk_group": 1}
LATENT |= {"first_k_dense_replace": 1, "kv_lora_rank": 32, "q_lora_rank": 48}
LATENT |= {"qk_rope_head_dim": 16, "qk_nope_head_dim": 32, "v_head_dim": 32}
NEMOTRON = DEPTHLESS | ROUTED | {"head_dim": 32, "layers_block_type": ["mamba", "attention", "moe"]}
NEMOTRON |= {"mamba_num_heads": 8, "mamba_head_dim": 32, "n_groups": 2, "ssm_state_size": 16, "chunk_size": 16}
NEMOTRON |= {"n_routed_experts": 4, "moe_shared_expert_intermediate_size": 64}
FIRST_WINDOW = {"original_max_position_embeddings": 40}
LONGROPE = rope("longrope", 1e4, short_factor=[1.0] * 16, long_factor=[1.0 + n for n in range(16)], **FIRST_WINDOW)
LLAMA3 = rope("llama3", 5e5, factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=64)
GRANITE = {"logits_scaling": 4.0, "embedding_multiplier": 3.0, "residual_multiplier": 0.5, "attention_multiplier": 0.1}
TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}


def in_qwen_wrapper(text, **tower):
    tower |= {"depth": 1, "hidden_size": 64, "intermediate_size": 64, "num_heads": 2, "out_hidden_size": 128}
    marks = {"image_token_id": 260, "video_token_id": 261, "vision_start_token_id": 262, "vision_end_token_id": 263}
    return marks | {"text_config": text, "vision_config": tower}


def in_wrapper(text, tower, **more):
    return {"text_config": text, "vision_config": TOWER | tower, **more}


PATCHES = {"image_size": 28, "patch_size": 14}
GEMMA3_MARKS = {"mm_tokens_per_image": 4, "boi_token_index": 260, "eoi_token_index": 261, "image_token_index": 262}
GEMMA4_MARKS = {"image_token_id": 260, "video_token_id": 261, "audio_token_id": 262}
GEMMA4_TOWER = {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 16}

FAMILIES = {  # by name, the model type and its settings
    "llama": ("llama", DENSE | LLAMA3),
    "qwen2": ("qwen2", DENSE),
    "qwen3": ("qwen3", DENSE),
    "smollm3": ("smollm3", DENSE | {"no_rope_layer_interval": 2}),
    "olmo2": ("olmo2", DENSE),
    "granite": ("granite", DENSE | GRANITE),
    "cohere": ("cohere", PLAIN),
    "phi3": ("phi3", PLAIN),
    "phi3_longrope": ("phi3", PLAIN | FIRST_WINDOW | LONGROPE),
    "gpt2": ("gpt2", TOKENS | {"n_embd": 128, "n_layer": 2, "n_head": 4, "initializer_range": 0.06}),
    "mistral": ("mistral", DENSE | {"sliding_window": 16}),
    "gemma2": ("gemma2", GEMMA),
    "gemma3_text": ("gemma3_text", GEMMA),
    "gemma3_wrapper": ("gemma3", in_wrapper(GEMMA, PATCHES, **GEMMA3_MARKS)),
    "gemma4_text": ("gemma4_text", GEMMA4),
    "gemma4_wrapper": ("gemma4", in_wrapper(GEMMA4, GEMMA4_TOWER, **GEMMA4_MARKS)),
    "mistral3": ("mistral3", in_wrapper(DENSE | {"model_type": "mistral"}, PATCHES, image_token_index=260)),
    "qwen2_5_vl": ("qwen2_5_vl", in_qwen_wrapper(DENSE | rope(mrope_section=[4, 6, 6]), fullatt_block_indexes=[0])),
    "qwen3_vl": ("qwen3_vl", in_qwen_wrapper(DENSE | rope(mrope_section=[6, 5, 5]), deepstack_visual_indexes=[0])),
    "mixtral": ("mixtral", DENSE | {"num_local_experts": 4, "num_experts_per_tok": 2}),
    "qwen3_moe": ("qwen3_moe", DENSE | ROUTED | {"num_experts": 8, "norm_topk_prob": True}),
    "gpt_oss": (
        "gpt_oss",
        DENSE | WINDOWS | {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 128},
    ),
    "deepseek_v3": ("deepseek_v3", LATENT),
    "qwen3_5_text": ("qwen3_5_text", QWEN3_5),
    "qwen3_5_wrapper": ("qwen3_5", in_qwen_wrapper(QWEN3_5)),
    "nemotron_h": ("nemotron_h", NEMOTRON),
}


# Added only after the fast paths were written, to see what becomes of a family that nobody looked at.
LATECOMERS = {
    "lfm2": ("lfm2", PLAIN | {"layer_types": ["conv", "full_attention"]}),
    "glm4_moe": ("glm4_moe", DENSE | ROUTED | {"n_routed_experts": 4, "first_k_dense_replace": 1}),
    "gemma4_moe": ("gemma4_text", GEMMA4 | GEMMA4_EXPERTS),
    "deepseek_v2": ("deepseek_v2", LATENT | {"topk_method": "group_limited_greedy"}),
    "exaone4": ("exaone4", DENSE | WINDOWS),
    "falcon_mamba": ("falcon_mamba", TOKENS | {"hidden_size": 64, "num_hidden_layers": 2}),
    "bloom": ("bloom", TOKENS | {"hidden_size": 64, "n_layer": 2, "n_head": 4}),
}


def save_family(folder, name, **changes):
    model_type, settings = (FAMILIES | LATECOMERS)[name]
    settings = settings | changes
    config = AutoConfig.for_model(model_type, **copy.deepcopy(settings))
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = auto_class(config).from_config(config)
        for key, values in model.state_dict().items():
            if values.ndim == 1 and ("norm" in key or "bias" in key):  # else one could be left out unnoticed
                values += 0.1 * torch.randn_like(values)
    model.to(torch.bfloat16).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return str(folder)
