"""The checks of a model that a run on GPUs makes before any worker starts."""

import sys

import pytest

from tests.families import save_family
from tests.task import task_settings
from tests.vision_families import save_vision_family
from verl_ext.config.loading import load_config
from verl_ext.core.errors import UserError
from verl_ext.engines.vllm import image_support
from verl_ext.run.preparation import Preparation

EXACT = "trainer.deterministic=true"
IMAGES = "model.reads_images=true"


@pytest.fixture
def notes_for(tmp_path):
    def read_inputs(family, *settings):
        save = save_vision_family if IMAGES in settings else save_family
        model = save(tmp_path / family, family)
        config, _ = load_config(task_settings(tmp_path, model, tmp_path / "run", "trainer.device=cuda", *settings))
        (prepared := Preparation(config, gpus_per_node=1)).read_inputs()
        return " ".join(prepared.notes)

    return read_inputs


@pytest.mark.parametrize(
    ("family", "named"),
    [("qwen3_5_wrapper", "Qwen3_5GatedDeltaNet"), ("nemotron_h", "Mamba2Mixer"), ("deepseek_v3", "latent attention")],
)
def test_deterministic_vllm_refuses_a_model_by_name_that_the_torch_engine_takes(notes_for, family, named):
    with pytest.raises(UserError, match=f"cannot hold.*{named}.*{family}.*name=torch"):
        notes_for(family, EXACT, "rollout.name=vllm")
    assert "linear-attention" not in notes_for(family, EXACT, "rollout.name=torch")


def test_deterministic_vllm_takes_experts(notes_for):
    assert "linear-attention" not in notes_for("qwen3_moe", EXACT, "rollout.name=vllm")


def test_linear_attention_asks_for_its_kernels_unless_it_must_repeat(notes_for, tmp_path, monkeypatch):
    assert "`linear-attention`" in notes_for("qwen3_5_text")
    (tmp_path / "installed/fla").mkdir(parents=True)
    monkeypatch.syspath_prepend(tmp_path / "installed")
    monkeypatch.delitem(sys.modules, "fla", raising=False)
    assert "linear-attention" not in notes_for("qwen3_5_text")
    with pytest.raises(UserError, match="would run on fla"):
        notes_for("qwen3_5_text", EXACT, "rollout.name=torch")


def test_deterministic_vllm_takes_images_singly_but_not_with_two_way_attention(notes_for):
    assert "one image at a time" in notes_for("qwen3_vl", IMAGES, EXACT, "rollout.name=vllm")
    with pytest.raises(UserError, match=r"cannot hold.*gemma4.*whether a batch has an image.*name=torch"):
        notes_for("gemma4", IMAGES, EXACT, "rollout.name=vllm")


def test_images_are_refused_where_vllm_would_get_them_wrong(notes_for, monkeypatch):
    drafts = "+actor_rollout_ref.rollout.engine_kwargs.vllm.speculative_config={method:ngram}"
    with pytest.raises(UserError, match="may sample an image's placeholder"):
        notes_for("llava", IMAGES, "rollout.name=vllm", drafts)
    with pytest.raises(UserError, match=r"gemma3.*both directions.*longer than the sliding window"):
        notes_for("gemma3", IMAGES, "rollout.name=vllm")
    notes_for("gemma4", IMAGES, "rollout.name=vllm")
    monkeypatch.setattr(image_support, "vllm_release", lambda: (0, 35))
    with pytest.raises(UserError, match=r"gemma4.*both directions.*from 0\.36 on"):
        notes_for("gemma4", IMAGES, "rollout.name=vllm")
