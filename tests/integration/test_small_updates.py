"""Updates far below bfloat16's precision reach the engine and the export."""

import pytest
import torch
from safetensors.torch import load_file

from tests.families import save_family
from tests.task import metrics_of
from verl_ext.checkpoint.export import export
from verl_ext.engines.torch.model import TorchModel

NAME = "model.layers.0.mlp.down_proj.weight"


@pytest.mark.parametrize("learner_dtype", ["bfloat16", "float32"])
def test_the_engine_and_a_bfloat16_export_get_an_update_at_a_rate_of_a_millionth(
    lab, tmp_path, monkeypatch, learner_dtype
):
    path, loaded, load_weights = (
        save_family(tmp_path / "model", "llama", initializer_range=0.02),
        [],
        TorchModel.load_weights,
    )

    def watch(self, buckets):
        buckets = list(buckets)
        loaded.extend(bucket[NAME].to(torch.bfloat16, copy=True) for bucket in buckets if NAME in bucket)
        load_weights(self, buckets)

    monkeypatch.setattr(TorchModel, "load_weights", watch)
    precision = f"actor.fsdp_config.dtype={learner_dtype}", "rollout.dtype=bfloat16", "actor.optim.lr=1e-6"
    run = lab.run(
        f"model.path={path}", *precision, "algorithm.filter_groups.enable=false", "trainer.total_training_steps=1"
    )
    export(run / "global_step_1", tmp_path / "half", dtype="bfloat16")
    published = load_file(f"{path}/model.safetensors")[NAME].float()
    assert torch.equal(load_file(tmp_path / "half/model.safetensors")[NAME], loaded[-1])
    # AdamW's first update moves each weight by the rate. For the large ones, that is a hundredth of the grid's step.
    moved = (loaded[-1].float() - published).abs()[published.abs() > 0.01]
    assert moved.mean() == pytest.approx(1e-6, rel=0.3) and metrics_of(run)[-1]["rollout/log_prob_gap_mean"] < 0.01
