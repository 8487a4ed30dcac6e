"""Whole runs through real vLLM."""

import pytest

from tests.commands import run
from tests.lab import open_lab
from tests.task import metrics_of

VLLM = "rollout.name=vllm", "rollout.kv_cache_gib=1"
STEADY_FILTER = "algorithm.filter_groups.metric=spread"


@pytest.fixture(scope="module")
def lab(ray_cluster, tmp_path_factory, model_folder):
    with open_lab(tmp_path_factory.mktemp("lab"), model_folder(), *VLLM) as opened:
        yield opened


@pytest.mark.parametrize("tied", [True, False])
def test_vllm_follows_every_weight_update(lab, model_folder, tied):
    model = f"model.path={model_folder('llama', tie_word_embeddings=tied)}"
    steps = metrics_of(
        lab.run(
            model, STEADY_FILTER, "rollout.temperature=0.7", "actor.optim.lr=3e-3", "trainer.total_training_steps=4"
        )
    )[1:]
    assert len(steps) == 4 and all(row["actor/grad_norm"] > 0 for row in steps)
    assert all(row["rollout/log_prob_gap_max"] < 1e-3 and row["queue/live_keys"] == 0 for row in steps)


def test_the_doctor_passes_vllm_with_lora(model_folder, tmp_path):
    settings = [f"model.path={model_folder()}", "model.lora_rank=8", *VLLM]
    settings = [f"actor_rollout_ref.{setting}" for setting in settings] + [
        f"trainer.default_local_dir={tmp_path}",
        "data.max_prompt_length=64",
    ]
    assert run(["doctor", *settings], tmp_path / "log", module="verl_ext").count("ok    ") == 5
