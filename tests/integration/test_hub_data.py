"""Hub data sets, through the real `datasets` and `huggingface_hub` and a hub on loopback.

Those libraries read their endpoint and caches when they are imported, so they run in another process.
"""

import io
import json
import multiprocessing
import re
import sys
from concurrent.futures import ProcessPoolExecutor

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml

from tests.commands import assert_identical, run
from tests.hub_server import HubServer
from tests.task import task_settings
from verl_ext.core.errors import UserError
from verl_ext.system.variables import variables_set

TOKEN = "hf_onlyForTheLoopbackHub"


def sums(first, count):
    return [{"question": f"what is {n} + 1?", "answer": str(n + 1)} for n in range(first, first + count)]


def parquet(rows):
    pq.write_table(pa.Table.from_pylist(rows), sink := io.BytesIO())
    return sink.getvalue()


def card(**fields):
    return f"---\n{yaml.safe_dump(fields)}---\n"


def two_subsets(first=0):
    """Laid out as GSM8K is."""
    splits = {"main": {"train": sums(first, 12), "test": sums(50, 3)}, "hard": {"train": sums(90, 2)}}
    configs = [
        {"config_name": subset, "data_files": [{"split": s, "path": f"{subset}/{s}-*"} for s in parts]}
        for subset, parts in splits.items()
    ]
    files = {f"{subset}/{s}-0.parquet": parquet(rows) for subset, parts in splits.items() for s, rows in parts.items()}
    return files | {"README.md": card(configs=configs)}


@pytest.fixture(scope="module")
def hub():
    with HubServer() as server:
        server.upload("lab/sums", two_subsets())
        server.upload("lab/Plain", {"train.parquet": parquet(sums(20, 4))})
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def variables(hub, tmp_path_factory):
    return hub.variables(tmp_path_factory.mktemp("hf")) | {"HF_TOKEN": TOKEN}


def allow_only_loopback():
    """Stops a look-up of any other host before it is made, with an error that the libraries do not catch."""

    def watch(event, arguments):
        if event == "socket.getaddrinfo" and arguments[0] != "127.0.0.1":
            raise SystemExit(f"tried to reach {arguments[0]}")

    sys.addaudithook(watch)


@pytest.fixture(scope="module")
def client(variables):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), allow_only_loopback) as pool:
        with variables_set(variables):
            pool.submit(int).result()
        yield lambda function, *arguments: pool.submit(function, *arguments).result()


@pytest.fixture(autouse=True)
def hub_is_up(hub):
    hub.is_down = False


def read(entries, revisions=None):
    from tests.data_files import TOKENIZER, plan_for, prompts
    from verl_ext.data.stream import open_data

    data = open_data(plan_for(train_files=entries).data, TOKENIZER, revisions)
    rows = [task.row for task in prompts(data.train)]
    return {"rows": rows, "notes": " ".join(data.notes), "revisions": data.revisions, "hash": data.train.fingerprint}


def train(settings):
    import verl_ext

    verl_ext.train(*settings)


@pytest.mark.parametrize(
    ("entries", "rows"),
    [
        ("hub://lab/sums/main/train", sums(0, 12)),
        ("hub://lab/sums/hard", sums(90, 2)),
        ("hub://lab/sums/main/train[:25%]+test[1:]@main", sums(0, 3) + sums(51, 2)),
        ("hub://lab/Plain", sums(20, 4)),
        (["hub://lab/Plain/train[-1:]", "hf://datasets/lab/sums/main/test-*.parquet"], sums(23, 1) + sums(50, 3)),
    ],
)
def test_subsets_splits_and_slices(client, entries, rows):
    assert client(read, entries)["rows"] == rows


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("hub://lab/sums/train", "has several subsets. Choose one of: main, hard. Write it as in hub://lab/sums/main/"),
        ("hub://lab/sums/easy/train", "has no subset 'easy'. Choose one of: main, hard."),
        ("hub://lab/sums/main", "has several splits. Choose one of: train, test."),
        ("hub://lab/sums/main/validation", "has no split 'validation'. Choose one of: train, test."),
        ("hub://lab/sums/easy/test@main", "Write it as in hub://lab/sums/main/test@main."),
        ("hub://lab/sums/main/validation@main", "Write it as hub://lab/sums/main/SPLIT@main,"),
        ("hub://lab/sums/main/train[3]", "has no split 'train[3]'"),
        ("hub://lab/sums/main/train@v9", "has no revision 'v9'. End the name with @ and a commit, or one of: main."),
        ("hub://lab/nothing/train", "no data set 'lab/nothing' that you may read"),
        ("hub://sums", "Write hub://OWNER/NAME"),
        ("lab/sums", "write hub://lab/sums/train"),
    ],
)
def test_a_wrong_name_is_told_what_exists(client, entry, message):
    with pytest.raises(UserError, match=re.escape(message)):
        client(read, entry)


