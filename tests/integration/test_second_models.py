"""What a teacher, another reference or an adapter takes for granted about the policy."""

import json

import pytest
import torch
from peft import LoraConfig, get_peft_model

from tests.agents import dumped
from tests.commands import assert_identical
from tests.family_trial import plain_model
from tests.integration.test_adapters import STEADY, save_adapter
from tests.integration.test_methods import LOSS, taught_by
from tests.integration.test_resume import from_step
from tests.task import metrics_of
from tests.tiny import tiny_model, tiny_tokenizer
from verl_ext.checkpoint.export import merge_adapter
from verl_ext.core.errors import UserError

WITH_KL = *STEADY, "actor.use_kl_loss=true", "actor.kl_loss_coef=1", "actor.ppo_mini_batch_size=4"


def save_ending_with(folder, stop_token):
    """One model but for its stop token, with which it ends about every fourth token."""
    model, tokenizer = tiny_model("gptj", tie_word_embeddings=False, rotary_dim=8), tiny_tokenizer()
    tokenizer.eos_token = stop_token
    stop, other = (0, 3) if stop_token == "<eos>" else (3, 0)
    with torch.no_grad():
        model.lm_head.weight[stop] = model.lm_head.weight[other] = model.lm_head.weight[0].clone()
        model.lm_head.bias[stop], model.lm_head.bias[other] = 3, -15
    model.config.eos_token_id = model.generation_config.eos_token_id = stop
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.mark.parametrize("role", ["k3", "forward_kl_topk", "reference"])
def test_a_model_that_differs_only_in_its_stop_token_has_nothing_to_teach(lab, tmp_path, role):
    policy, other = save_ending_with(tmp_path / "policy", "<eos>"), save_ending_with(tmp_path / "other", "<end>")
    settings, metric = taught_by(other, f"{LOSS}.loss_mode={role}"), "distillation/abs_loss"
    if role == "reference":
        settings, metric = (*WITH_KL, f"ref.model.path={other}"), "actor/kl_loss"
    run_dir = lab.run(f"model.path={policy}", *settings, "trainer.total_training_steps=1")
    assert any(line["finish_reason"] == "stop" for line in dumped(run_dir)) and metrics_of(run_dir)[1][metric] < 1e-5


def test_a_teacher_that_lacks_a_token_is_refused_and_another_template_is_reported(lab, agent_model, tmp_path):
    with pytest.raises(UserError, match=r"lacks tokens of the policy \('</think>'"):
        lab.run(f"model.path={agent_model}", *taught_by(lab.model))
    assert "has another chat template" in (lab.run(*taught_by(agent_model)) / "warnings.jsonl").read_text()


def test_a_reference_with_less_padding_in_its_head_takes_any_sampled_token(lab, model_folder):
    run_dir = lab.run(
        *WITH_KL, f"model.path={model_folder(vocab_size=64)}", f"ref.model.path={model_folder(vocab_size=45)}"
    )
    assert metrics_of(run_dir)[2]["actor/kl_loss"] > 0


def test_distillation_keeps_a_filter_that_the_user_set(lab):
    def examined(*settings):
        return sum(
            row.get("sampling/prompts_examined", 0) for row in metrics_of(lab.run(*taught_by(lab.model), *settings))
        )

    assert examined() == 8 < examined("algorithm.filter_groups.enable=true", "algorithm.filter_groups.metric=spread")


@pytest.mark.parametrize(
    "key", ["reward.reward_model.model_path", "distillation.teacher_models.teacher_model.model_path"]
)
def test_a_named_model_is_never_dropped_unasked(lab, key):
    with pytest.raises(UserError, match="names a model that nothing uses"):
        lab.run(f"{key}={lab.model}")


def test_the_reference_of_a_run_from_an_adapter_is_that_adapter(lab, pair, tmp_path):
    start = f"model.lora_adapter_path={save_adapter(lab.model, tmp_path / 'adapter')}"
    merge_adapter(lab.model, str(tmp_path / "adapter"), tmp_path / "merged")
    run_dir = lab.run(*WITH_KL, start)
    assert_identical(run_dir, lab.run(*WITH_KL, start, *from_step(run_dir, 1)))
    runs = run_dir, lab.run(*WITH_KL, start, f"ref.model.path={tmp_path}/merged"), pair.run(*WITH_KL, start)
    (first, second), *others = ([row["actor/kl_loss"] for row in metrics_of(folder)[1:]] for folder in runs)
    assert first < 1e-9 and second > 1e-5 and [kl for _, kl in others] == pytest.approx([second] * 2, rel=1e-2)


@pytest.mark.parametrize("initialisation", ["pissa", "pissa_niter_4", "olora"])
def test_an_adapter_that_changes_its_base_is_refused(lab, tmp_path, initialisation):
    config = LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=initialisation)
    get_peft_model(plain_model(lab.model), config).save_pretrained(tmp_path)
    with pytest.raises(UserError, match=f"init_lora_weights={initialisation}.*Merge it"):
        lab.run(f"model.path={tmp_path}")


def test_an_adapter_brings_its_chat_template_and_stop_token(lab, tmp_path):
    tokenizer = tiny_tokenizer("{{ messages[0].content }} tuned:")
    tokenizer.eos_token = "<bos>"
    tokenizer.save_pretrained(adapter := save_adapter(lab.model, tmp_path))
    run_dir = lab.run(*STEADY, f"model.path={adapter}")
    exported = run_dir / "global_step_2/actor/huggingface"
    assert (
        dumped(run_dir)[0]["prompt"].endswith("tuned:") and "tuned:" in (exported / "chat_template.jinja").read_text()
    )
    assert 1 in json.loads((exported / "generation_config.json").read_text())["eos_token_id"]


def test_an_adapter_on_another_base_is_reported(lab, model_folder, tmp_path):
    start = f"model.lora_adapter_path={save_adapter(model_folder(seed=1), tmp_path)}"
    assert "The adapter was trained on" in (lab.run(*STEADY, start) / "warnings.jsonl").read_text()
