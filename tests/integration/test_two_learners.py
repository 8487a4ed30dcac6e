"""FSDP2 over gloo."""

import pytest
import torch
from safetensors.torch import load_file

from tests.commands import assert_identical
from tests.integration.test_resume import from_step
from tests.task import STATEFUL, metrics_of
from verl_ext.tracking.compare import is_reproducible_metric

THREE_STEPS = *STATEFUL, "trainer.total_training_steps=3", "trainer.save_freq=1", "actor.optim.lr=1e-4"
DEPEND_ON_RANKS = "training/inexact", "actor/experts/"  # the load counts a shared prefix once in each micro-batch


def assert_close(first, second):
    for ours, theirs in zip(metrics_of(first), metrics_of(second), strict=True):
        names = [name for name in ours if is_reproducible_metric(name) and not name.startswith(DEPEND_ON_RANKS)]
        assert {name: theirs[name] for name in names} == pytest.approx(
            {name: ours[name] for name in names}, rel=2e-3, abs=2e-5
        )
    weights = [
        load_file(next(run.glob("global_step_3/actor/huggingface/*model.safetensors"))) for run in (first, second)
    ]
    torch.testing.assert_close(*weights, atol=2e-5, rtol=0)


@pytest.mark.parametrize(
    "settings",
    [
        ("actor.ppo_max_token_len_per_gpu=45", "model.enable_gradient_checkpointing=true"),
        (
            "algorithm.adv_estimator=gae",
            "trainer.max_staleness=1",
            "algorithm.rollout_correction.rollout_is_batch_normalize=true",
        ),
        (
            "model.lora_rank=3",
            "ref.update_freq=0",
            "actor.policy_loss.loss_mode=gspo",
            "algorithm.filter_groups.metric=seq_final_reward",
        ),
        # One answer an update leaves a rank with nothing.
        (
            "rollout.n=1",
            "actor.ppo_mini_batch_size=1",
            "algorithm.adv_estimator=reinforce_plus_plus",
            "algorithm.filter_groups.enable=false",
        ),
        ("actor.fsdp_config.fsdp_size=1", "algorithm.adv_estimator=reinforce_plus_plus_baseline"),
        (
            "actor.ulysses_sequence_parallel_size=2",
            "algorithm.adv_estimator=gae",
            "algorithm.filter_groups.metric=seq_final_reward",
        ),
    ],
    ids=["uneven micro-batches", "critic and overlap", "lora", "idle rank", "replicas", "split sequences"],
)
def test_two_ranks_agree_with_one_and_each_resumes_the_others_checkpoint(lab, pair, settings):
    one, two = lab.run(*THREE_STEPS, *settings), pair.run(*THREE_STEPS, *settings)
    assert_close(one, two)
    assert_identical(two, pair.run(*THREE_STEPS, *settings, *from_step(two, 2)))
    if "trainer.max_staleness=1" in settings:
        assert_close(two, lab.run(*THREE_STEPS, *settings, *from_step(two, 2)))
        assert_close(one, pair.run(*THREE_STEPS, *settings, *from_step(one, 2)))


def test_two_ranks_repeat_bit_for_bit_in_bfloat16_with_float32_masters(pair):
    settings = (
        *THREE_STEPS,
        "actor.fsdp_config.dtype=bfloat16",
        "rollout.dtype=bfloat16",
        "trainer.total_training_steps=2",
    )
    run = pair.run(*settings)
    assert_identical(run, pair.run(*settings))
    assert 0 < metrics_of(run)[-1]["rollout/log_prob_gap_mean"] < 0.05
    assert {value.dtype for value in load_file(run / "global_step_2/actor/model_rank_1.safetensors").values()} == {
        torch.float32
    }
