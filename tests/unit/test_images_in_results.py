"""Images in what servers return, in rewards' arguments, and in a run folder's files."""

import asyncio
import base64
import copy
import io
import json
import pickle

import numpy as np
import PIL.Image
import pytest

from verl_ext.checkpoint import names
from verl_ext.checkpoint.ownership import dumps_after
from verl_ext.config.plan import make_plan
from verl_ext.config.schema import Config
from verl_ext.core.content import LazyPicture, data_url
from verl_ext.core.images import Image
from verl_ext.core.task import Task
from verl_ext.core.thumbnails import thumbnail_of
from verl_ext.environments.tool_loop import with_shortened_text
from verl_ext.rewards.request import RewardRequest
from verl_ext.rewards.runner import RewardRunner
from verl_ext.tools.results import parts_of_observation
from verl_ext.tracking.report_answers import describe_dumps
from verl_ext.tracking.report_values import short_text

RED, BLUE = (Image.of_pil(PIL.Image.new("RGB", (3, 2), colour)) for colour in ("red", "blue"))
QUESTION = {"role": "user", "content": f"{RED.mark}What?"}
TASK = Task(0, 0, [1], QUESTION["content"], "", "", {}, [QUESTION], row={"image": RED}, images={RED.digest: RED})
TURNS = [{"role": "assistant", "content": "a"}, {"role": "tool", "content": f"b{BLUE.mark}"}]
REQUEST = RewardRequest(
    task=TASK, response="a", seed=0, conversation=[QUESTION, *TURNS], conversation_images={BLUE.digest: BLUE}
)


@pytest.mark.parametrize("value", [data_url(RED), base64.b64encode(RED.data).decode(), np.asarray(RED.open()).tolist()])
def test_an_observation_has_its_image_in_place(value):
    assert parts_of_observation({"screenshot": value, "n": 1}) == ('{"screenshot": ', RED, ', "n": 1}')


def test_other_fields_of_an_observation_are_no_images():
    assert not parts_of_observation({"board": [[[1, 2, 3]]], "image": [[[1, 2, 300]]], "path": "/9j/a"})


def test_a_cut_keeps_images_in_their_order_and_whole():
    def cut(side):
        parts = with_shortened_text([RED, "abc", BLUE, "def", RED], 2, side)
        return "".join(part if isinstance(part, str) else "RB"[part == BLUE] for part in parts)

    assert list(map(cut, ["left", "right", "middle"])) == [
        "RB(truncated)...efR",
        "RabB...(truncated)R",
        "RaB...(truncated)...fR",
    ]
    assert short_text(f"a{RED.mark}bc{BLUE.mark}d", 8) == f"a{RED.mark} [… 2 characters left out …] {BLUE.mark}d"


def test_a_lazy_picture_is_like_a_decoded_one():
    for use in (np.asarray, copy.deepcopy, lambda picture: pickle.loads(pickle.dumps(picture)), PIL.Image.Image.copy):
        assert np.array_equal(use(LazyPicture(RED)), RED.open())
    LazyPicture(RED).save(file := io.BytesIO(), "PNG")
    assert Image.of(file.getvalue()).open() == RED.open() == LazyPicture(RED).resize((3, 2))


def arguments_of(parameters, folder):
    """Return what a reward with these parameters is called with."""
    (file := folder / "reward.py").write_text(
        f"def compute_score({parameters}):\n    calls.append(locals())\ncalls = []"
    )
    settings = make_plan(Config(reward={"custom_reward_function": {"path": str(file)}}), 0).reward
    asyncio.run(RewardRunner(settings).begin([REQUEST]))
    return settings.parts[0].code.module().calls[0]


def test_rewards_get_pictures_that_are_decoded_only_when_used(tmp_path, monkeypatch):
    opened, decode = [], Image.open
    monkeypatch.setattr(Image, "open", lambda image: opened.append(image) or decode(image))
    verl = arguments_of("solution_str, prompt, messages, images", tmp_path)
    (tmp_path / "trl").mkdir()
    trl = arguments_of("prompts, completions, **kwargs", tmp_path / "trl")
    assert not opened and verl["prompt"] == "<image>What?" and RED.digest not in repr([verl, trl])
    assert [image.getpixel((0, 0)) for image in verl["images"]] == [(255, 0, 0), (0, 0, 255)] and opened == [RED, BLUE]
    for question, answer, result in (verl["messages"], trl["prompts"][0] + trl["completions"][0]):
        assert question["content"][1] == {"type": "text", "text": "What?"} and answer == TURNS[0]
        assert question["content"][0]["image"].tobytes() == trl["kwargs"]["image"][0].tobytes() == RED.open().tobytes()
        assert result["content"][1]["image"].tobytes() == BLUE.open().tobytes()
    assert [message["content"] for message in REQUEST.text_messages] == ["[image]What?", "a", "b[image]"]


def write(run_dir, path, content):
    (file := run_dir / path).parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(content)
    return file


def dump(run_dir, folder, step, image):
    line = {"draw": step, "prompt": image.mark, "images": [{"digest": image.digest, "size": [3, 2]}]}
    return write(run_dir, names.dump(folder, step), json.dumps(line).encode())


def test_an_image_is_deleted_with_the_last_step_that_names_it_and_a_users_never(tmp_path):
    files = {}
    for image in (RED, BLUE):
        thumbnail = write(tmp_path, names.thumbnail(image.digest), thumbnail_of(image))
        files[image] = {thumbnail, write(tmp_path, names.recorded_image(image.digest), image.data)}
    steps = [
        {dump(tmp_path, folder, step, image) for folder in (names.ROLLOUTS, names.RECORDED_ROLLOUTS)}
        for step, image in enumerate([RED, BLUE, RED])
    ]
    RED.open().save(tmp_path / names.thumbnail("0" * 32))
    assert set(dumps_after(tmp_path, 1)) == steps[2]
    assert set(dumps_after(tmp_path, 0)) == steps[1] | steps[2] | files[BLUE]
    assert set(dumps_after(tmp_path, None)) == set().union(*steps, *files.values())


def test_the_report_holds_the_newest_thumbnails_that_fit_and_no_other_file(tmp_path):
    for step, image in enumerate([RED, BLUE]):
        dump(tmp_path, names.ROLLOUTS, step, image)
        write(tmp_path, names.thumbnail(image.digest), thumbnail_of(image))

    def shown(budget):
        dumps = describe_dumps(tmp_path / names.ROLLOUTS, budget)
        return [digest for digest, image in dumps["images"].items() if "jpeg" in image], dumps["note"]

    assert shown(10**6) == ([BLUE.digest, RED.digest], "")
    room_for_one = len(base64.b64encode(thumbnail_of(BLUE)))
    assert shown(room_for_one) == ([BLUE.digest], "1 of 2 images are left out for size. They are in thumbnails/.")
    RED.open().save(tmp_path / names.thumbnail(RED.digest))
    assert shown(10**6)[0] == [BLUE.digest]
