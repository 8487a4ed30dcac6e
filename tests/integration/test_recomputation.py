"""Recomputing only some layers."""

import pytest
import torch

from tests.families import save_family
from tests.integration.test_router_replay import gradients_of
from tests.integration.test_several_ranks import SETTINGS, uneven_batch
from tests.plans import tiny_plan
from tests.pretend import fused_attention, lone_rank, on_gpu_kernels, trusting_probes
from tests.samples import sequence
from verl_ext.config.memory import layer_activations
from verl_ext.learner.building import build_policy
from verl_ext.learner.learner import Learner
from verl_ext.learner.ranks import Ranks
from verl_ext.models.layers import decoder_of


def learner_keeping(path, kept_layers, *settings):
    chosen = tiny_plan(path, *SETTINGS, "model.enable_gradient_checkpointing=true", *settings).learner
    learner, calls = Learner(chosen.replace(kept_layers=kept_layers), Ranks(chosen.mesh), 10), []
    for number, block in enumerate(decoder_of(learner.policy.network.model).layers):
        block.input_layernorm.register_forward_hook(lambda *_, number=number: calls.append(number))
    _, gradients = gradients_of(learner, uneven_batch())
    return gradients, [calls.count(number) // learner.policy.passes for number in sorted(set(calls))]


def test_the_last_layers_run_once_and_the_gradient_stays(tmp_path):
    path = save_family(tmp_path, "gemma4_text")  # whose later layers use earlier ones' keys
    (expected, all_twice), (found, some_once) = (learner_keeping(path, kept) for kept in (0, 3))
    assert (all_twice, some_once) == ([2, 2, 2, 2], [2, 1, 1, 1])
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert learner_keeping(path, 3, "model.use_remove_padding=false")[1] == all_twice


@pytest.mark.parametrize("family", ["olmo2", "phi3", "gpt2", "gemma3_text", "gemma4_moe", "gpt_oss", "deepseek_v3"])
def test_a_familys_layers_save_no_more_than_the_margin_allows(tmp_path, family):
    plan = tiny_plan(save_family(tmp_path, family), "actor.fsdp_config.dtype=bfloat16")
    with lone_rank(plan.learner.mesh) as ranks, on_gpu_kernels(), fused_attention(), trusting_probes():
        network = build_policy(plan.learner, ranks)

        def saved_bytes(tokens):
            storages = {}

            def keep(tensor):
                storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
                return tensor

            with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
                scores = network([sequence([5] * tokens, [6])])
            scores.main.sum().backward()
            return sum(storages.values())

        per_token = (saved_bytes(192) - saved_bytes(64)) / 128
    estimate = network.shape.layers * layer_activations(plan, network.shape) / plan.tokens_per_pass
    assert 0.5 < per_token / estimate < 1.5
