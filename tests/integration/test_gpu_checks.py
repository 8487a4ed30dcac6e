"""The checks of a model that a run on GPUs makes before any worker starts."""

import sys

import pytest

from tests.families import save_family
from tests.task import task_settings
from verl_ext.config.loading import load_config
from verl_ext.core.errors import UserError
from verl_ext.run.preparation import Preparation

EXACT = "trainer.deterministic=true"


@pytest.fixture
def notes_for(tmp_path):
    def read_inputs(family, *settings):
        model = save_family(tmp_path / family, family)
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
