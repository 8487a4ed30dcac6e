"""Sampling-mask replay: what the engine records, what the learner makes of it, and whole runs."""

import shutil

import numpy as np
import pytest
import torch

from tests.agents import TOOLS, agent_settings, dumped
from tests.commands import assert_identical
from tests.integration.test_learner import build, gradients  # noqa: F401
from tests.integration.test_methods import LOSS, SPREAD, load, taught_by
from tests.integration.test_torch_engine import complete, requests
from tests.plans import tiny_plan
from tests.samples import masked_samples, update
from tests.task import metrics_of
from tests.tiny import tiny_model
from verl_ext.core.columns import SAMPLING_MASK, concatenate
from verl_ext.core.errors import UserError
from verl_ext.core.sampling import Sampling
from verl_ext.engines.torch.drafting import Drafter
from verl_ext.engines.torch.model import TorchModel
from verl_ext.engines.torch.token_choice import choose_tokens
from verl_ext.kernels.cpu.kernels import CpuKernels

TRUNCATED = SPREAD, "rollout.top_p=0.5", "rollout.top_k=40", "trainer.val_before_train=false"


def rows_of(masks):
    return [row.tolist() for row in np.split(masks.values, masks.offsets[1:-1])]


def plain_rows(model, sample, temperature=0.7):
    """Return the log-probs over the vocabulary, the same after a masked softmax, and the sampled tokens."""
    logits = torch.cat([model(torch.from_numpy(s.inputs)[None]).logits[0, s.predictors] for s in sample.sequences])
    kept = torch.zeros_like(logits, dtype=torch.bool)
    for row, ids in zip(kept, rows_of(sample.columns[SAMPLING_MASK]), strict=True):
        row[ids] = True
    masked = (logits / temperature).masked_fill(~kept, -torch.inf).log_softmax(-1)
    targets = torch.from_numpy(np.concatenate([sequence.targets for sequence in sample.sequences])).long()
    return (logits / temperature).log_softmax(-1), masked, (torch.arange(len(targets)), targets)


def assert_same_gradients(actual, model):
    torch.testing.assert_close(actual, {name: p.grad for name, p in model.named_parameters()}, atol=2e-6, rtol=1e-3)


@pytest.mark.parametrize(
    ("options", "kept"),
    [({"top_k": 2}, [1, 3]), ({"top_p": 0.8}, [1, 2, 3]), ({"top_p": 0.3}, [1]), ({"min_p": 0.6}, [1, 3])],
)
def test_the_mask_is_the_set_that_the_token_was_drawn_from(options, kept):
    probabilities, sampling = torch.tensor([0.1, 0.4, 0.2, 0.3]), Sampling(max_tokens=1, records_mask=True, **options)
    for token, log_prob, mask in choose_tokens(probabilities.log()[None], [0, 0], [0.01, 0.99], sampling):
        assert mask.tolist() == kept
        assert log_prob == pytest.approx((probabilities[token] / probabilities[kept].sum()).log().item())


@pytest.mark.parametrize("setting", ["rollout.top_p=0.99", "rollout.min_p=1e-9"])
def test_a_flat_distribution_gives_a_bounded_mask_that_is_still_the_true_one(setting):
    plan = tiny_plan("model", setting, "rollout.val_kwargs.top_p=0.99")
    choices = choose_tokens(
        torch.zeros(1, 50_000), [0] * 9, np.linspace(0, 1, 9).tolist(), plan.rollout.training.sampling
    )
    for token, log_prob, mask in choices:
        assert 500 < len(mask) <= 512 and token in mask and log_prob == pytest.approx(-np.log(len(mask)))
    assert plan.rollout.validation.sampling.top_k == -1 and not plan.rollout.validation.sampling.records_mask


@torch.no_grad()
def test_drafts_change_no_mask(model_folder):
    engine = TorchModel(tiny_plan(model_folder()).engine)
    batch = requests(1, 3, Sampling(max_tokens=30, temperature=0.2, top_p=0.9, top_k=5, records_mask=True))

    def run(drafter):
        engine.batcher.drafter = drafter
        answers = complete(engine, batch).items()
        return {name: (done.tokens, done.log_probs, rows_of(done.columns[SAMPLING_MASK])) for name, done in answers}

    expected, drafter, passes = run(None), Drafter(overhead_rows=20), []
    run(drafter)  # from which it learns the answers
    engine._model.get_input_embeddings().register_forward_hook(lambda *_: passes.append(1))
    assert run(drafter) == expected and len(passes) < 30
    assert all(
        token in mask for tokens, _, masks in expected.values() for token, mask in zip(tokens, masks, strict=True)
    )


