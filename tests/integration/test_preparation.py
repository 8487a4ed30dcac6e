"""What a resume notices and what it lets pass, for a checkpoint of the first format and for one of today's."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from tests.releases import ARCHIVES, unpack
from verl_ext.checkpoint import manifest, names
from verl_ext.config.loading import load_config
from verl_ext.core.errors import UserError
from verl_ext.run.preparation import Preparation


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    arguments = unpack(ARCHIVES[1], folder := tmp_path_factory.mktemp("release"))["lora"]
    return folder, load_config(arguments)[0]


@pytest.fixture
def prepare(unpacked, tmp_path, monkeypatch):
    shutil.copytree(unpacked[0], tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)

    def find(model="model", **trainer):
        tree = unpacked[1].model_dump()
        tree["actor_rollout_ref"]["model"]["path"] = model
        tree["trainer"] |= trainer
        (prepared := Preparation(type(unpacked[1])(**tree), 0)).find_start()
        return prepared

    return find


def save_again(found):
    """The same checkpoint, as today's code would have described it."""
    identity = replace(found.identity, base_fingerprint=found.start.identity.base_fingerprint)
    files = json.loads((found.start.folder / names.MANIFEST).read_text())["files"]
    manifest.commit(
        found.start.folder.rename(found.start.folder.with_name("again")), found.start.progress, identity, [], files
    )


def edit(path, old, new):
    text = Path(path).read_text()
    assert old in text
    Path(path).write_text(text.replace(old, new, 1))


@pytest.mark.parametrize("newest_format", [False, True])
def test_edits_that_change_results_are_named(prepare, newest_format):
    if newest_format:
        save_again(prepare())
    edit("model/chat_template.jinja", "bot:", "bot: ")
    edit("model/tokenizer.json", '"a":', '"A":')
    edit("model/generation_config.json", "3\n", "5\n")
    edit("model/config.json", "10000.0", "5.0")
    edit("rules.py", "isdigit", "isalpha")
    keys = ["model.chat_template", "model.tokenizer", "model.stop_token_ids", "reward.code", "algorithm.filter_code"]
    keys += ["model.config"] * newest_format
    assert all(f"  {key}: " in str(prepare().refusal) for key in keys)
    assert prepare(allow_changes=keys).refusal is None


def test_harmless_changes_pass(prepare):
    found = prepare("./model/")
    assert (found.start.progress.step, found.refusal) == (2, None)
    save_again(found)
    edit("reward.py", "import rules", '"""Digits."""\nimport rules  # beside it')
    config = Path("model/config.json")
    config.write_text(json.dumps(dict(reversed(json.loads(config.read_text()).items()))))
    rows = map(json.loads, Path("train.jsonl").read_text().splitlines())
    Path("train.jsonl").write_text("\n".join(json.dumps(row, sort_keys=True) for row in rows))
    Path("model").rename("moved")
    assert prepare("moved/").refusal is None


def test_a_named_checkpoint_needs_no_mode():
    settings = ["actor_rollout_ref.model.path=m", "data.train_files=d", "trainer.resume_from_path=run/global_step_1"]
    assert load_config(settings)[0].trainer.resume_mode == "resume_path"
    with pytest.raises(UserError, match="does not go with"):
        load_config([*settings, "trainer.resume_mode=disable"])


def test_a_job_that_the_first_format_began_from_a_named_checkpoint_is_requeued(prepare):
    named = {"resume_mode": "resume_path", "resume_from_path": "gone/global_step_1"}
    edit("lora/config.yaml", "resume_from_path: null", "resume_from_path: gone/global_step_1")
    assert prepare(**named).start.progress.step == 2
    assert "To go on with it, set trainer.resume_mode=auto" in str(prepare(resume_mode="disable").refusal)


def test_a_source_without_a_scorer_needs_a_reward_of_ones_own(prepare):
    settings = ["actor_rollout_ref.model.path=model", "data.train_files=train.csv", "data.data_source=searchR1_nq"]
    settings += ["data.max_prompt_length=40", "data.max_response_length=8"]
    Preparation(load_config([*settings, "reward.custom_reward_function.path=reward.py"])[0], 0).read_inputs()
    with pytest.raises(UserError, match="'searchR1_nq'"):
        Preparation(load_config(settings)[0], 0).read_inputs()
