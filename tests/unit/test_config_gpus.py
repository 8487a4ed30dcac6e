"""What a config means on GPUs: deterministic mode, adapters, slots and the share of memory."""

import pytest

from tests.unit.test_config_rules import plan
from verl_ext.config import determinism
from verl_ext.config.checks import check_plan, missing_resources
from verl_ext.config.command_line import read_command_line
from verl_ext.config.loading import load_config
from verl_ext.core.errors import UserError
from verl_ext.run.exactness import run_conditions
from verl_ext.runtime.ray.preloading import worker_variables

EXACT = "trainer.deterministic=true"
POOLS = "experiment=dapo_7b_one_node", "cluster=two_pools"


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("rollout.top_p=0.9", "rollout.top_k=256"),
        ("rollout.val_kwargs.top_p=0.7 rollout.val_kwargs.temperature=1", "val_kwargs.top_k=256"),
        ("rollout.quantization=torchao", "quantization=torchao"),
        ("rollout.engine_kwargs.vllm.speculative_config.method=ngram", "speculative_config"),
        ("rollout.engine_kwargs.vllm.attention_backend=FLASHINFER", "attention_backend"),
    ],
)
def test_a_setting_that_depends_on_the_batch_is_refused_by_name(text, named):
    with pytest.raises(UserError, match=f"cannot hold.*{named}"):
        check_plan(plan(f"{EXACT} {text}", gpus=1))


@pytest.mark.parametrize(
    "text",
    [
        "rollout.name=torch rollout.top_p=0.9",
        "rollout.top_p=0.9 rollout.top_k=256 rollout.val_kwargs.top_p=0.7 rollout.quantization=fp8 model.lora_rank=8 "
        "rollout.tensor_model_parallel_size=2 rollout.engine_kwargs.vllm.attention_backend=TRITON_ATTN",
    ],
)
def test_other_settings_are_taken(text):
    assert check_plan(plan(f"{EXACT} {text}", gpus=2)) == []


def test_the_machine_must_allow_it_too(monkeypatch):
    exact = plan(EXACT, gpus=1)
    monkeypatch.setattr(determinism, "vllm_release", lambda: (0, 35))
    monkeypatch.setattr(determinism, "query_gpus", lambda _: ["7.5"])
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "0")
    with pytest.raises(UserError, match=r"(?s)Install vLLM 0\.36.*VLLM_BATCH_INVARIANT=0.*the GPU has 7\.5"):
        check_plan(exact)
    monkeypatch.setattr(determinism, "vllm_release", lambda: (0, 36))
    monkeypatch.setattr(determinism, "query_gpus", lambda _: ["9.0"])
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    assert check_plan(exact) == []


def test_learners_and_engines_get_the_same_fixed_nccl_algorithm():
    exact, seeded = plan(EXACT, gpus=2).cluster, plan(gpus=2).cluster
    for trains in (True, False):
        assert worker_variables(exact, 1, trains, contended=False)["NCCL_ALGO"] == "Ring"
        assert "NCCL_ALGO" not in worker_variables(seeded, 1, trains, contended=False)


def test_a_resume_records_how_vllm_splits_the_model():
    whole, split = (plan(f"rollout.tensor_model_parallel_size={size}", gpus=2) for size in (1, 2))
    before, after = (run_conditions(each.learner, each.rollout, machines=[]) for each in (whole, split))
    assert [name for name in before if before[name] != after[name]] == ["rollout.tensor_model_parallel_size"]


def test_data_parallel_ranks_get_merged_adapters_and_slots_of_their_own():
    replicas, ranks = (plan(f"model.lora_rank=8 rollout.data_parallel_size={size}", gpus=4) for size in (1, 4))
    assert not replicas.engine.model.merges_lora and check_plan(replicas) == []
    assert ranks.engine.model.merges_lora and ranks.engine.awaits_weights and "merged" in check_plan(ranks)[0]
    assert replicas.buffer.group_capacity == ranks.buffer.group_capacity == 4 * 1024 / 16


def test_a_missing_c_compiler_is_named(monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: name)
    monkeypatch.setenv("CC", "no-such-compiler")
    assert "C compiler" in missing_resources(plan(gpus=1), 1)
    monkeypatch.setenv("CC", "sh")
    assert missing_resources(plan(gpus=1), 1) is None


def test_a_pool_keeps_its_share_of_memory_beside_an_experiment_but_not_beside_a_key():
    def share(*overrides):
        return load_config(overrides)[0].rollout.gpu_memory_utilization

    assert share(*POOLS) == 0.85
    assert share("actor_rollout_ref.rollout.gpu_memory_utilization=0.7", *POOLS) == 0.7
    [(swept, _)] = read_command_line([*POOLS, "--multirun"])
    assert swept.rollout.gpu_memory_utilization == 0.85


def test_in_one_process_the_torch_engine_may_overlap_with_training_on_one_gpu():
    stale = f"{EXACT} trainer.runtime=local trainer.max_staleness=1"
    assert check_plan(plan(f"{stale} rollout.name=torch", gpus=1)) == []
    with pytest.raises(UserError, match="cannot happen on shared GPUs"):
        check_plan(plan(f"{stale} rollout.name=vllm", gpus=1))
