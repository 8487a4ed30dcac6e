"""Rows with images: how they are read, checked, measured and fingerprinted."""

import base64
import csv
import functools
import json
import re
import shutil
from collections import Counter
from importlib.util import find_spec
from pathlib import Path

import fsspec
import numpy as np
import PIL.Image
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import verl_ext
from tests.data_files import verl_row, write
from tests.plans import spell, tiny_plan
from tests.tiny import save_tiny
from tests.vision_families import VISION_FAMILIES, noise, noise_image, save_vision_family
from verl_ext.core.errors import UserError
from verl_ext.core.images import Image
from verl_ext.data import image_scan
from verl_ext.data.chat_template import ChatTemplate
from verl_ext.data.image_lengths import ESTIMATE_ERROR, estimate_lengths
from verl_ext.data.processor import Processor
from verl_ext.data.sources.objects import read_object
from verl_ext.data.sources.pictures import Pictures
from verl_ext.data.stream import open_data
from verl_ext.data.tokenizer import load_tokenizer
from verl_ext.rewards.builtin import scorer_for

CAT, DOG = noise_image(0), noise_image(1, (56, 140))
BASE64 = base64.b64encode(CAT.data).decode()
URL = f"data:image/png;base64,{BASE64}"
TEMPLATES = Path(find_spec("trl").origin).with_name("chat_templates")


@pytest.fixture(scope="module")
def family(tmp_path_factory):
    return functools.cache(lambda name: save_vision_family(tmp_path_factory.mktemp(name), name))


@pytest.fixture
def load(family, tmp_path):
    """Opens rows from a file beside cat.png and dog.png; or from Python, if the name is None."""
    write(tmp_path / "cat.png", CAT.data)
    write(tmp_path / "dog.png", DOG.data)

    def load(rows, *settings, name="a.jsonl", model=None):
        plan = tiny_plan(model or family("qwen2_5_vl"), "data.val_split=0", "data.shuffle=false", *settings)
        if isinstance(rows, str):
            entry = rows
        else:
            entry = str(write(tmp_path / name, rows)) if name else read_object("rows", rows)
        return open_data(plan.data.replace(training=[entry], validation=plan.config.data.val_files))

    return load


def row(question="<image>?", **cells):
    return {"question": question, "answer": "1"} | cells


def shown(task):
    """The prompt's messages, with the names of the two images for their marks."""
    text = "|".join(message["content"] for message in task.messages)
    assert [span.digest for span in task.image_spans] == re.findall(r"<image:(\w+)>", text)
    return text.replace(CAT.mark, "CAT").replace(DOG.mark, "DOG")


@pytest.mark.parametrize(
    ("name", "entries"),
    [
        ("a.jsonl", ["cat.png", "./cat.png", URL, BASE64, {"image": "cat.png"}, {"bytes": None, "path": "cat.png"}]),
        ("a.parquet", [CAT.data]),
        ("a.parquet", [{"bytes": CAT.data, "path": "gone.png"}, {"bytes": None, "path": "cat.png"}]),
        (None, [noise(0), CAT.data, {"image": noise(0)}, {"bytes": CAT.data}]),
    ],
)
def test_each_way_to_store_an_image_beside_rows_of_text(load, name, entries):
    data = load([row("<image> is a tag", image=None), *(row(image=entry) for entry in entries)], name=name)
    assert data.has_images
    assert "has <image>, but the row has no image" in data.warnings[0]
    assert data.train.task(0).messages[0]["content"] == "<image> is a tag"
    assert not data.train.task(0).images
    for draw in range(1, len(entries) + 1):
        task = data.train.task(draw)
        assert (shown(task), task.row["image"], task.images, task.extra_info) == ("CAT?", CAT, {CAT.digest: CAT}, {})