@pytest.mark.parametrize("path", ["tree", "padded", "full logits"])
def test_values_and_gradients_are_those_of_a_plain_masked_softmax(build, model_folder, monkeypatch, path):  # noqa: F811
    """The policy's ratio is taken within the masks, and its entropy and its KL over the whole vocabulary."""
    monkeypatch.setattr(CpuKernels, "max_logits_per_chunk", 48 * 7)
    reference, model, samples = model_folder(seed=1), tiny_model(), masked_samples()
    settings = "actor.entropy_coeff=0.02", "actor.use_kl_loss=true", "actor.kl_loss_coef=0.1", "actor.kl_loss_type=mse"
    settings += f"ref.model.path={reference}", f"model.use_remove_padding={path != 'padded'}"
    learner = build(*settings, "actor.optim.clip_grad=1e9", "actor.ppo_max_token_len_per_gpu=60")
    learner.policy.network.chunked = path != "full logits"
    [actual], frozen = gradients(learner, samples), load(reference)
    for sample in samples:
        full, masked, sampled = plain_rows(model, sample)
        torch.testing.assert_close(sample["old_log_probs"], masked[sampled], atol=1e-5, rtol=0)
        kl, entropy = (full - plain_rows(frozen, sample)[0])[sampled] ** 2 / 2, -(full.exp() * full).sum(1)
        loss = -sample["advantages"] * masked[sampled] - 0.02 * entropy + 0.1 * kl
        (loss.sum() / sum(other.length for other in samples)).backward()
    assert_same_gradients(actual, model)


def test_a_set_of_one_has_log_prob_zero_and_no_gradient(build):  # noqa: F811
    [actual] = gradients(build(), samples := masked_samples(widest=1))
    assert any(sample["advantages"].any() for sample in samples)
    assert not any(sample["old_log_probs"].any() for sample in samples if "old_log_probs" in sample)
    assert not any(gradient.any() for gradient in actual.values())


@pytest.mark.parametrize("mode", ["k2", "forward_kl_topk"])
def test_a_teacher_teaches_over_the_whole_vocabulary(build, model_folder, mode):  # noqa: F811
    teacher, model, samples = model_folder(seed=1), tiny_model(), masked_samples()
    options = {"loss_mode": mode, "topk": 5, "loss_max_clamp": "null", "log_prob_min_clamp": "null"}
    options |= {"use_policy_gradient": False, "use_task_rewards": True, "distillation_loss_coef": 1}
    settings = taught_by(teacher, "actor.optim.clip_grad=1e9", *(f"{LOSS}.{k}={v}" for k, v in options.items()))
    [actual], frozen = gradients(build(*settings), samples), load(teacher)
    for sample in samples:
        (full, masked, sampled), other = plain_rows(model, sample), plain_rows(frozen, sample, 1)[0]
        top, tokens = other.topk(5)
        forward = (top.exp() * (top - full.gather(1, tokens))).sum(1).clamp(min=0)
        taught = (full - other)[sampled] ** 2 / 2 if mode == "k2" else forward
        ((taught - sample["advantages"] * masked[sampled]).sum() / sum(one.length for one in samples)).backward()
    assert_same_gradients(actual, model)


def test_a_users_loss_and_kl_in_the_reward_see_no_kl_between_equal_models(build, tmp_path):  # noqa: F811
    (file := tmp_path / "loss.py").write_text(
        "def loss(inputs):\n"
        "    gaps = {'to_reference': inputs.ref_log_probs, 'to_full': inputs.full_log_probs}\n"
        "    return -inputs.ratio, {name: (inputs.log_probs - other).abs() for name, other in gaps.items()}\n"
    )
    learner = build(f"actor.policy_loss.loss_mode={file}:loss", "algorithm.use_kl_in_reward=true")
    metrics = update(learner, masked_samples()).metrics
    assert abs(metrics["actor/reward_kl_penalty"]) < 1e-5 and metrics["actor/to_reference"] < 1e-5
    assert metrics["actor/to_full"] > 1


@pytest.mark.parametrize("chunked", [True, False])
def test_the_optimal_token_baseline_gets_the_squared_mass_within_the_mask(build, monkeypatch, chunked):  # noqa: F811
    monkeypatch.setattr(CpuKernels, "max_logits_per_chunk", 48 * 7)
    learner, model = build("algorithm.adv_estimator=optimal_token_baseline"), tiny_model()
    learner.policy.network.chunked = chunked
    metrics = update(learner, samples := masked_samples()).metrics
    for sample in samples:
        torch.testing.assert_close(sample["squared_mass"], plain_rows(model, sample)[1].exp().square().sum(1))
    sizes = concatenate([sample.columns[SAMPLING_MASK] for sample in samples]).lengths
    assert metrics["rollout/sampling_mask_size_mean"] == pytest.approx(sizes.mean())
    assert metrics["rollout/sampling_mask_size_max"] == sizes.max()


