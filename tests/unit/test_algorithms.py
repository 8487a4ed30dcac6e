"""The maths, against what verl 0.9.1 computes in float64 (tests/data/verl-values.json) and against hand figures."""

import json
import math
from pathlib import Path

import pytest
import torch

from tests.plans import tiny_plan
from verl_ext.algorithms import advantages
from verl_ext.algorithms.correction import accepted_tokens, importance_weights
from verl_ext.algorithms.estimation import Correction, add_advantages, add_mask, add_rewards
from verl_ext.algorithms.kl import kl_estimate, next_kl_coefficient
from verl_ext.algorithms.losses import Aggregation
from verl_ext.algorithms.objective import PolicyObjective, critic_objective
from verl_ext.algorithms.sample import Sample, joined
from verl_ext.algorithms.stats import Stats
from verl_ext.config.correction import Rejection
from verl_ext.config.schema import KlControl, Optim
from verl_ext.core.errors import UserError
from verl_ext.core.records import Tag
from verl_ext.learner.learning_rate import learning_rate
from verl_ext.learner.ranks import Ranks

VERL = json.loads((Path(__file__).parents[1] / "data" / "verl-values.json").read_text())
INPUTS = VERL["inputs"]


def flat(rows):
    return torch.tensor([value for row in rows for value in row], dtype=torch.float64)


def close(actual, expected):
    torch.testing.assert_close(actual.detach(), torch.as_tensor(expected, dtype=torch.float64), atol=1e-7, rtol=1e-7)


def prepared(*settings, custom=None):
    plan, samples = tiny_plan("none", "algorithm.gamma=0.9", "algorithm.lam=0.95", *settings), []
    names = {"old_log_probs": "old_log_prob", "rollout_log_probs": "ref_log_prob", "ref_log_probs": "ref_log_prob"}
    for index, old in enumerate(INPUTS["old_log_prob"]):
        tag = Tag(
            key=str(index),
            draw=INPUTS["group"][index],
            score=INPUTS["score"][index],
            prompt_length=1,
            response_length=len(old),
        )
        columns = {ours: flat([INPUTS[theirs][index]]) for ours, theirs in (names | {"values": "old_value"}).items()}
        samples.append(sample := Sample(tag, {"prompt": torch.zeros(1), "response": torch.zeros(len(old)), **columns}))
        add_mask(sample, plan, Correction(plan), Stats())
        add_rewards(sample, plan, 0.1, Stats())
    add_advantages(samples, [sample.tag for sample in samples], plan, Ranks(plan), custom)
    return plan, samples


def loss_and_gradient(*settings, entropy=None, mean_weight=1.0):
    plan, samples = prepared(*settings)
    log_probs = flat(INPUTS["log_prob"]).requires_grad_()
    aggregation = Aggregation(plan.config.actor.loss_agg_mode, len(log_probs), len(samples), 6)
    entropy = torch.zeros_like(log_probs) if entropy is None else entropy
    objective = PolicyObjective(plan, Correction(plan), None)
    loss = objective(samples, log_probs, entropy, aggregation=aggregation, mean_weight=mean_weight, stats=Stats())
    return loss, torch.autograd.grad(loss, log_probs)[0]


@pytest.mark.parametrize("name", VERL["advantages"])
def test_advantages_match_verl(name):
    std = f"algorithm.norm_adv_by_std_in_grpo={name != 'grpo_no_std'}"
    _, samples = prepared(f"algorithm.adv_estimator={name.removesuffix('_no_std')}", std)
    close(joined(samples, "advantages"), flat(VERL["advantages"][name]))


@pytest.mark.parametrize("case", VERL["policy_losses"], ids=lambda case: f"{case['loss_mode']}-{case['loss_agg_mode']}")
def test_policy_losses_match_verl_in_value_and_gradient(case):
    settings = f"actor.policy_loss.loss_mode={case['loss_mode']}", f"actor.loss_agg_mode={case['loss_agg_mode']}"
    loss, gradient = loss_and_gradient(*settings)
    close(loss, case["loss"])
    close(gradient, flat(case["grad_log_prob"]))


@pytest.mark.parametrize("estimator", VERL["kl"])
def test_kl_estimators_match_verl_in_value_and_gradient(estimator):
    log_probs = flat(INPUTS["log_prob"]).requires_grad_()
    value = kl_estimate(log_probs, flat(INPUTS["ref_log_prob"]), estimator)
    close(value, flat(VERL["kl"][estimator]["value"]))
    close(torch.autograd.grad(value.sum(), log_probs)[0], flat(VERL["kl"][estimator]["grad_of_sum"]))


def test_returns_and_the_value_loss_match_verl():
    _, samples = prepared("algorithm.adv_estimator=gae")
    close(joined(samples, "returns"), flat(VERL["gae_returns"]))
    aggregation = Aggregation("token-mean", 34, 9, 6)
    close(
        critic_objective(samples, flat(INPUTS["value"]), clip=0.5, aggregation=aggregation, stats=Stats()),
        VERL["value_loss"],
    )