def test_datasets_with_an_image_feature_and_lists_in_csv(load, tmp_path):
    import datasets

    features = datasets.Features(question=datasets.Value("string"), answer=datasets.Value("string"))
    features["images"] = datasets.List(datasets.Image())
    rows = [row("<image> or <image>?", images=[noise(0), DOG.open()]), row("Text", images=[])]
    dataset = datasets.Dataset.from_list(rows, features)
    dataset.to_parquet(tmp_path / "d.parquet")
    with (tmp_path / "a.csv").open("w") as file:
        lines = [list(rows[0]), ["<image> or <image>?", 1, ["cat.png", "dog.png"]], ["Text", 1, ""]]
        csv.writer(file).writerows(lines)
    sources = (
        dataset,
        dataset.with_transform(dict),
        dataset.to_pandas(),
        str(tmp_path / "d.parquet"),
        str(tmp_path / "a.csv"),
    )
    for source in sources:
        first, second = map(load(source, name=None).train.task, (0, 1))
        assert [image.open() for image in first.row["images"]] == [CAT.open(), DOG.open()]
        assert (len(first.image_spans), second.images) == (2, {})


def blocks(*content, **cells):
    return verl_row([{"type": "text", "text": part} if isinstance(part, str) else part for part in content], **cells)


def test_where_images_go(load):
    turns = [{"role": "system", "content": "S"}, {"role": "user", "content": "Q"}]
    cases = {
        "S|CATDOGQ": verl_row("", images=["cat.png", "dog.png"]) | {"prompt": turns},
        "aDOG|bCATCAT": verl_row("", images=["dog.png", "cat.png", "cat.png"])
        | {"prompt": [turns[0] | {"content": "a<image>"}, turns[1] | {"content": "b<image><image>"}]},
        "a\nbDOG<image>": blocks("a", "b", {"type": "image"}, "<image>", images=["dog.png"]),
        "CATaDOG": blocks({"type": "image_url", "image_url": {"url": URL}}, "a", {"type": "image"}, images=["dog.png"]),
        "DOGCAT": blocks({"type": "image", "path": "dog.png"}, {"type": "input_image", "image_url": URL}),
    }
    data = load(list(cases.values()))
    assert [shown(data.train.task(draw)) for draw in range(len(cases))] == list(cases)
    assert data.train.task(4).row["prompt"][0]["content"][1] == {"type": "image", "image": CAT}
    in_parquet = load([blocks("a"), blocks({"type": "image", "image": {"bytes": CAT.data}})], name="a.parquet")
    assert shown(in_parquet.train.task(1)) == "CAT"
    without_text = load([{"scan": "cat.png", "label": "1"}], "data.image_key=scan", "data.prompt_template=What is it?")
    assert shown(without_text.train.task(0)) == "CATWhat is it?"


def test_paths_follow_a_data_file_on_another_file_system(load):
    memory = fsspec.filesystem("memory")
    memory.pipe({"/images/rows/a.jsonl": json.dumps(row(image="../dog.png")).encode(), "/images/dog.png": DOG.data})
    assert shown(load("memory://images/rows/a.jsonl").train.task(0)) == "DOG?"
    memory.rm("/images", recursive=True)


def test_verls_sizing_keys_resize_as_qwens_processor_would(load):
    from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

    bounds = [{"max_pixels": 5000}, {"min_pixels": 20000}]
    others = [{"max_pixels": 20000}, {"resized_width": 56, "resized_height": 28}]
    data = load([row(images=[{"image": "cat.png"} | sizing]) for sizing in bounds + others])
    sizes = [data.train.task(draw).row["images"][0].size for draw in range(4)]
    expected = [smart_resize(84, 112, 28, **{"min_pixels": 1} | bound)[::-1] for bound in bounds]
    assert sizes == [*expected, (112, 84), (56, 28)]


