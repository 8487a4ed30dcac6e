"""Our settings, as vLLM's arguments and environment variables."""

import asyncio
import os

import pytest
from vllm import AsyncEngineArgs, envs

from tests.families import save_family
from tests.tiny import save_tiny
from tests.vllm.engines import (
    plan_for,
)
from verl_ext.config.checks import check_plan
from verl_ext.config.loading import load_config
from verl_ext.config.plan import make_plan
from verl_ext.core.errors import UserError
from verl_ext.engines.vllm.engine import VllmEngine
from verl_ext.engines.vllm.options import (
    engine_arguments,
    environment,
)


def test_gpu_options_are_vllms(tmp_path):
    plan = plan_for(save_tiny(tmp_path), gpus=2, tensor_model_parallel_size=2, engine_kwargs={"vllm": {"seed": 5}})
    arguments = AsyncEngineArgs(**engine_arguments(plan))
    assert (arguments.enable_sleep_mode, arguments.distributed_executor_backend, arguments.seed) == (True, "mp", 5)
    assert arguments.enable_chunked_prefill and arguments.max_num_batched_tokens == 64
    whole = engine_arguments(plan_for(str(tmp_path), gpus=1, enable_chunked_prefill=False))
    assert not whole["enable_chunked_prefill"] and whole["max_num_batched_tokens"] == plan.model.max_length
    for each in (plan, plan_for(str(tmp_path))):
        assert {name for name in environment(each, 2) if name.startswith("VLLM_")} <= set(envs.environment_variables)


def test_batch_invariance_is_on_if_either_the_run_or_the_environment_asks(model_folder, monkeypatch):
    plan = plan_for(model_folder(), gpus=1)
    for users, deterministic, expected in ((None, False, None), (None, True, "1"), ("1", False, "1")):
        monkeypatch.setattr(os, "environ", {"VLLM_BATCH_INVARIANT": users} if users else {})
        variables = os.environ | environment(plan.replace(deterministic=deterministic), 2)
        assert variables.get("VLLM_BATCH_INVARIANT") == expected
        assert variables["VLLM_LOGGING_LEVEL"] == "WARNING"


def test_a_node_whose_vllm_is_too_old_refuses_deterministic_mode(model_folder):
    with pytest.raises(UserError, match=r"in vLLM 0\.32"):
        asyncio.run(VllmEngine.start(plan_for(model_folder(), gpus=1).replace(deterministic=True), threads=1))


def test_vllm_chooses_the_slots_unless_the_user_has_or_each_needs_a_recurrent_state(model_folder, tmp_path):
    def slots(path, chosen=None):
        return engine_arguments(plan_for(path, gpus=1, max_num_seqs=chosen))["max_num_seqs"]

    recurrent = save_family(tmp_path, "qwen3_5_text")
    assert [slots(model_folder()), slots(model_folder(), 7), slots(recurrent), slots(recurrent, 7)] == [None, 7, 256, 7]
    assert AsyncEngineArgs.max_num_seqs is None


def test_quantisation_and_expert_parallelism_reach_vllm(model_folder):
    chosen = {"tensor_model_parallel_size": 2, "data_parallel_size": 2, "expert_parallel_size": 4}
    plan = plan_for(model_folder(), gpus=4, quantization="fp8", **chosen)
    arguments = AsyncEngineArgs(**engine_arguments(plan))
    assert (arguments.quantization, arguments.data_parallel_size, arguments.enable_expert_parallel) == ("fp8", 2, True)


def test_speculation_reaches_vllm_on_gpus_with_real_weights_and_is_refused_on_cpu(model_folder):
    drafts = {"method": "ngram", "num_speculative_tokens": 3}
    settings = (
        "actor_rollout_ref.rollout.name=vllm",
        {"actor_rollout_ref.rollout.engine_kwargs.vllm": {"speculative_config": drafts}},
    )
    config, _ = load_config([f"actor_rollout_ref.model.path={model_folder()}", "data=addition", *settings])
    arguments = AsyncEngineArgs(**engine_arguments(make_plan(config, 1).engine))
    assert (arguments.speculative_config, arguments.load_format) == (drafts, "auto")
    with pytest.raises(UserError, match="wrong log-probs"):
        check_plan(make_plan(config, 0))


def test_cuda_graphs_and_sleep_can_be_turned_off(model_folder):
    def options(**rollout):
        arguments = engine_arguments(plan_for(model_folder(), gpus=1, **rollout))
        return arguments["enforce_eager"], arguments["enable_sleep_mode"]

    assert options() == (False, True)
    assert options(enforce_eager=True) == (True, True)
    assert options(free_cache_engine=False) == (False, False)
