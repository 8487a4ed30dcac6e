"""What a resume notices and what it lets pass, for a checkpoint of the first format and for one of today's."""

import json
import shutil
from pathlib import Path

import pytest

from tests.releases import ARCHIVES, unpack
from verl_ext.checkpoint import manifest, names
from verl_ext.config.loading import load_config
from verl_ext.config.plan import make_plan
from verl_ext.run.outset import find_outset


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    arguments = unpack(ARCHIVES[0], folder := tmp_path_factory.mktemp("release"))["lora"]
    return folder, load_config(arguments)[0]


@pytest.fixture
def outset(unpacked, tmp_path, monkeypatch):
    shutil.copytree(unpacked[0], tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)

    def find(model="model", **trainer):
        tree = unpacked[1].model_dump()
        tree["actor_rollout_ref"]["model"]["path"] = model
        tree["trainer"] |= trainer
        return find_outset(make_plan(type(unpacked[1])(**tree), 0))

    return find


def save_again(found):
    """The same checkpoint, as today's code would have described it."""
    found.start.state.settings = found.settings
    files = json.loads((found.start.folder / names.MANIFEST).read_text())["files"]
    manifest.publish(found.start.folder.rename(found.start.folder.with_name("again")), found.start.state, files)


def edit(path, old, new):
    text = Path(path).read_text()
    assert old in text
    Path(path).write_text(text.replace(old, new, 1))


@pytest.mark.parametrize("newest_format", [False, True])
def test_edits_that_change_results_are_named(outset, newest_format):
    if newest_format:
        save_again(outset())
    edit("model/chat_template.jinja", "bot:", "bot: ")
    edit("model/tokenizer.json", '"a":', '"A":')
    edit("model/generation_config.json", "3\n", "5\n")
    edit("model/config.json", "10000.0", "5.0")
    edit("rules.py", "isdigit", "isalpha")
    keys = ["model.chat_template", "model.tokenizer", "model.stop_token_ids", "reward.code", "algorithm.filter_code"]
    keys += ["model.config"] * newest_format
    assert all(f"  {key}: " in str(outset().refusal) for key in keys)
    assert outset(allow_changes=keys).refusal is None


def test_harmless_changes_pass(outset):
    found = outset("./model/")
    assert "goes on from step 2" in found.describe()
    save_again(found)
    edit("reward.py", "import rules", '"""Digits."""\nimport rules  # beside it')
    config = Path("model/config.json")
    config.write_text(json.dumps(dict(reversed(json.loads(config.read_text()).items()))))
    rows = map(json.loads, Path("train.jsonl").read_text().splitlines())
    Path("train.jsonl").write_text("\n".join(json.dumps(row, sort_keys=True) for row in rows))
    Path("model").rename("moved")
    assert "goes on from step 2" in outset("moved/").describe()


def test_a_named_checkpoint_without_its_mode_is_only_a_note(unpacked):
    settings = ["actor_rollout_ref.model.path=m", "data.train_files=d", "trainer.resume_from_path=anywhere"]
    assert load_config(settings)[1] == ["Without effect without resume_mode=resume_path: trainer.resume_from_path."]


def test_a_job_that_the_first_format_began_from_a_named_checkpoint_is_requeued(outset):
    named = {"resume_mode": "resume_path", "resume_from_path": "gone/global_step_1"}
    edit("lora/config.yaml", "resume_from_path: null", "resume_from_path: gone/global_step_1")
    assert outset(**named).start.state.step == 2
    assert "To go on with it, set trainer.resume_mode=auto" in str(outset(resume_mode="disable").refusal)