@pytest.mark.parametrize(
    ("bad", "setting", "message"),
    [
        (row(images=["gone.png"]), None, "image 1 of 'images' cannot be used: there is no file 'gone.png'"),
        (row(images=["half.png"]), None, "it is damaged"),
        (row(images=["a.jsonl"]), None, "it is no PNG"),
        (row(images=[None]), None, "it is empty"),
        (row(images="n/a"), None, "there is no file 'n/a'"),
        (row(images=["http://127.0.0.1:1/a.png"]), None, "is a URL"),
        (row(images=["cat.png", "dog.png"]), None, r"1 <image> mark\(s\), but 'images' has 2"),
        (row("<image><image>", images=["cat.png"]), None, "2 <image> mark"),
        (row([{"role": "user", "content": [{"type": "image"}]}]), None, "but the row has no images"),
        (row(images=["cat.png"], image="dog.png"), None, "both 'images' and 'image'"),
        (row(images=["cat.png"], image_2="dog.png"), None, "'image_2' holds an image"),
        (row(images=["cat.png"], videos=["a.mp4"]), None, "'videos' holds video or audio"),
        (row(images=["slim.png"]), None, "the model's processor refuses its 1 x 300 pixels"),
        (row(images=["cat.png"]), "data.max_image_pixels=9000", "it has 112 x 84 pixels"),
        (
            row("?", images=["cat.png"] * 2),
            "rollout.limit_images=1",
            "more than actor_rollout_ref.rollout.limit_images",
        ),
    ],
)
def test_a_faulty_row_is_named_at_start_up(load, tmp_path, monkeypatch, bad, setting, message):
    monkeypatch.setattr(image_scan, "DECODED_ROWS", 1)  # so the faulty row is not among those
    write(tmp_path / "half.png", CAT.data[:-60])
    PIL.Image.new("RGB", (1, 300)).save(tmp_path / "slim.png")
    with pytest.raises(UserError, match=f"a.jsonl, line 2: .*{message}"):
        load([row(images=["dog.png"]), bad, row(images=["dog.png"])], *filter(None, [setting]))


def test_a_model_without_a_tower_and_a_wrong_key_are_refused(load, tmp_path):
    with pytest.raises(UserError, match=r"line 2: The run has images, but .* has no vision tower"):
        load([row(), row(image="cat.png")], model=save_tiny(tmp_path / "model"))
    with pytest.raises(UserError, match="No data file has the column 'scan'"):
        load([row()], "data.image_key=scan")
    assert not load([row(images=[])], "data.image_key=images").has_images


def test_a_transform_adds_and_changes_images(load, tmp_path):
    def transformed(code, rows, **options):
        path = write(tmp_path / f"t{len(code)}.py", f"def transform(row):\n    return row | {code}\n")
        return load(rows, f"data.transform.path={path}", **options)

    def by_name():
        return transformed("{'image': row['pet'] + '.png'}", [row(pet="cat"), row(pet="dog")])

    before = by_name()
    assert (before.has_images, shown(before.train.task(1))) == (True, "DOG?")
    write(tmp_path / "dog.png", CAT.data)
    assert by_name().train.fingerprint != before.train.fingerprint
    turned = transformed("{'image': row['image'].rotate(90, expand=True)}", [row(image=noise(0))], name=None)
    assert turned.train.task(0).row["image"].open() == noise(0).rotate(90, expand=True)


def test_the_fingerprint_follows_the_images_and_not_their_place(load, tmp_path):
    rows = [row(image="cat.png"), row(blocks({"type": "image", "image": "dog.png"})["prompt"])]
    first = load(rows).train.fingerprint
    shutil.copytree(tmp_path, moved := tmp_path.with_name(f"{tmp_path.name}-moved"))
    assert load(str(moved / "a.jsonl")).train.fingerprint == first
    prints = {first}
    for file in ("cat.png", "dog.png"):
        write(moved / file, noise_image(2).data)
        prints.add(load(str(moved / "a.jsonl")).train.fingerprint)
    assert len(prints) == 3


