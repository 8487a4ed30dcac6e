"""Estimators and losses against verl 0.9.1's values, which tests/data/record_verl_methods.py records."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from tests.samples import sample, segment
from tests.unit.test_algorithms import flat, prepare
from verl_ext.algorithms.covariance import choose_tokens
from verl_ext.algorithms.sample import joined
from verl_ext.algorithms.stats import Stats
from verl_ext.config.loading import load_config
from verl_ext.config.schema import PolicyLoss
from verl_ext.core.episode import Reward
from verl_ext.core.errors import UserError

VERL = json.loads((Path(__file__).parents[1] / "data" / "verl-methods.json").read_text())
WEIGHTED = "algorithm.rollout_correction.rollout_is=token"


def alone(value):
    return [value]


def answers():
    samples = []
    for number, (group, score, style, baseline) in enumerate(zip(*VERL["answers"].values(), strict=True)):
        tokens = {name: flat([rows[number]]) for name, rows in VERL["tokens"].items()}
        episode = sample(number, group, score, segment([5], [6] * len(tokens["old"])))
        reward = Reward(score, {"score": score, "style": style})
        episode.summary = replace(episode.summary, sibling=number, reward=reward, baseline=baseline)
        episode |= {"old_log_probs": tokens["old"], "new": tokens["new"], "squared_mass": tokens["squared"]}
        samples.append(episode)
        episode["rollout_log_probs"] = tokens["old"] - tokens["weights"].log()
    return samples


@pytest.mark.parametrize("name", VERL["advantages"])
def test_advantages(name):
    parts = "algorithm.gdpo_reward_keys=[score,style]", "algorithm.gdpo_reward_weights=[1,0.5]"
    prepare(samples := answers(), f"algorithm.adv_estimator={name}", WEIGHTED, *parts)
    torch.testing.assert_close(joined(samples, "advantages"), flat(VERL["advantages"][name]), atol=1e-6, rtol=1e-6)


@pytest.mark.parametrize("name", VERL["losses"])
def test_losses_and_their_gradients(name):
    options = [f"actor.policy_loss.{key}={value}" for key, value in (VERL["options"] | {"loss_mode": name}).items()]
    algorithm = prepare(samples := answers(), WEIGHTED, *options)
    for episode in samples:
        episode["advantages"] = torch.full_like(episode["rewards"], episode.summary.reward.score - 0.5)
    aggregation, log_probs = algorithm.aggregation(samples, alone), joined(samples, "new").requires_grad_()
    if name.endswith("_cov"):  # by the live log-probs, as verl chooses
        choose_tokens(samples, "new", name, algorithm._settings.actor.policy_loss, alone)
        assert 0 < joined(samples, "chosen").sum() < len(log_probs)
    loss = algorithm.policy_loss(samples, log_probs, log_probs, aggregation=aggregation, stats=Stats())
    assert loss.item() == pytest.approx(VERL["losses"][name]["value"], rel=1e-6)
    expected = flat(VERL["losses"][name]["gradient"])
    torch.testing.assert_close(torch.autograd.grad(loss, log_probs)[0], expected, atol=1e-7, rtol=1e-6)


@pytest.mark.parametrize(("key", "sign"), [("tau_pos", 1), ("tau_neg", -1)])
def test_each_of_sapos_temperatures_acts_on_its_own_sign(key, sign):
    def gradient(*settings):
        algorithm = prepare(samples := answers(), "actor.policy_loss.loss_mode=sapo", *settings)
        aggregation, log_probs = algorithm.aggregation(samples, alone), joined(samples, "new").requires_grad_()
        loss = algorithm.policy_loss(samples, log_probs, log_probs, aggregation=aggregation, stats=Stats())
        return torch.autograd.grad(loss, log_probs)[0], joined(samples, "advantages")

    (plain, advantages), (steep, _) = gradient(), gradient(f"actor.{key}=5")
    assert set(advantages[plain != steep].sign().tolist()) == {sign}


def test_clip_cov_draws_its_share_from_the_range():
    prepare(samples := answers(), "algorithm.adv_estimator=remax")
    choose_tokens(samples, "new", "clip_cov", PolicyLoss(clip_cov_ratio=1, clip_cov_lb=0, clip_cov_ub=9), alone)
    eligible = joined(samples, "chosen")
    choose_tokens(samples, "new", "clip_cov", PolicyLoss(clip_cov_ratio=0.1, clip_cov_lb=0, clip_cov_ub=9), alone)
    assert eligible.sum() > 2 == joined(samples, "chosen").sum() == (eligible & joined(samples, "chosen")).sum()


def test_a_users_estimator_gets_the_lengths_and_extras_that_it_names():
    prepare(samples := answers(), custom=lambda rewards, lengths, extras: lengths + extras[0]["style"])
    assert [episode["advantages"][0] for episode in samples] == [5, 3, 6, 2.25, 4.25, 4.25, 2]


def loaded(*settings):
    return load_config(["experiment=quickstart", *settings])


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("model_engine=megatron", "not supported: the learner is FSDP2"),
        ("actor_rollout_ref.actor.qat.enable=true", "no quantisation-aware"),
        ("actor_rollout_ref.model.lora.rank=8", "lora_rank"),
        ("algorithm.adv_estimator=gdpo", "needs algorithm.gdpo_reward_keys"),
        ("distillation.enabled=true", "needs a teacher"),
        ("data.speculation.enable=true", r"Unknown key \S+ `--cfg job`"),
    ],
)
def test_what_is_not_there_is_refused_with_the_reason(setting, message):
    with pytest.raises(UserError, match=message):
        loaded(setting)


def test_verls_defaults_are_taken_and_noted():
    settings = [
        "model_engine=dp",
        "critic.fsdp.qat.mode=w4a16",
        "critic.optim.optimizer=AdamW",
        "data.image_key=images",
    ]
    _, notes = loaded(*settings, "critic.fsdp.dtype=bfloat16", "global_profiler.steps=[1]")
    assert "critic.fsdp.qat.mode, critic.fsdp.dtype" in str(notes) and "trainer.profile_steps" in str(notes)
