"""Whole runs through real vLLM."""

import asyncio

import psutil
import pytest
import torch

import verl_ext
from tests.agents import TOOLS, agent_settings, dumped, said
from tests.commands import run, steps_done
from tests.families import QWEN3_5, save_family
from tests.family_trial import plain_model
from tests.lab import open_lab
from tests.task import metrics_of, task_settings
from tests.vllm.engines import buckets_of, gap, plan_for, request, started
from verl_ext.config.plan import Plan
from verl_ext.core.errors import UserError
from verl_ext.engines.vllm.options import engine_arguments
from verl_ext.models.layers import drop_towers
from verl_ext.processes.tree import is_alive

VLLM = "rollout.name=vllm", "rollout.kv_cache_gib=1"
TRAINING = "algorithm.filter_groups.metric=spread", "rollout.temperature=0.7", "actor.optim.lr=1e-3"


@pytest.fixture(scope="module")
def lab(ray_cluster, tmp_path_factory, model_folder):
    with open_lab(tmp_path_factory.mktemp("lab"), model_folder(), *VLLM, python=ray_cluster) as opened:
        yield opened


def newest_core():
    cores = [
        child for child in psutil.Process().children(recursive=True) if is_alive(child) and "EngineCor" in child.name()
    ]
    return max(cores, key=psutil.Process.create_time)


def assert_it_followed(run_dir, count):
    steps = metrics_of(run_dir)[1:]
    assert len(steps) == count and all(row["actor/grad_norm"] > 0 for row in steps)
    assert all(row["rollout/log_prob_gap_max"] < 1e-3 and row["queue/live_keys"] == 0 for row in steps)
    assert all(0 < row["perf/kv_cache_peak_share"] < 1 and row["perf/preemptions"] == 0 for row in steps)


def test_vllm_follows_every_update_and_serves_the_export(lab, tmp_path):
    path = save_family(tmp_path, "gemma3_wrapper")
    assert_it_followed(run_dir := lab.run(f"model.path={path}", *TRAINING, "trainer.total_training_steps=3"), 3)
    exported = str(run_dir / "global_step_3/actor/huggingface")
    with started(plan_for(exported, kv_cache_gib=0.1).replace(awaits_weights=False)) as (engine, call):
        answer = call(engine.generate(request()))
    assert gap(plain_model(exported), answer) < 1e-3 < 0.01 < gap(plain_model(tmp_path), answer)


@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral"])
def test_experts_and_truncated_sampling_leave_no_gap(lab, tmp_path, family):
    truncated = "rollout.top_p=0.5", "rollout.top_k=40", "trainer.total_training_steps=3"
    assert_it_followed(run_dir := lab.run(f"model.path={save_family(tmp_path, family)}", *TRAINING, *truncated), 3)
    assert all(1 < row["rollout/sampling_mask_size_mean"] < 40 for row in metrics_of(run_dir)[1:])


