import json
import math
import random
import time

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.plans import tiny_plan
from tests.samples import sample, segment, update
from tests.tiny import CHAT_TEMPLATE, tiny_model
from tests.unit.conftest import one_thread_and_restored_flags  # noqa: F401
from verl_ext.checkpoint import export
from verl_ext.core.seeding import Generators
from verl_ext.engines.base import Request, Sampling
from verl_ext.engines.torch.model import TorchModel
from verl_ext.kernels.cpu.kernels import CpuKernels
from verl_ext.learner import persistence
from verl_ext.learner.learner import Learner
from verl_ext.learner.ranks import Ranks

NO_GAP_LIMIT = "trainer.max_log_prob_gap=0"  # these answers come from no engine
KL_LOSS = "actor.use_kl_loss=true", "actor.kl_loss_coef=0.1"


@pytest.fixture(autouse=True)
def restored_generators():
    with Generators(0):
        yield


@pytest.fixture
def build(model_folder):
    def make(*settings, family="llama", **config):
        base = "data.train_batch_size=3", "rollout.temperature=0.7", "actor.optim.lr=1e-2", NO_GAP_LIMIT
        plan = tiny_plan(model_folder(family, **config), *base, *settings)
        return Learner(plan.learner, Ranks(plan.learner.mesh), 10)

    return make