def test_a_data_sets_code_never_runs(hub, client, tmp_path):
    hub.upload("lab/script", {"script.py": f"open({str(tmp_path / 'ran')!r}, 'w')"})
    with pytest.raises(UserError, match="Its code is never run"):
        client(read, "hub://lab/script/train")
    assert not (tmp_path / "ran").exists()
    hub.upload("lab/script", {"default/train/0.parquet": parquet(sums(0, 2))}, "refs/convert/parquet")
    assert client(read, "hub://lab/script/train@refs/convert/parquet")["rows"] == sums(0, 2)


def test_class_labels_stay_numbers_and_are_explained(hub, client):
    features = [
        {"name": "text", "dtype": "string"},
        {"name": "label", "dtype": {"class_label": {"names": ["no", "yes"]}}},
    ]
    rows = [{"text": "Is it?", "label": 1}]
    hub.upload("lab/labels", {"train.parquet": parquet(rows), "README.md": card(dataset_info={"features": features})})
    found = client(read, "hub://lab/labels")
    assert found["rows"] == rows
    assert "'label' holds the numbers of class labels (0 is 'no', 1 is 'yes')" in found["notes"]


def test_text_files_on_the_hub(hub, client):
    rows = [{"question": "a", "answer": "1/2"}, {"question": "b", "answer": 2}, {"question": "c", "answer": "x"}]
    hub.upload("lab/mixed", {"train.jsonl": "\n".join(map(json.dumps, rows))})
    found = client(read, "hub://lab/mixed")
    assert found["rows"] == rows
    assert "made numbers or dates of text in 'answer'" in found["notes"]
    hub.upload("lab/sheet", {"train.csv": "question,answer\na,007\n"})
    assert "made numbers or dates of text in 'answer'" in client(read, "hub://lab/sheet")["notes"]


def test_without_the_hub_only_the_right_commit_comes_from_the_cache(hub, client):
    entry = "hub://lab/moving/main/train"
    old = hub.upload("lab/moving", two_subsets(0))
    first = client(read, entry)
    assert first["revisions"] == {"hub://lab/moving@main": old}
    assert f"name {entry}@{old}" in first["notes"]
    new = hub.upload("lab/moving", two_subsets(30))
    assert client(read, entry)["rows"] == sums(30, 12)
    del hub.commits["lab/moving", old]
    assert client(read, entry, first["revisions"])["hash"] == first["hash"]
    hub.is_down = True
    cached = client(read, entry)
    assert (cached["rows"], cached["revisions"]) == (sums(30, 12), {"hub://lab/moving@main": new})
    assert "from the cache (the hub cannot be reached" in cached["notes"]
    assert client(read, f"{entry}@{old}")["hash"] == client(read, entry, first["revisions"])["hash"] == first["hash"]
    with pytest.raises(UserError, match=f"is not in the cache, and the hub cannot be reached.*moving/main@{old}"):
        client(read, f"{entry}@{'0' * 40}")
    with pytest.raises(UserError, match=r"no subset 'hard' in the cache.*has: main\..*run once with the hub in reach"):
        client(read, "hub://lab/moving/hard/train")
    with pytest.raises(UserError, match="The cache has no copy of it"):
        client(read, "hub://lab/unseen/train")


def test_a_run_equals_one_on_parquet_files_though_the_branch_moves(hub, client, variables, model_folder, tmp_path):
    def settings(name, steps, *data):
        local = ["trainer.runtime=local", "reward.num_workers=0", "algorithm.filter_groups.metric=spread"]
        local.append("trainer.test_freq=1")  # a run that ends at step 1 validates there in any case
        return task_settings(
            tmp_path, model_folder(), tmp_path / name, *local, f"trainer.total_training_steps={steps}", *data
        )

    files, hub.tokens["lab/private"] = two_subsets(), TOKEN
    commit = hub.upload("lab/private", files)
    for split in ("train", "test"):
        (tmp_path / f"{split}.parquet").write_bytes(files[f"main/{split}-0.parquet"])
    client(
        train,
        settings("files", 2, f"data.train_files={tmp_path}/train.parquet", f"data.val_files={tmp_path}/test.parquet"),
    )
    named = ["data.train_files='hub://lab/private/main/train[:12]'", "data.val_files=hub://lab/private/main/test"]
    client(train, settings("hub", 1, *named))
    hub.upload("lab/private", two_subsets(30))
    output = run(settings("hub", 2, *named), tmp_path / "log", env=variables)
    assert f"hub://lab/private/main/train[:12]@{commit}" in output
    assert_identical(tmp_path / "files", tmp_path / "hub")
    with pytest.raises(UserError, match=r"data\.train_files: content"):
        client(
            train,
            settings("hub", 3, f"data.train_files=hub://lab/private/main/train@{hub.branches['lab/private']['main']}"),
        )
    requests, offline = hub.requests, variables | {"HF_HUB_OFFLINE": "1"}
    output += run([*settings("hub", 3, *named), "trainer.dry_run=true"], tmp_path / "log", env=offline)
    assert "from the cache (offline mode is on)" in output
    assert hub.requests == requests
    stored = b"".join(path.read_bytes() for path in (tmp_path / "hub").rglob("*") if path.is_file())
    assert commit.encode() in stored
    assert TOKEN.encode() not in stored + output.encode()
