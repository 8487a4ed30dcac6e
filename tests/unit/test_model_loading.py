import json
import re
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, dynamic_module_utils

from tests.plans import tiny_plan
from tests.tiny import save_tiny, tiny_tokenizer
from verl_ext.core.errors import UserError
from verl_ext.models.config import changed_fields, load_model_config
from verl_ext.models.loading import load_causal_lm
from verl_ext.models.preflight import check_models

OWN_CODE = """
from transformers import LlamaConfig, LlamaForCausalLM

class OwnConfig(LlamaConfig):
    model_type = "own"

class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig
"""


def test_a_models_own_code_runs_only_when_trusted(tmp_path, monkeypatch):
    monkeypatch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", str(modules := tmp_path / "modules"))
    monkeypatch.setattr("sys.path", list(sys.path))
    path = save_tiny(folder := tmp_path / "model")
    (folder / "own.py").write_text(OWN_CODE)
    remote = {"model_type": "own", "auto_map": {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}}
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | remote))
    with pytest.raises(UserError, match="trust_remote_code"):
        load_causal_lm(tiny_plan(path).model, "auto")
    assert not list(modules.rglob("own.py"))
    assert type(load_causal_lm(tiny_plan(path, "model.trust_remote_code=true").model, "auto")).__name__ == "OwnModel"


def checked(plan):
    return check_models(plan.model, plan.learner.critic_model, tiny_tokenizer(), needs_stop=True)


def resaved(folder, change, **config):
    """A tiny model whose tensors went through `change`, and whose config.json was then edited."""
    save_tiny(folder, tie_word_embeddings=False)
    save_file(change(load_file(folder / "model.safetensors")), folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | config))
    return str(folder)


def renamed(old, new):
    return lambda tensors: {re.sub(old, new, name): tensor for name, tensor in tensors.items()}


def extended(name):
    return lambda tensors: tensors | {name: torch.zeros(2, 2)}


@pytest.mark.parametrize(
    ("change", "config", "message"),
    [
        (renamed("^", "base_model.model."), {}, "inside a LoRA wrapper"),
        (renamed("q_proj", "q_proj.base_layer"), {}, "inside a LoRA wrapper"),
        (extended("model.layers.0.mlp.up_proj.lora_A.default.weight"), {}, "inside a LoRA wrapper"),
        (renamed("^", "_orig_mod."), {}, "random. It has _orig_mod"),
        (renamed("lm_head", "score"), {}, "such as lm_head.weight, which would be random"),
        (dict, {"num_hidden_layers": 3}, "model.layers.2.*random"),
        (dict, {"num_hidden_layers": 1}, "no place for, such as model.layers.1"),
        (dict, {"intermediate_size": 7}, "does not fit its config"),
    ],
)
def test_weights_that_are_not_the_configs_are_refused_before_and_in_the_workers(tmp_path, change, config, message):
    path = resaved(tmp_path, change, **config)
    with pytest.raises(UserError, match=message):
        checked(tiny_plan(path))
    with pytest.raises(UserError, match=message):
        load_causal_lm(tiny_plan(path).model, "auto")


def test_a_stray_head_is_harmless_and_a_critic_needs_none(tmp_path):
    policy, critic = resaved(tmp_path / "a", extended("v_head.weight")), resaved(tmp_path / "b", renamed("lm_", "v_"))
    plan = tiny_plan(policy, "algorithm.adv_estimator=gae", f"critic.model.path={critic}")
    assert checked(plan).device.type == "meta"
    tokenizer = tmp_path / "b/tokenizer.json"
    tokenizer.write_text(tokenizer.read_text().replace('"a":', '"B":').replace('"b":', '"a":'))
    with pytest.raises(UserError, match="numbers its tokens differently"):
        checked(plan)


@pytest.mark.parametrize(
    ("family", "config", "message"),
    [("llama", {"vocab_size": 20}, "embeddings for 20"), ("bert", {}, "no causal language model")],
)
def test_a_model_of_the_wrong_kind_is_refused(tmp_path, family, config, message):
    with pytest.raises(UserError, match=message):
        checked(tiny_plan(save_tiny(tmp_path, family, **config)))


YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({"rope_scaling": YARN}, {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e4}),
        ({"rope_theta": 5.0}, {"rope_type": "default", "rope_theta": 5.0}),
        ({"rope_parameters": {"rope_theta": 5.0}, "embd_pdrop": 0}, {"rope_type": "default", "rope_theta": 5.0}),
        ({"rope_theta": 5.0, "rope_scaling": {"rope_type": "linear", "factor": 2.0}}, {"rope_theta": 5.0, "factor": 2}),
    ],
)
def test_rope_overrides_reach_the_model_and_vllm(model_folder, overrides, expected):
    plain, changed = (
        load_causal_lm(tiny_plan(model_folder()).model.replace(override_config=applied), "auto")
        for applied in ({}, overrides)
    )
    assert expected.items() <= changed.config.rope_parameters.items()
    tokens = torch.arange(4, 40)[None]
    assert not torch.allclose(plain(tokens).logits, changed(tokens).logits, atol=1e-3)
    assert changed_fields(model_folder(), False, overrides) == {"rope_parameters": changed.config.rope_parameters}


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"max_position_embedings": 9}, "Did you mean max_position_embeddings"),
        ({"rope_scaling": YARN | {"facter": 2}}, "Did you mean factor"),
        ({"rope_scaling": {"factor": 2.0}}, "without a kind of scaling"),
        ({"rope_scaling": {"type": "yarn"}}, "does not fit this model.*factor"),
        ({"rope_scaling": {"type": "yran", "factor": 2.0}}, "yran"),
        ({"sliding_window": 8}, "derives None"),
        ({"num_hidden_layers": "many"}, "does not fit this model"),
    ],
)
def test_an_override_that_would_do_nothing_is_refused(tmp_path, overrides, message):
    AutoConfig.for_model("qwen2").save_pretrained(tmp_path)
    with pytest.raises(UserError, match=message):
        load_model_config(str(tmp_path), False, overrides)


def test_overrides_reach_a_wrappers_text_model_and_fields_that_follow_from_them(tmp_path):
    AutoConfig.for_model("gemma3").save_pretrained(tmp_path / "wrapper")
    overrides = {"max_position_embeddings": 9, "rope_scaling": {"type": "linear", "factor": 2.0}}
    text = load_model_config(str(tmp_path / "wrapper"), False, overrides).text_config
    assert text.max_position_embeddings == 9 and text.rope_parameters["full_attention"]["factor"] == 2
    AutoConfig.for_model("qwen2").save_pretrained(tmp_path / "qwen")
    windows = {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1, "num_hidden_layers": 2}
    assert load_model_config(str(tmp_path / "qwen"), False, windows).layer_types[1:] == ["sliding_attention"]