def test_the_same_question_of_another_image_is_no_copy(load, tmp_path):
    validation = write(tmp_path / "v.jsonl", [row(image="dog.png"), row(image=URL)])
    [warning] = load([row(image="cat.png")], f"data.val_files=[{validation}]").warnings
    assert re.match(r"1 of 2 validation prompts also occur in training .*line 2", warning)
    rows = [row(image=noise(seed // 2)) for seed in range(8)]
    assert len(load(rows, "data.val_split=0.1", name=None).train) == 6


def test_the_length_check_counts_an_images_tokens(load):
    rows = [row(image=noise(0, (28 * side, 28))) for side in range(1, 21)]
    length = len(load(rows, name=None).train.task(19).token_ids)
    assert length == len(load([row("?")]).train.task(0).token_ids) + 20 + 2
    load(rows, f"data.max_prompt_length={length}", name=None)
    with pytest.raises(UserError, match=rf"^2 of 20 .* has {length} tokens with its images \(rows, row 20\)"):
        load(rows, f"data.max_prompt_length={length - 2}", name=None)
    data = load(rows, f"data.max_prompt_length={length - 1}", "data.filter_overlong_prompts=true", name=None)
    assert [data.train.task(draw).token_ids is None for draw in (18, 19)] == [False, True]


@pytest.mark.parametrize("name", VISION_FAMILIES)
def test_estimated_lengths_are_close_to_the_processors(family, name):
    if name == "mistral3":
        pytest.importorskip("torchvision")
    processor = Processor(tiny_plan(family(name)).model)
    sizes = set(map(tuple, np.random.default_rng(0).integers(30, 300, (40, 2)).tolist()))
    estimates = estimate_lengths(processor, sizes, processor.length)
    assert processor.expansion.cache_info().misses <= 12
    error = (
        ESTIMATE_ERROR if name == "idefics3" else 0.2 if name == "mistral3" else 0
    )  # whose tiny images are mostly breaks
    assert estimates == pytest.approx({size: processor.length(size) for size in sizes}, rel=error, abs=int(error > 0))


@pytest.mark.parametrize("name", ["qwen2_5_vl", "idefics3"])
def test_truncation_cuts_only_text(load, family, name):
    rows = [row(f"{'a' * 20}<image>{'b' * 20}<image>{'c' * 9000}", images=["cat.png", "dog.png"])]
    whole = load(rows, "data.max_prompt_length=10000", model=family(name))
    special, uncut = set(whole.tokenizer.added_tokens_decoder), whole.train.task(0)
    framing = [token for token in uncut.token_ids[1:] if token in special]
    needed = sum(stop - start for start, stop, _ in uncut.image_spans) + 16
    for side, start, end in [("left", "", "bot:"), ("right", "<bos>user", ""), ("middle", "<bos>", "bot:")]:
        task = load(rows, f"data.max_prompt_length={needed}", f"data.truncation={side}", model=family(name)).train.task(
            0
        )
        assert len(task.token_ids) == needed
        assert [token for token in task.token_ids if token in set(framing)] == framing
        items = [
            [part for part in prompt.model_input.chunks() if not isinstance(part, list)] for prompt in (task, uncut)
        ]
        assert items[0] == items[1]
        assert task.text.startswith(start)
        assert task.text.endswith(end)
    with pytest.raises(UserError, match="line 1: its images alone take"):
        load(rows, f"data.max_prompt_length={needed - 16}", "data.truncation=left", model=family(name))


@pytest.mark.parametrize(
    ("name", "published"),
    [
        *[("qwen2_5_vl", "qwen2_5_vl"), ("qwen3_vl", "qwen3_vl"), ("qwen3_5", "qwen3_5_think"), ("gemma3", "gemma3")],
        *[("gemma4", "gemma4"), ("llava", "llava_next"), ("idefics3", "idefics3"), ("idefics3", "smolvlm")],
    ],
)
def test_published_templates_give_the_stock_processors_tokens(family, tmp_path, name, published):
    """The template is in the processor's file alone, as older models have it."""
    folder = Path(shutil.copytree(family(name), tmp_path / "model"))
    (folder / "chat_template.jinja").unlink()
    write(folder / "chat_template.json", json.dumps({"chat_template": (TEMPLATES / f"{published}.jinja").read_text()}))
    settings = tiny_plan(folder).data
    template = ChatTemplate(settings, load_tokenizer(settings.model))
    conversations = [
        [("user", ["Text alone"])],
        [("system", ["Be brief."]), ("user", ["Text"]), ("assistant", ["Yes"]), ("user", ["More"])],
        [("user", [CAT, "What is it?"])],
        [
            ("system", ["Be brief."]),
            ("user", ["This ", CAT, " or ", DOG]),
            ("assistant", ["Yes"]),
            ("user", [CAT, "Now?"]),
        ],
    ]
    for turns in conversations:
        ours = [
            {"role": role, "content": "".join(getattr(part, "mark", part) for part in parts)} for role, parts in turns
        ]
        theirs = [{"role": role, "content": list(map(stock_block, parts))} for role, parts in turns]
        if published == "gemma4" and turns[0][0] == "system":  # It adds a space to a block, but not to a text.
            theirs[0] = ours[0]
        stock = template.processor.stock
        text = stock.apply_chat_template(theirs, add_generation_prompt=True)
        pictures = [part.open() for _, parts in turns for part in parts if isinstance(part, Image)]
        [expected] = stock(text=[text], images=[pictures] if pictures else None, add_special_tokens=False)["input_ids"]
        assert template.encode(ours, images={CAT.digest: CAT, DOG.digest: DOG})[1].tokens == list(expected), turns


def stock_block(part):
    return {"type": "image"} if isinstance(part, Image) else {"type": "text", "text": part}


def test_the_dry_run_a_resume_and_eval_see_the_images(family, tmp_path, capsys):
    model = shutil.copytree(family("qwen2_5_vl"), tmp_path / "model")
    write(tmp_path / "cat.png", CAT.data)
    file = write(tmp_path / "a.jsonl", [row("Is <image> a cat?", image="cat.png"), row("Text")])
    sizes = "data.max_response_length=2", "data.train_batch_size=2", "rollout.n=2", "actor.ppo_mini_batch_size=null"
    local = (
        "trainer.runtime=local",
        "reward.num_workers=0",
        "rollout.name=torch",
        f"trainer.default_local_dir={tmp_path}/run",
    )
    sizes += ("data.max_prompt_length=100",)
    once = "trainer.total_training_steps=1", "data.val_split=0", "algorithm.filter_groups.enable=false"
    settings = spell([f"model.path={model}", *sizes, *local, *once])

    def dry_run(*more, data=file):
        verl_ext.train(*settings, *spell(more), "trainer.dry_run=true", data=data)
        return capsys.readouterr().out

    plan = dry_run()
    assert "Is <|vision_start|>[image 1]<|vision_end|> a cat?bot:\nImage 1: 112 x 84 pixels, 12 tokens" in plan
    assert "the vision tower is frozen" in plan
    assert "the vision tower is trained" in dry_run("actor.freeze_vision_tower=false")
    assert "With LoRA the vision tower stays frozen" in dry_run("actor.freeze_vision_tower=false", "model.lora_rank=2")
    assert "Without effect in a run without images: data.image_key" in dry_run(
        "data.image_key=images", data=[row("?")] * 2
    )

    verl_ext.train(*settings, "data.dataloader_num_workers=1", data=file)
    assert "goes on from step 1" in dry_run()
    write(tmp_path / "cat.png", noise_image(3).data)
    with pytest.raises(UserError, match=r"data\.train_files"):
        dry_run()
    write(tmp_path / "cat.png", CAT.data)
    stored = json.loads((model / "preprocessor_config.json").read_text())
    write(model / "preprocessor_config.json", json.dumps(stored | {"image_mean": [0.1, 0.1, 0.1]}))
    with pytest.raises(UserError, match=r"model\.processor"):
        dry_run()

    def has_image(prompts, completions, image, **_):
        return [float(picture is not None) for picture in image]

    scores = verl_ext.evaluate(model, *spell(sizes), "reward.num_workers=0", data=file, reward=has_image)
    assert scores["default"]["avg_at_k"]["mean"] == 0.5


def test_the_pictures_show_their_counts_and_the_control_does_not():
    def counted(picture):
        """Count the cells whose centre is coloured."""
        return int((np.asarray(picture.open())[85::171, 85::171].min(axis=-1) < 255).sum())

    pictures, pairs = {}, {}
    for split in Pictures.SPLITS:
        rows = list(map(Pictures(split, split).row, range(48)))
        pictures[split] = [Image.of(row["images"][0]) for row in rows]
        truths = [int(row["reward_model"]["ground_truth"]) for row in rows]
        pairs[split] = Counter(zip(truths, map(counted, pictures[split]), strict=True))
    assert pairs["train"] == pairs["validation"] == {(count, count): 12 for count in range(1, 5)}
    assert list(pairs["shuffled"].values()) == [3] * 16
    assert len({*pictures["train"], *pictures["validation"]}) == 96
    assert set(pictures["shuffled"]) == set(pictures["validation"])
    replies = [(" 3", False), ("3", True), ("3.", False), ("2", False)]
    assert [scorer_for("pictures")(reply, "3", truncated)["score"] for reply, truncated in replies] == [1, 0, 0, 0]


def dry_run(model, rows, tmp_path, *settings):
    write(tmp_path / "cat.png", CAT.data)
    sizes = "data.val_split=0", "data.train_batch_size=1", "data.max_prompt_length=100", "data.max_response_length=2"
    file = write(tmp_path / "a.jsonl", rows)
    given = f"model.path={model}", f"data.train_files={file}", f"trainer.default_local_dir={tmp_path}/run"
    verl_ext.train(*spell([*sizes, *given, "trainer.dry_run=true", "reward.num_workers=0", *settings]))


@pytest.mark.parametrize(
    ("unread", "sign"),
    [({"file_name": "cat.png"}, "'file_name' names an image file"), ({"question": "<image>?"}, "no row has an image")],
)
def test_a_model_that_reads_images_does_not_answer_without_them_unasked(family, tmp_path, unread, sign):
    rows = [{"question": "What is it?", "answer": "cat"} | unread]
    with pytest.raises(UserError, match=sign):
        dry_run(family("qwen2_5_vl"), rows, tmp_path)
    dry_run(family("qwen2_5_vl"), rows, tmp_path, "model.reads_images=false")


def test_the_name_of_a_file_that_does_not_exist_is_only_text(load):
    assert load([row("Rename it", old_name="absent.png")]).unread_images is None


def test_deep_images_that_come_out_almost_black_get_a_warning(load, tmp_path):
    ramp = np.linspace(0, 1, 64 * 64).reshape(64, 64)
    PIL.Image.fromarray((ramp * 4095).astype(np.uint16)).save(tmp_path / "12.png")
    PIL.Image.fromarray((ramp * 1.02).astype(np.float32)).save(tmp_path / "float.tif")
    assert np.asarray(Image.of((tmp_path / "float.tif").read_bytes()).open()).mean() == pytest.approx(130, abs=1)
    [warning] = load([row("One", image="float.tif"), row("Two", image="12.png")]).warnings
    assert "line 2" in warning and "almost black" in warning


def test_a_class_label_as_the_answer_gets_a_warning(load, tmp_path):
    features = {"label": {"names": ["cat", "dog"], "_type": "ClassLabel"}, "question": {"dtype": "string"}}
    table = pa.Table.from_pylist([{"question": "What is it?", "label": 1}])
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    pq.write_table(table.replace_schema_metadata(metadata), tmp_path / "a.parquet")
    assert "number of a class" in load(str(tmp_path / "a.parquet")).warnings[0]


def test_tiles_that_do_not_fit_their_tokens_are_refused_at_start_up(load, family):
    with pytest.raises(UserError, match=r"^data\.mm_processor_kwargs: .*image_seq_len is 1\."):
        load([row("What?", image="cat.png")], "data.mm_processor_kwargs.image_seq_len=1", model=family("idefics3"))
