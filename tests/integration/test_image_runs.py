"""Whole runs with images: what may not change their bytes, what is stored, and what is refused."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from tests.commands import assert_identical
from tests.image_trial import plain_model
from tests.integration.test_resume import cut_back
from tests.task import metrics_of
from tests.vision_families import noise, save_vision_family
from verl_ext.checkpoint.description import whole_model
from verl_ext.checkpoint.export import export
from verl_ext.core.errors import UserError
from verl_ext.core.stored_images import from_columns
from verl_ext.data.processor import Processor
from verl_ext.models.tower import VisionTower

TRAINED = "actor.freeze_vision_tower=false"


@pytest.fixture(scope="module")
def pictured(tmp_path_factory):
    """The settings of a run on rows with no image, one or two. All have the same question."""
    folder = tmp_path_factory.mktemp("pictured")
    for n in range(6):
        noise(n).save(folder / f"{n}.png")
    for name, count in (("train", 12), ("val", 3)):
        images = [[f"{(n + more) % 6}.png" for more in range(n % 3)] for n in range(count)]
        rows = [{"question": f"{name} {n // 3}?", "images": images[n], "answer": str(n)} for n in range(count)]
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return (
        f"model.path={save_vision_family(folder / 'model', 'qwen3_vl')}",
        f"data.train_files={folder / 'train.jsonl'}",
        f"data.val_files={folder / 'val.jsonl'}",
        "data.max_prompt_length=80",
        "algorithm.filter_groups.metric=spread",
        "trainer.total_training_steps=3",
        "trainer.save_freq=1",
    )


@pytest.mark.parametrize("settings", [["trainer.max_staleness=1"], [TRAINED, "trainer.max_staleness=1"], [TRAINED]])
def test_neither_the_cache_nor_a_resume_changes_a_byte(lab, pictured, settings):
    unbroken = lab.run(*pictured, *settings)
    assert metrics_of(unbroken)[1]["rollout/log_prob_gap_max"] < 1e-4
    resumed = cut_back(unbroken, lab.new_folder(), 1)
    lab.run(*pictured, *settings, "model.image_cache_mib=0", "rollout.max_num_seqs=3", run_dir=resumed)
    assert_identical(unbroken, resumed)


@pytest.mark.parametrize("settings", [[], [TRAINED]])
def test_under_ray_images_go_through_the_queue_and_the_bytes_are_the_same(lab, ray_lab, pictured, settings):
    assert_identical(lab.run(*pictured, *settings), ray_lab.run(*pictured, *settings))


def test_two_learners_train_the_tower_for_two_engines(pair, pictured):
    rows = [row for row in metrics_of(pair.run(*pictured, TRAINED)) if "rollout/log_prob_gap_max" in row]
    assert len(rows) == 3 and all(row["rollout/log_prob_gap_max"] < 1e-4 for row in rows)


def test_a_frozen_tower_sees_each_image_once_and_the_store_has_it_once_for_a_group(lab, pictured, monkeypatch):
    seen, stored, forward, put = [], [], VisionTower.forward, type(lab.workers._runtime._store).put
    monkeypatch.setattr(VisionTower, "forward", lambda self, image: seen.append(image) or forward(self, image))
    monkeypatch.setattr(
        type(lab.workers._runtime._store), "put", lambda self, keys: stored.append(keys) or put(self, keys)
    )
    lab.run(*pictured, "rollout.n=8", "actor.use_kl_loss=true", "algorithm.adv_estimator=gae")
    assert len(seen) == len(set(seen)) > 3
    of_images = [[columns for columns in group.values() if "image_files" in columns] for group in stored]
    assert {len(entries) for entries in of_images} == {0, 1}
    assert {len(from_columns(entries[0])) for entries in of_images if entries} == {1, 2}


@pytest.mark.parametrize("settings", [[], [TRAINED]])
def test_an_export_has_the_tower_as_it_was_trained_and_the_processors_settings(lab, pictured, tmp_path, settings):
    run_dir = lab.run(
        *pictured, *settings, "trainer.total_training_steps=1", "+data.mm_processor_kwargs.max_pixels=4096"
    )
    export(run_dir / "global_step_1", tmp_path / "export")
    base, exported = (
        load_file(f"{path}/model.safetensors") for path in (pictured[0].split("=")[1], tmp_path / "export")
    )
    assert base.keys() == exported.keys() and plain_model(tmp_path / "export")
    unchanged = {torch.equal(base[name].float(), exported[name].float()) for name in base if "visual" in name}
    assert unchanged == {not settings}
    assert Processor(whole_model(str(tmp_path / "export"))).expansion((112, 84)).count("pad") == 2


def test_a_resume_may_not_unfreeze_the_tower(lab, pictured):
    run_dir = lab.run(*pictured, "trainer.total_training_steps=1")
    with pytest.raises(UserError, match="freeze_vision_tower: True -> False"):
        lab.run(*pictured, TRAINED, run_dir=run_dir)


def test_a_reference_that_cannot_take_the_images_is_refused_at_the_start(lab, pictured, tmp_path):
    with_reference = *pictured, "actor.use_kl_loss=true"
    coarse = shutil.copytree(pictured[0].split("=")[1], tmp_path / "coarse")
    fields = json.loads((coarse / "preprocessor_config.json").read_text())
    (coarse / "preprocessor_config.json").write_text(json.dumps(fields | {"max_pixels": 4096}))
    with pytest.raises(UserError, match=r"gives the image of row \d+ other tokens than the policy"):
        lab.run(*with_reference, f"ref.model.path={coarse}")


def test_images_are_never_left_out_in_silence(lab, pictured):
    with pytest.raises(UserError, match=r"has images, but .*reads_images is false"):
        lab.run(*pictured, "model.reads_images=false")
    with pytest.raises(UserError, match=r"reads_images is true, but .* has no vision tower"):
        lab.run("model.reads_images=true")


def test_a_llama_style_model_reads_images_in_bfloat16(lab, pictured, tmp_path):
    bfloat16 = "rollout.dtype=bfloat16", "actor.fsdp_config.dtype=bfloat16", "trainer.total_training_steps=1"
    model = f"model.path={save_vision_family(tmp_path, 'idefics3')}", "data.max_prompt_length=100"
    metrics = metrics_of(lab.run(*pictured, *model, *bfloat16))[-1]
    lab.loop.run_until_complete(lab.workers.learners.ranks[0].close())  # its process group would outlive the test
    assert 0 < metrics["rollout/log_prob_gap_mean"] < 0.02 and metrics["actor/grad_norm"] > 0