def batch(scores=(1, 0, 0, 1, 1, 1, 0, 0.5, 1), truncated=()):
    rng, samples = np.random.default_rng(0), []
    prompts = [rng.integers(4, 44, length) for length in (9, 5, 12)]
    for index, score in enumerate(scores):
        answer = segment(prompts[index // 3], rng.integers(0, 6, rng.integers(1, 9)))
        samples.append(sample(index, index // 3, score, answer, truncated=index in truncated))
    return samples


def step(learner, number=1, samples=None):
    return update(learner, samples or batch(), number)


def gradients(learner, samples=None):
    seen = []
    learner.policy._optimizer.register_step_pre_hook(
        lambda *_: seen.append({name: value.grad.clone() for name, value in learner.policy.parameters.items()})
    )
    step(learner, samples=samples)
    return seen


def textbook_backward(model, samples, entropy_weight=0.0):
    for episode in samples:
        logits = torch.cat([model(torch.from_numpy(s.inputs)[None]).logits[0, s.predictors] for s in episode.sequences])
        policy = torch.distributions.Categorical(logits=logits / 0.7)
        targets = torch.from_numpy(np.concatenate([s.targets for s in episode.sequences]))
        loss = -episode["advantages"] * policy.log_prob(targets) - entropy_weight * policy.entropy()
        (loss.sum() / sum(other.length for other in samples)).backward()


@pytest.mark.parametrize("setting", ["actor.ppo_max_token_len_per_gpu=30", "model.use_remove_padding=false"])
def test_episodes_with_holes_and_several_segments_get_the_plain_masked_gradient(build, setting):
    rng, model = np.random.default_rng(0), tiny_model()
    turns = [[rng.integers(4, 44, rng.integers(1, 6)) for _ in range(5)] for _ in range(6)]
    segments = [
        [segment([5, 6, 7], *parts[:4]), segment(parts[4], parts[0])][: 1 + n % 2] for n, parts in enumerate(turns)
    ]
    samples = [sample(n, n // 3, n % 3, *parts) for n, parts in enumerate(segments)]
    [actual] = gradients(build(setting, "actor.optim.clip_grad=1e9"), samples)
    count = sum(sum(part.trained) for episode in segments for part in episode)
    for episode, prepared in zip(segments, samples, strict=True):
        for tokens, trained in (map(torch.tensor, (part.tokens, part.trained)) for part in episode):
            log_probs = (model(tokens[None]).logits[0, :-1] / 0.7).log_softmax(-1).gather(1, tokens[1:, None])[:, 0]
            (-prepared["advantages"][0] * (log_probs * trained[1:]).sum() / count).backward()
    torch.testing.assert_close(actual, {name: p.grad for name, p in model.named_parameters()}, atol=1e-6, rtol=1e-3)


def test_the_update_equals_a_textbook_one_on_the_stock_model(build):
    learner, model, samples = build("actor.optim.clip_grad=0.01", "actor.entropy_coeff=0.02"), tiny_model(), batch()
    [actual] = gradients(learner, samples)
    textbook_backward(model, samples, entropy_weight=0.02)
    assert torch.nn.utils.clip_grad_norm_(model.parameters(), 0.01) > 0.01
    torch.testing.assert_close(
        actual, {name: value.grad for name, value in model.named_parameters()}, atol=1e-8, rtol=1e-3
    )


@pytest.mark.parametrize("mode", ["token-mean", "seq-mean-token-mean"])
def test_how_the_batch_is_cut_and_run_does_not_change_the_gradient(build, mode):
    expected = gradients(build(f"actor.loss_agg_mode={mode}"))
    for setting in (
        "actor.ppo_max_token_len_per_gpu=14",  # under any group's size, and under some single sequences'
        "actor.ppo_micro_batch_size_per_gpu=2",
        "model.use_remove_padding=false",
        "model.enable_gradient_checkpointing=true",
    ):
        torch.testing.assert_close(
            gradients(build(f"actor.loss_agg_mode={mode}", setting)), expected, atol=1e-6, rtol=1e-4
        )


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", ()),
        ("qwen2", ("model.enable_gradient_checkpointing=true", "algorithm.adv_estimator=gae")),
        ("qwen3", ("model.lora_rank=2", "actor.ppo_epochs=2", *KL_LOSS)),
    ],
)
def test_micro_batches_side_by_side_give_the_plain_gradient_and_repeat_bit_for_bit(
    build, family, settings, each_product_library
):
    settings = *settings, "actor.ppo_max_token_len_per_gpu=12", "actor.entropy_coeff=0.01", "actor.optim.lr=1e-4"
    expected = gradients(build(*settings, "model.use_remove_padding=false", family=family))
    torch.set_num_threads(2)
    first, second = (build(*settings, family=family) for _ in range(2))
    assert first.policy.network.kernels.runs_passes_in_pairs
    second.policy.network.register_forward_hook(lambda *_: time.sleep(0.02 * (second.policy.passes % 3 == 0)))
    actual = gradients(first)
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-3)
    torch.testing.assert_close(gradients(second), actual, atol=0, rtol=0)


def test_micro_batches_with_many_chunks_of_logits_run_one_at_a_time(build, monkeypatch):
    torch.set_num_threads(2)
    learner, threads = build("actor.ppo_max_token_len_per_gpu=12"), []
    learner.policy.network.register_forward_hook(lambda *_: threads.append(torch.get_num_threads()))
    step(learner)
    assert threads[:2] == [1, 1]
    threads.clear()
    monkeypatch.setattr(CpuKernels, "max_logits_per_chunk", 48)
    step(learner, 2)
    assert set(threads) == {2}


def test_a_model_with_gradients_that_autograd_adds_runs_one_micro_batch_at_a_time(build):
    assert not build(family="gpt2").policy.network.kernels.runs_passes_in_pairs


def test_a_flat_group_gets_no_pass_and_that_changes_neither_gradient_nor_loss(build):
    lazy, thorough, samples = build(), build(), batch()
    thorough.algorithm.has_gradient = lambda _: True
    torch.testing.assert_close(gradients(lazy, samples), gradients(thorough), atol=1e-6, rtol=1e-4)
    assert ["entropy" in episode for episode in samples] == [bool(s["advantages"].any()) for s in samples] != [True] * 9
    metrics = step(lazy, 2, samples := batch()).metrics
    assert metrics["actor/pg_loss"] == pytest.approx(step(thorough, 2).metrics["actor/pg_loss"], abs=1e-6)
    entropies = torch.cat([episode.get("entropy", -episode["rollout_log_probs"]) for episode in samples])
    assert metrics["actor/entropy"] == pytest.approx(entropies.mean().item())


def test_a_batch_of_flat_groups_still_has_every_metric(build):
    flat = step(build(), samples=batch(scores=[1] * 9)).metrics
    assert flat.keys() == step(build()).metrics.keys() and all(map(math.isfinite, flat.values()))


def test_old_log_probs_get_a_pass_only_when_the_update_cannot_supply_them(build):
    assert "timing_s/old_log_prob" not in step(build()).metrics
    several = "actor.ppo_mini_batch_size=2", "actor.ppo_epochs=2", "actor.optim.lr=1e-4"
    lazy, eager = build(*several), build(*several, "algorithm.rollout_correction.rollout_token_veto_threshold=1e-30")
    updates = gradients(lazy)
    assert len(updates) == 4
    torch.testing.assert_close(updates, gradients(eager), atol=1e-5, rtol=1e-3)


def test_masked_answers_leave_the_loss_and_an_all_masked_batch_is_harmless(build):
    masked = batch(truncated=range(3, 9))
    torch.testing.assert_close(gradients(build("actor.mask_truncated=true"), masked), gradients(build(), batch()[:3]))
    metrics = step(build("actor.mask_truncated=true"), samples=batch(truncated=range(9))).metrics
    assert metrics["actor/grad_norm"] == 0 and all(map(math.isfinite, metrics.values()))


def test_a_gradient_that_is_not_finite_skips_the_update(build, tmp_path):
    (tmp_path / "own.py").write_text("def loss(inputs):\n    return inputs.log_probs * float('inf')\n")
    learner = build(f"actor.policy_loss.loss_mode={tmp_path}/own.py:loss")
    assert step(learner).fingerprint == learner.base_fingerprint


def test_without_kl_no_reference_is_loaded_or_run(build):
    learner = build()
    assert learner.reference is None and "timing_s/ref" not in step(learner).metrics


def test_a_reference_stays_frozen_or_moves_by_alpha(build):
    frozen, moving = build(*KL_LOSS), build(*KL_LOSS, "ref.update_freq=2", "ref.update_alpha=0.25")
    for learner in (frozen, moving):
        step(learner)
        assert learner.reference.fingerprint() == learner.base_fingerprint
        assert step(learner, 2).metrics["actor/kl_loss"] > 0
    assert frozen.reference.fingerprint() == frozen.base_fingerprint
    for name, base in frozen.reference.parameters.items():
        torch.testing.assert_close(
            moving.reference.parameters[name], 0.75 * base + 0.25 * moving.policy.parameters[name]
        )


def test_the_critic_trains_alone_during_its_warm_up(build):
    learner = build("algorithm.adv_estimator=gae", "trainer.critic_warmup=3", "critic.optim.lr=1e-3")
    first, second, third = (step(learner, number) for number in (1, 2, 3))
    assert second.metrics["critic/vf_loss"] < first.metrics["critic/vf_loss"]
    assert second.fingerprint == learner.base_fingerprint != third.fingerprint


def draw(learner):
    with learner.generators:
        return random.random(), np.random.rand(), torch.rand(1)


def saved(learner, folder):
    folder.mkdir(parents=True)
    persistence.Snapshot(learner, {}, True, persistence.describe(learner), persistence.random_state_of(learner)).write(
        folder
    )
    (folder / "state.json").write_text(json.dumps({"settings": {"actor_rollout_ref.model.path": "a hub name"}}))
    return folder


@pytest.mark.parametrize("extra", ["ref.update_freq=1", "algorithm.adv_estimator=gae", "model.lora_rank=2"])
def test_a_restored_learner_goes_on_with_the_same_bits_and_random_state(build, tmp_path, extra):
    first = build(*KL_LOSS, extra)
    step(first)
    draw(first)
    folder = saved(first, tmp_path / "checkpoint")
    draws = draw(first)
    second = build(*KL_LOSS, extra)
    persistence.restore(second, folder, with_reference="ref" in extra)
    assert draw(second) == draws
    assert step(second, 2).fingerprint == step(first, 2).fingerprint


@pytest.mark.parametrize(("family", "tied"), [("llama", True), ("qwen2", False), ("gpt2", True)])
def test_an_export_loads_with_its_head_tokenizer_template_and_stop_ids(build, tmp_path, monkeypatch, family, tied):
    monkeypatch.setattr(export, "_ELEMENTS_PER_FILE", 20_000)
    learner = build(family=family, tie_word_embeddings=tied)
    step(learner)
    export.export(saved(learner, tmp_path / "checkpoint"), tmp_path / "model")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    torch.testing.assert_close(model.state_dict(), learner.policy.network.model.state_dict(), atol=0, rtol=0)
    assert model.generation_config.eos_token_id == [0, 3]
    assert AutoTokenizer.from_pretrained(tmp_path / "model").chat_template == CHAT_TEMPLATE


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_lora_trains_sends_and_saves_adapters_alone(build, tmp_path, family):
    learner = build(*KL_LOSS, "model.lora_rank=2", family=family)
    assert learner.reference is None and all(".lora_" in name for name in learner.policy.parameters)
    before, after = batch(), batch()
    step(learner, 1, before)
    assert step(learner, 2, after).metrics["actor/kl_loss"] > 0
    assert torch.equal(after[0]["ref_log_probs"], before[0]["ref_log_probs"])
    with torch.no_grad():
        engine = TorchModel(tiny_plan(learner.settings.model.path, "model.lora_rank=2").engine)
        for _ in range(2):  # merging twice must not add the adapter twice
            engine.load_weights([{name: shard.values} for name, shard in learner.policy.weights().items()])
        engine.batcher.add(Request(id="a", prompt=[5, 6, 7], sampling=Sampling(max_tokens=1), seed=0))
        answer = engine.batcher.step()["a"]
    folder = saved(learner, tmp_path / "checkpoint")
    for merge in (False, True):
        export.export(folder, tmp_path / f"merged_{merge}", merge)
        logits = AutoModelForCausalLM.from_pretrained(tmp_path / f"merged_{merge}")(torch.tensor([[5, 6, 7]])).logits
        assert logits[0, -1].log_softmax(-1)[answer.tokens[0]].item() == pytest.approx(answer.log_probs[0], abs=1e-4)


TWO_PASSES = "actor.ppo_epochs=2"


@pytest.mark.parametrize(
    ("context", "setting"),
    [
        ((), "actor.optim.betas=[0.5,0.9]"),
        ((), "actor.optim.weight_decay=0.5"),
        ((TWO_PASSES,), "actor.clip_ratio_low=0.01"),
        ((TWO_PASSES,), "actor.clip_ratio_high=0.01"),
        ((TWO_PASSES,), "actor.clip_ratio_c=1.001"),
        ((TWO_PASSES, "actor.clip_ratio_high=null"), "actor.clip_ratio=0.01"),
        (("actor.loss_agg_mode=seq-mean-token-sum-norm",), "actor.loss_scale_factor=3"),
        (KL_LOSS, "actor.kl_loss_type=abs"),
        (("algorithm.use_kl_in_reward=true",), "algorithm.kl_penalty=abs"),
        (("actor.optim.lr_scheduler_type=cosine",), "actor.optim.num_cycles=2"),
        (("algorithm.adv_estimator=gae", "critic.optim.lr=1e-2", TWO_PASSES), "critic.cliprange_value=0.001"),
        (("model.lora_rank=2",), "model.target_modules=[q_proj]"),
    ],
)
def test_a_setting_changes_what_is_learned(build, context, setting):
    def after_two_steps(learner):
        step(learner)
        return step(learner, 2).fingerprint

    assert after_two_steps(build(*context, setting)) != after_two_steps(build(*context))
