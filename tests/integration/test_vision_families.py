"""Each family that reads images, beside plain transformers. Mistral 3 needs torchvision, and is in tests/vllm."""

import functools
from dataclasses import replace

import pytest
import torch

from tests.image_trial import ImageTrial, plain_model, require_agreement
from tests.integration.test_torch_engine import complete
from tests.vision_families import RELATIVES, VISION_FAMILIES, save_vision_family
from verl_ext.data.vision_families import FAMILIES
from verl_ext.engines.torch.runners import PagedRunner, PlainRunner
from verl_ext.models.image_inputs import ImageReader
from verl_ext.models.tower import VisionTower

NAMES = [name for name in VISION_FAMILIES | RELATIVES if name != "mistral3"]
TRAINED = "actor.freeze_vision_tower=false"


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    return functools.cache(lambda name: save_vision_family(tmp_path_factory.mktemp("model"), name))


def test_every_family_that_may_read_images_is_tested():
    assert set(FAMILIES) == {name.split()[0] for name in VISION_FAMILIES | RELATIVES}


@pytest.mark.parametrize("name", NAMES)
def test_log_probs_gradients_and_export_equal_plain_transformers(folder_of, tmp_path, name):
    trial, learner = require_agreement(folder_of(name), tmp_path, TRAINED)
    assert isinstance(trial.engine.batcher.runner, PagedRunner) and learner.policy.network.packed
    together = trial.generate()
    for request in trial.requests[1::2]:  # now each image is computed alone, and then found in the caches
        trial.engine.vision.cache.clear()
        assert trial.generate([request])[request.id] == together[request.id]
        with torch.no_grad():
            assert complete(trial.engine, [request])[request.id] == together[request.id]


@pytest.mark.parametrize("name", ["qwen3_vl", "gemma4", "idefics3"])
def test_a_frozen_tower_runs_once_for_each_image_and_is_exported_unchanged(folder_of, tmp_path, name):
    trial, learner = require_agreement(folder_of(name), tmp_path, "actor.use_kl_loss=true", "actor.kl_loss_coef=1e-12")
    assert trial.engine.vision.cache.computed == learner.policy.network.vision.cache.computed == 3
    assert learner.reference.network.vision is learner.policy.network.vision


@pytest.mark.parametrize("name", ["qwen3_vl", "qwen3_5", "gemma3", "gemma4"])
def test_the_plain_paths_read_images_too(folder_of, name):
    trial = ImageTrial(folder_of(name), "model.use_remove_padding=false")
    expected, engine = trial.generate(), trial.engine
    engine._load(torch.float32)
    assert isinstance(engine.batcher.runner, PlainRunner)
    answers = trial.generate()
    for key, answer in answers.items():
        assert answer.log_probs == pytest.approx(expected[key].log_probs, abs=1e-4)
    for chunked in (True, False):
        learner = trial.new_learner()
        learner.policy.network.chunked = chunked
        assert learner.log_prob_gap(trial.samples(answers))[0] < 1e-4


def test_an_image_whose_end_was_evicted_is_completed_with_the_same_bits(folder_of):
    trial = ImageTrial(folder_of("gemma3"))
    request, cache = trial.requests[3], trial.engine.batcher.cache
    expected = trial.generate([request])
    while len(cache._idle) > request.prompt.items[0].start + 5:
        cache._remove(cache._idle.popitem(last=False)[0])
    with torch.no_grad():
        assert complete(trial.engine, [request]) == expected


def test_a_policy_that_favours_the_placeholder_never_samples_it(folder_of, tmp_path):
    path = save_vision_family(tmp_path, "llava")
    model, placeholder = plain_model(path), plain_model(path).config.image_token_id
    with torch.no_grad():
        model.model.language_model.embed_tokens.weight[:, 0] = 5
        model.lm_head.weight[placeholder, 0] = 5
    model.save_pretrained(path)
    trial = ImageTrial(path, "actor.entropy_coeff=0.1")
    free = [replace(one, sampling=replace(one.sampling, banned_ids=())) for one in trial.requests[:2]]
    assert all(placeholder in answer.tokens for answer in trial.generate(free).values())
    answers = trial.generate()
    assert not any(placeholder in answer.tokens for answer in answers.values())
    metrics, gradient = trial.train(trial.new_learner(), trial.samples(answers))
    assert metrics["rollout/log_prob_gap_max"] < 1e-4
    assert not gradient["lm_head.weight"][placeholder].any() and gradient["lm_head.weight"].isfinite().all()


@pytest.mark.parametrize(
    ("name", "owner", "method", "wrong"),
    [
        ("gemma3", ImageReader, "is_two_way", lambda *_: False),
        ("gemma4", ImageReader, "is_two_way", lambda *_: False),
        ("gemma4", ImageReader, "is_two_way", lambda *_: True),
        ("qwen3_5", VisionTower, "_offsets", lambda *_: None),
    ],
)
def test_these_models_would_show_a_wrong_mask_or_plain_positions(folder_of, monkeypatch, name, owner, method, wrong):
    monkeypatch.setattr(owner, method, wrong)
    trial = ImageTrial(folder_of(name))
    answers = trial.generate()
    with torch.no_grad():
        assert trial.gap(trial.plain(plain_model(trial.path), answers), answers) > 1e-3
