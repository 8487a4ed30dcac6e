"""The digests that earlier formats stored can still be computed."""

import json

import pytest

from tests.data_files import CLEAN, chat, loader, verl_row
from tests.unit.test_data_fingerprint import reordered
from verl_ext.checkpoint.migrations.format_1_data import format_1_fingerprint
from verl_ext.checkpoint.migrations.settings import truncated_without_masks
from verl_ext.checkpoint.migrations.tensor_names import NameMatcher


def twins(*spellings, **more):
    """Questions that come in several spellings, which the split may or may not take for copies."""
    return [{"prompt": spell(f"q{n} ?"), "answer": "1"} | more for n in range(8) for spell in spellings]


SPLIT = {"val_split": 0.2, "shuffle": True, "seed": 3}
PADDED = "question;answer\n" + "".join(f'"  q{n}\xa0";" {n}"\n q{n} ;{n}\n" ";""\n' for n in range(8))
VERL = [reordered(verl_row(f"q{n % 7}", extra_info={"z": n / 2, "a": [True, None]})) for n in range(12)]
FORMAT_1 = {
    "plain.csv": (CLEAN, {}),
    "padded.csv": (PADDED, SPLIT),
    "subset.csv": (PADDED, SPLIT | {"train_max_samples": 3}),
    "verl.jsonl": (VERL, SPLIT),
    "verl.parquet": (VERL, SPLIT),
    "bytes.parquet": (twins(str.encode, lambda text: text.replace(" ", "\xa0").encode()), SPLIT),
    "text.jsonl": (twins(str, chat, lambda text: repr(chat(text)), lambda text: json.dumps(chat(text))), SPLIT),
    "text.parquet": (twins(lambda text: json.dumps(chat(text)), extra_info='{"b": 1,  "a": 2}'), SPLIT),
    "template.jsonl": (
        twins(str, x={"b": 1, "a": 2}) + twins(str, x={"a": 2, "b": 1}),
        SPLIT | {"prompt_template": "{prompt} {x}"},
    ),
}
# The start of the training and the validation fingerprint, as the code that wrote format 1 computed them.
RECORDED = {
    "plain.csv": "b00a6f639c2707d0",
    "padded.csv": "0cbce5ee014f7de8 89f50d73bdae985d",
    "subset.csv": "9c2f3bca37ab2835 89f50d73bdae985d",
    "verl.jsonl": "2ddcca158320ec5c a496fd4fc05c7935",
    "verl.parquet": "c0dd5107de23238f cc93df6728e1d7c4",
    "bytes.parquet": "ca7e20ef553df747 09504865435ed129",
    "text.jsonl": "019f9abce453d14e 2e30da859892a36e",
    "text.parquet": "f939ecc8abbc3dde 92b7c70d548bcd4f",
    "template.jsonl": "cafe11a183789509 b6a228b1f112fbdd",
}


@pytest.mark.parametrize("name", FORMAT_1)
def test_format_1_fingerprints_never_change(tmp_path, name):
    content, options = FORMAT_1[name]
    data = loader(tmp_path)(content, name, **options)
    streams = filter(None, [data.train, data.validation])
    assert " ".join(format_1_fingerprint(stream, "")[:16] for stream in streams) == RECORDED[name]


def test_a_tensor_is_found_with_or_without_the_name_of_its_language_model():
    stored = NameMatcher(["model.norm.weight", "model.language_model.embed.weight", "model.embed.weight"])
    assert stored.find("model.language_model.norm.weight") == "model.norm.weight"
    assert stored.find("model.language_model.embed.weight") == "model.language_model.embed.weight"
    assert stored.find("model.vision_tower.norm.weight") is None


@pytest.mark.parametrize(
    ("stored", "expected"),
    [
        ({"top_p": 1.0, "top_k": -1}, False),
        ({"top_p": 0.9, "top_k": -1}, True),
        ({"top_p": 1.0, "top_k": -1, "min_p": 0.1}, True),
        ({"top_p": 0.9, "replay_sampling_mask": True}, False),
    ],
)
def test_a_truncated_run_from_before_sampling_masks_had_none(stored, expected):
    settings = {f"actor_rollout_ref.rollout.{name}": value for name, value in stored.items()}
    assert truncated_without_masks(settings) is expected
