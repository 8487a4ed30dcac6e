"""Tiny random models that read images, each with its family's processor, and pictures to show them."""

import copy
import json
from pathlib import Path

import numpy as np
import PIL.Image
import torch
import transformers
from transformers import AutoConfig, AutoModelForImageTextToText

from tests.byte_tokenizer import byte_tokenizer
from tests.families import DENSE, GEMMA, GEMMA4, GEMMA4_TOWER, PATCHES, PLAIN, QWEN3_5, ROUTED, in_wrapper, rope
from verl_ext.core.images import Image

TEMPLATE = (
    "<bos>{% for m in messages %}{{ m.role }}: {% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ 'IMAGE' if part.type == 'image' else part.text }}{% endfor %}{% endif %}\n"
    "{% endfor %}{% if add_generation_prompt %}bot:{% endif %}"
)
QWEN_TOKENS = {
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
}
GLM_TOKENS = {"image_token_id": "<|image|>", "video_token_id": "<|video|>"}
GLM_TOKENS |= {"image_start_token_id": "<|begin_of_image|>", "image_end_token_id": "<|end_of_image|>"}
GLM_TOKENS |= {"video_start_token_id": "<|begin_of_video|>", "video_end_token_id": "<|end_of_video|>"}
GEMMA3_TOKENS = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
GEMMA4_TOKENS = {"boi_token": "<|image>", "eoi_token": "<image|>", "image_token": "<|image|>"}
GEMMA4_TOKENS |= {"boa_token": "<|audio>", "eoa_token": "<audio|>", "audio_token": "<|audio|>"}
QWEN_TOWER = {"depth": 1, "hidden_size": 64, "intermediate_size": 64, "num_heads": 2, "out_hidden_size": 128}
TILES = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
DEEPER = {"num_hidden_layers": 6, "layer_types": GEMMA["layer_types"] * 3}  # or no later layer reads what full ones do
UNTIED = {"tie_word_embeddings": False}
EXPERTS = ROUTED | {"num_experts": 4}


def qwen(processor, text, patch, **tower):
    size = {"shortest_edge": 4 * patch**2, "longest_edge": 128 * patch**2}
    return {
        "config": {"text_config": text, "vision_config": QWEN_TOWER | {"patch_size": patch} | tower},
        "ids": QWEN_TOKENS,
        "mark": "<|vision_start|><|image_pad|><|vision_end|>",
        "images": ("Qwen2VL", {"patch_size": patch, "size": size}),
        "processor": (processor, {}),
    }


def gemma4(**text):
    tower = {"position_embedding_size": 64, "patch_size": 4, "default_output_length": 70}  # vLLM reads the last
    return {
        # With a tied head, a random Gemma 4 all but surely repeats its last token, whatever it has seen.
        "config": in_wrapper(GEMMA4 | DEEPER | UNTIED | text, GEMMA4_TOWER | tower, **UNTIED),
        "ids": {f"{name}_id": token for name, token in GEMMA4_TOKENS.items() if name != "eoa_token"}
        | {"video_token_id": "<|video|>"},
        "named": GEMMA4_TOKENS,
        "mark": "<|image|>",
        "images": ("Gemma4", {"patch_size": 4, "max_soft_tokens": 70}),
        "processor": ("Gemma4", {"image_seq_length": 70}),
    }