def test_truncation_goes_with_overlap_and_resumes_to_the_same_bytes(lab):
    settings = *TRUNCATED, "trainer.max_staleness=1", "trainer.save_freq=2", "trainer.total_training_steps=4"
    whole = lab.run(*settings)
    first, *later = metrics_of(whole)
    assert first["rollout/log_prob_gap_max"] < 1e-4 and first["actor/grad_norm"] > 0
    assert all(0.9 < step["rollout_corr/rollout_is_mean"] < 1.1 for step in later)
    resumed = shutil.copytree(whole, lab.new_folder())
    shutil.rmtree(resumed / "global_step_4")
    (resumed / "latest_checkpointed_iteration.txt").write_text("2")
    assert_identical(whole, lab.run(*settings, run_dir=resumed))


def test_without_replay_the_same_samples_show_a_gap_and_give_another_gradient(lab):
    runs = [
        lab.run(*TRUNCATED, "trainer.total_training_steps=1", f"rollout.replay_sampling_mask={on}")
        for on in (True, False)
    ]
    [on], [off] = map(metrics_of, runs)
    assert dumped(runs[0]) == dumped(runs[1])
    assert on["rollout/log_prob_gap_max"] < 1e-4 and off["rollout/log_prob_gap_mean"] > 0.5
    assert on["actor/grad_norm"] != off["actor/grad_norm"] and "rollout/sampling_mask_size_mean" not in off


def test_a_run_without_masks_resumes_and_replays_without_them_unless_they_are_asked_for(lab):
    settings, off = (*TRUNCATED, "trainer.test_freq=1"), "rollout.replay_sampling_mask=false"
    whole = lab.run(*settings, off, "trainer.record_episodes=true")
    assert_identical(whole, lab.run(*settings, f"trainer.replay_episodes={whole}"))
    begun = lab.run(*settings, off, "trainer.total_training_steps=1")
    with pytest.raises(UserError, match=r"allow_changes=\[actor_rollout_ref.rollout.replay_sampling_mask\]"):
        lab.run(*settings, "rollout.replay_sampling_mask=true", run_dir=begun)
    assert_identical(whole, lab.run(*settings, run_dir=begun))


def test_writing_out_the_implied_top_k_is_no_change(lab):
    begun = lab.run("rollout.top_p=0.9", "trainer.total_training_steps=1")
    assert len(metrics_of(lab.run("rollout.top_p=0.9", "rollout.top_k=512", run_dir=begun))) == 3


def test_truncation_that_begins_at_a_resume_gets_masks(lab):
    begun = lab.run("trainer.total_training_steps=1")
    lab.run("rollout.top_k=5", "trainer.allow_changes=[actor_rollout_ref.rollout.top_k]", run_dir=begun)
    assert metrics_of(begun)[-1]["rollout/sampling_mask_size_max"] == 5


@pytest.mark.parametrize(
    "settings",
    [
        ("model.lora_rank=2", "actor.use_kl_loss=true", "rollout.min_p=0.3", "algorithm.adv_estimator=remax"),
        ("algorithm.rollout_correction.bypass_mode=true", "model.use_remove_padding=false"),
        ("algorithm.use_kl_in_reward=true", "algorithm.filter_groups.metric=seq_final_reward"),
    ],
    ids=["lora", "bypass", "kl before the filter"],
)
def test_engine_and_learner_agree_at_every_step(lab, settings):
    steps = metrics_of(lab.run(*TRUNCATED, *settings))
    for step in steps:
        assert step["rollout/log_prob_gap_max"] < 1e-4 and abs(step["actor/ppo_kl"]) < 1e-5 < step["actor/grad_norm"]
    assert abs(steps[0].get("actor/reward_kl_penalty", 0)) < 1e-5  # the reference is still the policy


def test_tool_episodes_are_masked_and_replay_from_their_record(lab, agent_model):
    settings = *TRUNCATED, *agent_settings(agent_model, TOOLS)
    recorded = lab.run(*settings, "trainer.record_episodes=true")
    assert all(step["rollout/log_prob_gap_max"] < 1e-4 < step["agent/calls/mean"] for step in metrics_of(recorded))
    assert_identical(recorded, lab.run(*settings, f"trainer.replay_episodes={recorded}"))


def test_masks_cross_the_queue_to_several_ranks_after_scoring_for_the_filter(pair):
    settings = "algorithm.use_kl_in_reward=true", "algorithm.filter_groups.metric=seq_final_reward"
    first, second = metrics_of(pair.run(*TRUNCATED, *settings))
    assert max(first["rollout/log_prob_gap_max"], second["rollout/log_prob_gap_max"]) < 1e-4
    assert abs(first["actor/reward_kl_penalty"]) < 1e-5 and first["rollout/sampling_mask_size_mean"] > 1
