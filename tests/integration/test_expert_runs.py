"""Whole runs of a mixture of experts, with its experts divided and its routing replayed."""

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from tests.agents import TOOLS, agent_settings, save_agent
from tests.commands import assert_identical
from tests.integration.test_resume import from_step
from tests.integration.test_two_learners import assert_close
from tests.task import metrics_of
from tests.tiny import save_tiny

EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
R3, DIVIDED = "actor.router_replay.mode=R3", "actor.expert_parallel_size=2"


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    model = save_tiny(tmp_path_factory.mktemp("experts"), "qwen3_moe", **EXPERTS)
    steps = "trainer.total_training_steps=3", "trainer.save_freq=1", "actor.optim.lr=1e-4", "data.val_max_samples=0"
    updates = "actor.ppo_mini_batch_size=2", "actor.router_aux_loss_coef=0.01", "algorithm.filter_groups.enable=false"
    return f"model.path={model}", *steps, *updates, R3


def test_divided_experts_train_as_one_process_does_by_either_transport_and_across_a_resume(lab, pair, settings):
    settings = *settings, "trainer.max_staleness=1"
    one, two = lab.run(*settings), pair.run(*settings, DIVIDED, "trainer.weight_transfer=object_store")
    assert_close(one, two)
    assert_identical(two, pair.run(*settings, DIVIDED, "trainer.weight_transfer=broadcast", *from_step(two, 1)))
    undivided = pair.run(*settings, *from_step(two, 2))
    assert_close(two, undivided)
    assert "actor.expert_parallel_size (2 -> 1)" in (undivided / "warnings.jsonl").read_text()
    exported = AutoModelForCausalLM.from_pretrained(two / "global_step_3/actor/huggingface")
    name = "model.layers.1.mlp.experts.gate_up_proj"
    shards = [load_file(two / f"global_step_3/actor/model_rank_{rank}.safetensors")[name] for rank in (0, 1)]
    assert torch.equal(exported.get_parameter(name), torch.cat(shards))


def test_an_agents_turns_are_replayed(lab, tmp_path):
    model = save_agent(tmp_path, "qwen3_moe", **EXPERTS)
    few = "trainer.total_training_steps=1", "data.val_max_samples=0"
    [metrics] = metrics_of(lab.run(*agent_settings(model, TOOLS, R3, *few)))
    assert metrics["training/num_turns/max"] > 2 and metrics["rollout/log_prob_gap_max"] < 1e-4


def test_lora_on_the_experts_trains_in_bfloat16(lab, settings):
    lora = "model.lora_rank=2", "model.target_parameters=[experts.gate_up_proj,experts.down_proj]"
    half = "actor.fsdp_config.dtype=bfloat16", "rollout.dtype=bfloat16", "trainer.total_training_steps=2"
    for metrics in metrics_of(lab.run(*settings, *lora, *half)):
        assert metrics["actor/grad_norm"] > 0 and metrics["rollout/log_prob_gap_mean"] < 0.05