def test_vllm_takes_qwen3_5_as_published_in_bfloat16(lab, tmp_path):
    """Its CPU kernel needs the published heads' size. Without bfloat16 instructions, only the loader is tried."""
    text = QWEN3_5 | {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
    path, can_generate = (
        save_family(tmp_path, "qwen3_5_wrapper", text_config=text),
        torch.cpu._is_avx512_bf16_supported(),
    )
    with pytest.raises(UserError, match="bfloat16 only"):
        engine_arguments(plan_for(path))
    exported = path
    if can_generate:
        run_dir = lab.run(f"model.path={path}", *TRAINING, "rollout.dtype=bfloat16", "trainer.total_training_steps=3")
        assert all(row["rollout/log_prob_gap_mean"] < 0.03 for row in metrics_of(run_dir)[1:])
        exported = str(run_dir / "global_step_3/actor/huggingface")
    with started(plan_for(exported, kv_cache_gib=0.1, dtype="bfloat16").replace(awaits_weights=False)) as (
        engine,
        call,
    ):
        drop_towers(model := plain_model(exported))
        if can_generate:
            answer = call(engine.generate(request()))
            assert gap(model, answer) < 0.1 < 0.3 < gap(plain_model(path), answer)
        call(
            engine.load_weights(buckets_of(model.named_parameters()))
        )  # which raises if a layer of vLLM's gets nothing


def test_vllm_follows_agents_and_stops_at_strings(lab, agent_model):
    stop = "rollout.stop=['8']", "rollout.multi_turn.max_turn_tokens=24"
    run_dir = lab.run(*agent_settings(agent_model, TOOLS, *stop, "data.max_response_length=600", "actor.optim.lr=1e-3"))
    assert_it_followed(run_dir, 2)
    texts = [turn["text"] for turn in said(dumped(run_dir), "assistant")]
    assert (
        said(dumped(run_dir), "tool")
        and any("8" in text for text in texts)
        and not any("8" in text[:-1] for text in texts)
    )


def test_partial_rollouts_go_on_in_vllm_with_tools_and_masks(lab, agent_model):
    partial = "trainer.schedule=partial", "trainer.max_staleness=2", "rollout.partial_tokens=3", "actor.optim.lr=0"
    sampling = "rollout.top_k=200", "rollout.multi_turn.max_turn_tokens=8", "rollout.n=2", "data.train_batch_size=2"
    run_dir = lab.run(*agent_settings(agent_model, TOOLS, *partial, *sampling, "trainer.total_training_steps=4"))
    assert any(len(set(line["versions"])) > 1 for line in dumped(run_dir)) and said(dumped(run_dir), "tool")
    steps = metrics_of(run_dir)[1:]
    assert all(row["rollout/log_prob_gap_max"] < 1e-3 and not row["sampling/tokens_wasted"] for row in steps)


def test_merged_adapters_are_broadcast_and_a_killed_core_is_replaced(lab, tmp_path):
    async def kill_the_core(_, run_dir):
        while steps_done(run_dir) < 1:
            await asyncio.sleep(0.005)
        newest_core().kill()

    settings = *TRAINING, f"model.path={save_family(tmp_path, 'qwen3_moe')}", "trainer.total_training_steps=4"
    lora = "model.lora_rank=4", "model.target_parameters=[experts.gate_up_proj]", "actor.optim.lr=1e-2"
    before = lab.workers.replicas.workers
    assert_it_followed(lab.run(*settings, *lora, "trainer.weight_transfer=broadcast", meanwhile=kill_the_core), 4)
    assert lab.workers.replicas.workers != before


def test_where_the_device_is_shared_a_killed_core_restarts_all_workers(
    ray_cluster, model_folder, tmp_path, monkeypatch
):
    stock, cores = Plan.trainer.func, []
    monkeypatch.setattr(Plan, "trainer", property(lambda plan: stock(plan).replace(shares_gpus=True)))

    def kill_once(metrics):
        if metrics["step"] == 2 and not cores:
            cores.append(newest_core())
            cores[0].kill()

    settings = *VLLM, *TRAINING, "trainer.total_training_steps=3", "trainer.save_freq=1"
    result = verl_ext.train(*task_settings(tmp_path, model_folder(), tmp_path / "run", *settings), on_step=kill_once)
    assert_it_followed(result.run_dir, 3)
    assert "engine core died. Restart 1 of 3" in (result.run_dir / "warnings.jsonl").read_text()


def test_the_doctor_passes_vllm_with_lora(model_folder, tmp_path):
    settings = [f"model.path={model_folder()}", "model.lora_rank=8", *VLLM]
    settings = [f"actor_rollout_ref.{setting}" for setting in settings] + [
        f"trainer.default_local_dir={tmp_path}",
        "data.max_prompt_length=64",
    ]
    assert run(["doctor", *settings], tmp_path / "log", module="verl_ext").count("ok    ") == 9