# For each: the model's config; the tokens whose ids it holds; the tokenizer's named and other special tokens; what the
# template writes for an image; and the classes and settings of the image processor and the processor.
VISION_FAMILIES = {
    "qwen2_5_vl": qwen("Qwen2_5_VL", DENSE | rope(mrope_section=[4, 6, 6]), 14, fullatt_block_indexes=[0]),
    "qwen3_vl": qwen("Qwen3VL", DENSE | rope(mrope_section=[6, 5, 5]), 16, depth=2, deepstack_visual_indexes=[0, 1]),
    "qwen3_5": qwen("Qwen3VL", QWEN3_5, 16),
    "gemma3": {
        "config": in_wrapper(GEMMA, {"image_size": 70, "patch_size": 14}, mm_tokens_per_image=25),
        "ids": {f"{name}_index": token for name, token in GEMMA3_TOKENS.items()},
        "named": GEMMA3_TOKENS,
        "mark": "<start_of_image>",
        "images": ("Gemma3", {"size": {"height": 70, "width": 70}}),
        "processor": ("Gemma3", {"image_seq_length": 25}),
    },
    "gemma4": gemma4(use_bidirectional_attention="vision"),
    "idefics3": {
        "config": in_wrapper(DENSE, {"image_size": 64, "patch_size": 16}, scale_factor=2, pad_token_id=0),
        "ids": {"image_token_id": "<image>"},
        "others": ["<fake_token_around_image>", "<end_of_utterance>", "<global-img>", *TILES],
        "mark": "<image>",
        "images": ("Idefics3", {"size": {"longest_edge": 128}, "max_image_size": {"longest_edge": 64}}),
        "processor": ("Idefics3", {"image_seq_len": 4}),
    },
    "llava": {
        "config": in_wrapper(DENSE, PATCHES | {"model_type": "clip_vision_model"}, vision_feature_layer=-1),
        "ids": {"image_token_index": "<image>"},
        "mark": "<image>",
        "images": ("CLIP", {"size": {"shortest_edge": 28}, "crop_size": {"height": 28, "width": 28}}),
        "processor": (
            "Llava",
            {"patch_size": 14, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1},
        ),
    },
    "mistral3": {
        "config": in_wrapper(DENSE | {"model_type": "mistral"}, {"image_size": 112, "patch_size": 14, "head_dim": 16}),
        "ids": {"image_token_index": "[IMG]"},
        "others": ["[IMG_BREAK]", "[IMG_END]"],
        "mark": "[IMG]",
        "images": ("Pixtral", {"size": {"longest_edge": 112}, "patch_size": 14}),
        "processor": ("Pixtral", {"patch_size": 14, "spatial_merge_size": 2}),
    },
    "glm4v": {
        "config": {
            "text_config": PLAIN | rope(partial_rotary_factor=0.5, mrope_section=[2, 3, 3]),
            "vision_config": QWEN_TOWER,
        },
        "ids": GLM_TOKENS,
        "mark": "<|begin_of_image|><|image|><|end_of_image|>",
        "images": ("Glm4v", {"size": {"shortest_edge": 2 * 28**2, "longest_edge": 64 * 28**2}}),
        "processor": ("Glm4v", {}),
    },
}
RELATIVES = {
    "qwen2_vl": qwen("Qwen2VL", DENSE | rope(mrope_section=[4, 6, 6]), 14, embed_dim=64, hidden_size=128),
    "qwen3_vl_moe": qwen("Qwen3VL", DENSE | EXPERTS | rope(mrope_section=[6, 5, 5]), 16, deepstack_visual_indexes=[0]),
    "qwen3_5_moe": qwen("Qwen3VL", QWEN3_5 | EXPERTS | {"shared_expert_intermediate_size": 64}, 16),
    "gemma4 causal": gemma4(),
}


def save_vision_family(folder, name, template=TEMPLATE, seed=0):
    """Save a model with its tokenizer and processor. In `template`, IMAGE stands for the family's mark."""
    family = (VISION_FAMILIES | RELATIVES)[name]
    named = family.get("named", {})
    specials = {*family["ids"].values(), *named.values(), *family.get("others", ())}
    tokenizer = byte_tokenizer(template.replace("IMAGE", family["mark"]), specials)
    tokenizer.pad_token = "<eos>"
    tokenizer.save_pretrained(folder)
    _update(Path(folder, "tokenizer_config.json"), {"extra_special_tokens": named})
    ids = {key: tokenizer.convert_tokens_to_ids(token) for key, token in family["ids"].items()}
    config = AutoConfig.for_model(name.split()[0], **copy.deepcopy(family["config"]) | ids)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = AutoModelForImageTextToText.from_config(config)
        for key, values in model.state_dict().items():
            # Gemma 3's projector starts at zero, and a norm or a bias could be left out unnoticed.
            if "mm_input_projection" in key or (values.ndim == 1 and ("norm" in key or "bias" in key)):
                values += 0.1 * torch.randn_like(values)
    model.to(torch.bfloat16).save_pretrained(folder)
    (images_class, images), (processor_class, processor) = family["images"], family["processor"]
    getattr(transformers, f"{images_class}ImageProcessorPil")(**images).save_pretrained(folder)
    _update(Path(folder, "preprocessor_config.json"), {"processor_class": f"{processor_class}Processor"})
    _update(Path(folder, "processor_config.json"), processor | {"processor_class": f"{processor_class}Processor"})
    return str(folder)


def _update(file, fields):
    file.write_text(json.dumps((json.loads(file.read_text()) if file.exists() else {}) | fields))


def noise(seed, size=(112, 84)):
    """A picture of random blocks of colour."""
    blocks = np.random.default_rng(seed).integers(0, 256, (6, 8, 3), np.uint8)
    return PIL.Image.fromarray(blocks).resize(size, PIL.Image.Resampling.NEAREST)


def noise_image(seed, size=(112, 84)):
    return Image.of_pil(noise(seed, size))