def test_the_kl_and_entropy_terms_and_the_token_sum():
    base, _ = loss_and_gradient()
    with_kl, _ = loss_and_gradient("actor.use_kl_loss=true", "actor.kl_loss_coef=0.5")
    close(with_kl - base, 0.5 * flat(VERL["kl"]["k3"]["value"]).mean())
    close(loss_and_gradient("actor.entropy_coeff=0.1", entropy=torch.full((34,), 2.0).double())[0] - base, -0.2)
    close(loss_and_gradient("actor.loss_agg_mode=token-sum")[0], base.detach() * 34)


def test_kl_in_the_reward_is_paid_by_each_token_and_the_score_sits_on_the_last():
    _, samples = prepared("algorithm.use_kl_in_reward=true")
    close(samples[4]["rewards"], [-0.1 * (-1.6 + 1.637), 0.25 - 0.1 * (-3.929 + 3.981)])


def test_importance_weights_scale_each_tokens_gradient():
    weights = (flat(INPUTS["old_log_prob"]) - flat(INPUTS["ref_log_prob"])).exp().clamp(max=1.2)
    settings = "algorithm.rollout_correction.rollout_is=token", "algorithm.rollout_correction.rollout_is_threshold=1.2"
    close(loss_and_gradient(*settings, mean_weight=2.0)[1], loss_and_gradient()[1] * weights / 2)


def test_bypass_mode_takes_the_engines_log_probs_as_the_old_policy():
    bypass = "algorithm.rollout_correction.bypass_mode=true", "algorithm.rollout_correction.rollout_is=token"
    ratio, advantage = (flat(INPUTS["log_prob"]) - flat(INPUTS["ref_log_prob"])).exp(), flat(VERL["advantages"]["grpo"])
    unclipped = (ratio > 0.8) & (ratio < 1.28)
    close(loss_and_gradient(*bypass)[1][unclipped], (-advantage * ratio / 34)[unclipped])
    close(
        loss_and_gradient(*bypass, "algorithm.rollout_correction.loss_type=reinforce")[1],
        -advantage * ratio.clamp(max=2) / 34,
    )


def test_weights_and_rejection_by_hand():
    z = torch.tensor([0.5, 1.0, 3.0]).double().log()
    close(importance_weights(z, "token", None, 2), [0.5, 1, 2])
    close(importance_weights(z, "token", 0.8, 2), [0, 1, 0])
    close(importance_weights(z, "sequence", None, 2), [1.5] * 3)
    assert accepted_tokens(z, [Rejection("token", "k1", math.log(0.4), math.log(2.5))], None).tolist() == [
        True,
        True,
        False,
    ]
    assert accepted_tokens(z, [Rejection("seq_mean", "k2", -math.inf, 0.3)], None).all()
    assert not accepted_tokens(z, [Rejection("seq_max", "k2", -math.inf, 0.3)], None).any()
    assert not accepted_tokens(z, [], veto=0.6).any()


def test_rejected_tokens_get_no_gradient():
    rejection = (
        "algorithm.rollout_correction.rollout_rs=token_k2",
        "algorithm.rollout_correction.rollout_rs_threshold=0.05",
    )
    kept = (flat(INPUTS["old_log_prob"]) - flat(INPUTS["ref_log_prob"])) ** 2 / 2 <= 0.05
    close(loss_and_gradient(*rejection)[1], loss_and_gradient()[1] * kept)


def test_flat_groups_get_exactly_zero_and_a_lone_answer_keeps_its_reward():
    nearly_flat = torch.tensor([0.1 + 0.2, 0.3, 0.3], dtype=torch.float64)
    assert not advantages.grpo(nearly_flat).any() and not advantages.rloo(nearly_flat).any()
    assert advantages.grpo(torch.tensor([2.0])) == pytest.approx(2, rel=1e-5)
    assert advantages.rloo(torch.tensor([2.0])) == 2


def test_a_users_estimator_is_called_for_each_group_and_checked():
    _, samples = prepared(custom=lambda rewards: rewards - rewards.max())
    assert [sample["advantages"][0] for sample in samples] == [0, -2, 0, -2.5, -0.75, 0, -1, 0, 0]
    with pytest.raises(UserError, match="one finite number an answer"):
        prepared(custom=lambda rewards: rewards.sum())


def test_the_adaptive_controller_moves_towards_its_target():
    control = KlControl(type="adaptive", target_kl=0.1, horizon=1000)
    assert [next_kl_coefficient(2, control, kl, 100) for kl in (0.11, 5, 0)] == pytest.approx([2.02, 2.04, 1.96])
    assert next_kl_coefficient(2, KlControl(), 5, 100) == 2


def test_schedules():
    assert [learning_rate(Optim(lr=1, lr_warmup_steps=2), step, None) for step in (1, 2, 3)] == [0.5, 1, 1]
    cosine = Optim(lr=1, lr_warmup_steps_ratio=0.2, lr_scheduler_type="cosine", min_lr_ratio=0.2)
    assert [learning_rate(cosine, step, 10) for step in (1, 3, 7)] == pytest.approx([0.5, 1, 0.6])
