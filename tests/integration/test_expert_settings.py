"""The settings for experts, with the published presets and models of their sizes."""

import pytest
from transformers import AutoConfig

from tests.families import save_family
from tests.plans import spell
from tests.published_sizes import QWEN3_235B, plan_and_shape
from tests.task import task_settings
from tests.traces import on_gpus_of
from verl_ext.config.checks import check_plan
from verl_ext.config.experts import expert_keys_in_use, expert_notes, expert_ranks
from verl_ext.config.loading import load_config
from verl_ext.config.memory import estimate_memory
from verl_ext.config.memory_advice import memory_problem
from verl_ext.config.plan import make_plan
from verl_ext.core.errors import UserError
from verl_ext.core.shape import Sizes
from verl_ext.models.checkpoint_layout import empty_model
from verl_ext.models.preflight import check_experts
from verl_ext.models.shape import shape_of
from verl_ext.run.preparation import Preparation


@pytest.fixture(scope="module")
def shapes():
    return {preset: plan_and_shape(preset)[1] for preset in ("qwen3_30b_one_node", "qwen3_one_gpu")}


def plan_of(*settings, preset="qwen3_30b_one_node"):
    return make_plan(load_config([f"experiment={preset}", *spell(settings)])[0], gpus_per_node=8)


@pytest.mark.parametrize(
    ("settings", "size"),
    [
        ((), 8),
        (("trainer.nnodes=4",), 8),
        (("trainer.nnodes=32",), 8),  # more ranks than experts
        (("trainer.nnodes=3",), 8),  # the busiest of them runs 18 experts, for an even 16
        (("trainer.nnodes=7",), 8),
        (("trainer.nnodes=5",), 8),
        (("actor.fsdp_config.fsdp_size=4",), 4),
        (("actor.ppo_max_token_len_per_gpu=32768",), 1),  # the tokens would outweigh the weights
        (("model.lora_rank=8", "model.target_parameters=[experts.down_proj]"), 1),
        (("trainer.device=cpu", "trainer.num_learners=8"), 1),
        (("trainer.nnodes=4", "actor.expert_parallel_size=32"), 32),
    ],
)
def test_auto_divides_the_experts_within_a_node_if_that_sends_less(shapes, settings, size):
    assert expert_ranks(plan_of(*settings), shapes["qwen3_30b_one_node"]) == size
    assert expert_ranks(plan_of(*settings), shapes["qwen3_one_gpu"]) == 1


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (("actor.expert_parallel_size=3",), r"does not divide the 8 learner.*\[1, 2, 4, 8\]"),
        (("actor.expert_parallel_size=2", "model.lora_rank=8", "model.target_parameters=[down_proj]"), "LoRA on"),
        (("rollout.enable_prefix_caching=false",), "only with .*enable_prefix_caching=true"),
        (("trainer.device=cpu", "rollout.name=vllm"), "on CPU, vLLM does not return its routing"),
        (("ref.router_replay.mode=R2",), "routes by its own scores"),
    ],
)
def test_what_cannot_work_is_refused_with_its_fix(settings, message):
    with pytest.raises(UserError, match=message):
        check_plan(plan_of(*settings))


@pytest.mark.parametrize(
    ("family", "config", "setting", "message"),
    [
        ("qwen3_moe", {"num_experts": 4}, "actor.expert_parallel_size=8", "more than the 4 experts"),
        ("glm4_moe", {"n_routed_experts": 4}, "actor.router_aux_loss_coef=0.1", "no auxiliary loss"),
        ("llama4_text", {"num_local_experts": 2, "intermediate_size_mlp": 8}, "actor.expert_parallel_size=2", "common"),
    ],
)
def test_what_a_model_does_not_allow_is_refused_before_it_loads(family, config, setting, message):
    plan = plan_of(setting)
    with pytest.raises(UserError, match=message):
        check_experts(
            empty_model(AutoConfig.for_model(family, num_hidden_layers=2, **config)),
            plan.config.actor,
            expert_keys_in_use(plan),
        )


def test_notes_say_what_does_nothing_and_what_is_probably_missing(shapes):
    experts, dense = shapes.values()
    assert not list(expert_notes(plan_of(), experts))
    [note] = expert_notes(plan_of("actor.router_aux_loss_coef=0.1"), dense)
    assert "no experts" in note and "router_replay.mode" in note and "router_aux_loss_coef" in note
    assert "between the 4 updates" in next(expert_notes(plan_of("actor.router_replay.mode=disabled"), experts))


@pytest.mark.parametrize(
    ("size_key", "engine"),
    [("veomni.expert_parallel_size", "veomni"), ("megatron.expert_model_parallel_size", "megatron")],
)
def test_verls_spellings_are_taken(size_key, engine):
    keys = f"actor.{size_key}=4", f"actor.{engine}.router_replay.mode=R3", "rollout.enable_rollout_routing_replay=true"
    config, notes = load_config(["experiment=dapo_32b", *spell(keys)], "verl")
    assert (config.actor.expert_parallel_size, config.actor.router_replay.mode) == (4, "R3")
    assert not any("replay" in note for note in notes)
    assert any("no effect without" in note for note in load_config(["experiment=dapo_32b", *spell(keys[2:])])[1])


def test_only_as_many_layers_are_recomputed_as_the_gpu_needs(shapes):
    def kept(gib, *settings):
        with on_gpus_of(gib):
            memory = estimate_memory(plan_of(*settings, preset="qwen3_one_gpu"), Sizes(shapes["qwen3_one_gpu"]))
        assert not memory.kept_layers or memory.training_peak < 0.85 * memory.capacity
        return memory.kept_layers

    assert 0 == kept(40) < kept(80) < kept(141) == 28 == kept(80, "actor.ppo_max_token_len_per_gpu=4096")
    assert kept(141, "model.enable_gradient_checkpointing=true") == kept(141, "model.use_remove_padding=false") == 0
    assert kept(141, "rollout.agent.function=agent.py:play") == 0


def test_the_estimate_counts_adapters_on_the_experts(shapes):
    sizes, on_experts = (
        Sizes(shapes["qwen3_30b_one_node"]),
        "model.target_parameters=[experts.gate_up_proj,experts.down_proj]",
    )
    without, with_them = (estimate_memory(plan_of("model.lora_rank=32", *more), sizes) for more in ((), (on_experts,)))
    assert with_them.learner_state - without.learner_state == 48 * 128 * 6400 * 32 * 16 / 8


def test_the_advice_for_a_235b_model_fits():
    sizes, nodes = Sizes(shape_of(empty_model(AutoConfig.for_model(**QWEN3_235B)))), "trainer.nnodes=16"
    with on_gpus_of(80):
        advice = memory_problem(plan_of(nodes, preset="qwen3_30b_four_nodes"), sizes).partition("It would fit with ")[2]
        assert "tensor_model_parallel_size=8" in advice and "nnodes" not in advice
        assert not memory_problem(
            plan_of(nodes, *advice.removesuffix(".").split(), preset="qwen3_30b_four_nodes"), sizes
        )


def test_a_run_gives_its_learners_what_follows_from_the_models_sizes(tmp_path):
    gpus = "trainer.n_gpus_per_node=4", "rollout.name=torch", "actor.ppo_max_token_len_per_gpu=48"
    model = save_family(tmp_path / "model", "qwen3_moe")
    run = Preparation(load_config(task_settings(tmp_path, model, tmp_path / "run", *gpus))[0], gpus_per_node=4)
    with on_gpus_of(80):
        run.read_inputs()
    assert (run.learner.mesh.expert_ranks, run.learner.kept_layers) == (4, 2)
