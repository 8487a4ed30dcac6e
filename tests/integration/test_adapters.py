"""Runs that start from an adapter that peft wrote, or that choose where theirs go."""

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file

from tests.commands import assert_identical
from tests.family_trial import plain_model
from tests.integration.test_resume import from_step
from tests.task import metrics_of
from verl_ext.checkpoint.export import merge_adapter
from verl_ext.core.errors import UserError
from verl_ext.core.seeding import Generators

STEADY = "algorithm.filter_groups.metric=spread", "trainer.save_freq=1", "rollout.val_kwargs.temperature=1"
ADAPTER = "global_step_2/actor/huggingface"


def save_adapter(base, folder, **options):
    with Generators(0):
        config = LoraConfig(
            r=3, lora_alpha=5, target_modules=["q_proj", "down_proj"], init_lora_weights=False, **options
        )
        get_peft_model(plain_model(base), config).save_pretrained(folder)
    return folder


@pytest.mark.parametrize("options", [{}, {"use_rslora": True}])
def test_a_run_goes_on_from_an_adapter_named_in_either_place(lab, tmp_path, options):
    adapter = save_adapter(lab.model, tmp_path / "adapter", **options)
    run = lab.run(*STEADY, f"model.lora_adapter_path={adapter}")
    assert_identical(run, lab.run(*STEADY, f"model.path={adapter}"))
    assert_identical(run, lab.run(*STEADY, f"model.path={adapter}", *from_step(run, 1)))
    assert all(row["rollout/log_prob_gap_max"] < 1e-4 for row in metrics_of(run)[1:])

    before, after = (load_file(folder / "adapter_model.safetensors") for folder in (adapter, run / ADAPTER))
    torch.testing.assert_close(after, before, atol=3e-3, rtol=0)  # two steps of 1e-3
    assert not any(torch.equal(after[name], before[name]) for name in before)
    merge_adapter(lab.model, str(adapter), merged := tmp_path / "merged")
    by_peft = PeftModel.from_pretrained(plain_model(lab.model), adapter).merge_and_unload()
    torch.testing.assert_close(plain_model(merged).state_dict(), by_peft.state_dict())
    first_answers = [
        (folder / "validation/0.jsonl").read_text()
        for folder in (run, lab.run(*STEADY, f"model.path={merged}"), lab.run(*STEADY))
    ]
    assert first_answers[0] == first_answers[1] != first_answers[2]


def test_an_adapter_that_is_more_than_plain_lora_is_refused_by_name(lab, tmp_path):
    with pytest.raises(UserError, match=r"use_dora=True.*Merge it"):
        lab.run(f"model.path={save_adapter(lab.model, tmp_path, use_dora=True)}")


@pytest.mark.parametrize("excluded", ["[gate_proj,up_proj,down_proj]", "'.*mlp.*'"])
def test_excluded_modules_get_no_adapter(lab, excluded):
    run = lab.run(*STEADY, "model.lora_rank=2", f"model.exclude_modules={excluded}")
    assert {name.split(".")[5] for name in load_file(run / ADAPTER / "adapter_model.safetensors")} == {"self_attn"}
