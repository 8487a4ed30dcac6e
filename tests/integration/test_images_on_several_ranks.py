"""Images under FSDP and sequence parallelism, on real ranks over gloo, and with a learner's other models."""

import functools
from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.image_trial import SETTINGS, ImageTrial, plain_model
from tests.integration.test_several_ranks import metrics_and_gradients
from tests.ranks import rank_processes
from tests.samples import update
from tests.vision_families import save_vision_family
from verl_ext.core.errors import RunError

TRAINED = "actor.freeze_vision_tower=false"


@pytest.fixture(scope="module")
def on_two_ranks():
    with rank_processes(2) as run:
        yield run


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    return functools.cache(lambda name, seed=0: save_vision_family(tmp_path_factory.mktemp("model"), name, seed=seed))


def text_and_one_image(samples):
    """A group of three, of which only the last has an image."""
    for one in (group := [samples[0], samples[1], samples[3]]):
        one.summary = replace(one.summary, draw=0)
    return group


def ranks_with_images(build, samples):
    episodes = build().local_episodes([one.summary for one in samples], 1)
    return any(episode.segment_items for episode, _ in episodes)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("qwen3_vl", [TRAINED, "actor.ulysses_sequence_parallel_size=2", "model.enable_gradient_checkpointing=true"]),
        ("gemma3", ["actor.ulysses_sequence_parallel_size=2", "algorithm.adv_estimator=gae", "actor.use_kl_loss=true"]),
        ("qwen3_5", ["actor.ulysses_sequence_parallel_size=2"]),
    ],
)
def test_split_sequences_give_the_gradient_of_one_process(on_two_ranks, folder_of, name, settings):
    trial = ImageTrial(folder_of(name), *(one for one in settings if "ulysses" not in one))
    batch = functools.partial(list, trial.samples(answers := trial.generate()))
    (metrics, found, size, _), _ = on_two_ranks(
        trial.path, [*SETTINGS, *settings], metrics_and_gradients, batch, reads_images=True
    )
    _, expected, *_ = metrics_and_gradients(trial.new_learner, lambda: trial.samples(answers))
    assert size == 2 and metrics["rollout/log_prob_gap_max"] < 1e-4
    torch.testing.assert_close(found, expected, atol=2e-6, rtol=1e-3)


def test_the_tower_trains_while_one_rank_has_no_image(on_two_ranks, folder_of):
    trial = ImageTrial(folder_of("llava"), TRAINED)
    answers = trial.generate()
    run = functools.partial(on_two_ranks, trial.path, [*SETTINGS, TRAINED], reads_images=True)
    samples = text_and_one_image(trial.samples(answers))
    assert sorted(run(ranks_with_images, samples)) == [False, True]
    (_, found, *_), _ = run(metrics_and_gradients, functools.partial(list, samples))
    _, expected, *_ = metrics_and_gradients(trial.new_learner, lambda: text_and_one_image(trial.samples(answers)))
    assert np.abs(found["policy.model.multi_modal_projector.linear_1.weight"]).max() > 1e-4
    torch.testing.assert_close(found, expected, atol=2e-6, rtol=1e-3)


def test_lora_leaves_the_tower_alone_and_merges_into_a_model_that_reads_images(folder_of, tmp_path):
    trial = ImageTrial(folder_of("qwen2_5_vl"), "model.lora_rank=4", TRAINED, "actor.use_kl_loss=true")
    learner, first = trial.new_learner(), trial.generate()
    _, gradient = trial.train(learner, trial.samples(first))
    assert all("language_model" in name and "lora_" in name for name in gradient)
    later = trial.generate()
    assert later != first
    with torch.no_grad():
        merged = plain_model(trial.exported(learner, tmp_path, merge=True))
        assert trial.gap(trial.plain(merged, later), later) < 1e-4


@pytest.mark.parametrize("follows", [False, True])
def test_the_reference_keeps_or_follows_the_tower_as_it_does_the_rest(folder_of, follows):
    following = ["ref.update_freq=1", "ref.update_alpha=1"] if follows else []
    trial = ImageTrial(folder_of("idefics3"), TRAINED, "actor.use_kl_loss=true", *following)
    learner = trial.new_learner()
    trial.train(learner, trial.samples(trial.generate()))
    samples = trial.samples(answers := trial.generate())
    trial.train(learner, samples)
    found = torch.cat([one["ref_log_probs"] for one in samples])
    with torch.no_grad():
        original = torch.cat(trial.plain(plain_model(trial.path), answers))
    expected = torch.cat([one["rollout_log_probs"] for one in samples]) if follows else original
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


def teacher(path):
    return "distillation.enabled=true", f"distillation.teacher_models.teacher_model.model_path={path}"


def test_a_teacher_reads_images_with_its_own_tower(folder_of):
    trial = ImageTrial(folder_of("qwen3_vl"), *teacher(other := folder_of("qwen3_vl", seed=1)), "rollout.temperature=1")
    samples = trial.samples(answers := trial.generate())
    learner = trial.new_learner()
    learner.settings = learner.settings.replace(max_gap=None)  # the trial samples at another temperature
    update(learner, samples)
    with torch.no_grad():
        model = plain_model(other)
        expected = [trial.plain_log_probs(model, one, answers[one.id].tokens, 1.0) for one in trial.requests]
    torch.testing.assert_close([one["teacher_log_probs"] for one in samples], expected, atol=1e-4, rtol=0)


def test_a_teacher_that_cuts_images_otherwise_is_an_error_and_no_wrong_score(folder_of):
    trial = ImageTrial(folder_of("qwen3_vl"), *teacher(folder_of("qwen2_5_vl")))
    with pytest.raises(RunError, match="makes 10 features of an image that takes 8 tokens"):
        update(trial.new_learner(), trial.samples(trial.generate()))
