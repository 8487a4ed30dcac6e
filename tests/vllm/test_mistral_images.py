"""Mistral 3 in the torch engine and the learner. It is here because its processor needs torchvision."""

from tests.image_trial import require_agreement
from tests.vision_families import save_vision_family


def test_log_probs_gradients_and_export_equal_plain_transformers(tmp_path):
    require_agreement(save_vision_family(tmp_path / "model", "mistral3"), tmp_path, "actor.freeze_vision_tower=false")
