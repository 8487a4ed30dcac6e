import os
import signal
from contextlib import closing
from dataclasses import replace

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.tiny import save_tiny, tiny_tokenizer
from tests.unit.test_data import numbered, plan_for, prompts
from verl_ext.core.errors import RunError, UserError
from verl_ext.data.stream import open_data

pytestmark = pytest.mark.timeout(400)

TRANSFORM = """
import os, random, numpy

def transform(row):
    import torch
    if row["answer"] == "9" and os.path.exists(__file__ + ".fail"):
        raise KeyError("nine")
    return row | {"question": f"{random.random()} {numpy.random.rand()} {torch.rand(1).item()}"}
"""


@pytest.fixture
def settings(tmp_path):
    (tmp_path / "rows.csv").write_text(numbered(10))
    (tmp_path / "t.py").write_text(TRANSFORM)
    files = {"train_files": str(tmp_path / "rows.csv"), "transform": {"path": str(tmp_path / "t.py")}}
    return files | {"model": {"path": save_tiny(tmp_path / "model")}}


def test_loader_processes_and_their_deaths_change_nothing(settings):
    settings |= {"shuffle": True, "val_split": 0.2}
    plain = open_data(plan_for(**settings))
    with closing(open_data(plan_for(**settings, dataloader_num_workers=2))) as data:
        draws = [*range(20), 5, 500]
        assert list(map(data.train.prompt, draws)) == list(map(plain.train.prompt, draws))
        assert len(data.loader.pids) == 2
        os.kill(data.loader.pids[0], signal.SIGKILL)
        assert prompts(data.validation) == prompts(plain.validation)
        assert list(map(data.train.prompt, range(40))) == list(map(plain.train.prompt, range(40)))
        pids = data.loader.pids
    assert not any(map(psutil.pid_exists, pids))


def test_a_prefetched_error_waits_for_its_draw_and_a_stall_is_bounded(settings, tmp_path):
    with closing(open_data(plan_for(**settings, dataloader_num_workers=1))) as data:
        (tmp_path / "t.py.fail").touch()
        assert [data.train.prompt(draw).row for draw in range(9)] == list(range(9))
        with pytest.raises(UserError, match=r"(?s)line 11.*nine"):
            data.train.prompt(9)
    plan = plan_for(**settings, dataloader_num_workers=1)
    (tmp_path / "t.py.fail").unlink()
    trainer = plan.config.trainer.model_copy(update={"stall_timeout_s": 0.01})  # less than any process needs to start
    plan = replace(plan, config=plan.config.model_copy(update={"trainer": trainer}))
    with closing(open_data(plan)) as data, pytest.raises(RunError, match="stall_timeout_s"):
        data.train.prompt(0)


def test_a_million_rows_are_checked_without_being_tokenised(tmp_path, monkeypatch):
    count = 1_000_000
    texts = pa.array(np.arange(count - 1)).cast(pa.string())
    texts = pa.concat_arrays([texts, pa.array(["x" * 200])])
    turns = pa.StructArray.from_arrays([pa.repeat("user", count), texts], ["role", "content"])
    columns = {"prompt": pa.ListArray.from_arrays(np.arange(count + 1), turns), "answer": texts}
    pq.write_table(pa.table(columns), tmp_path / "big.parquet")
    tokenizer, calls = tiny_tokenizer(), []
    encode = tokenizer.encode
    monkeypatch.setattr(tokenizer, "encode", lambda text, **options: calls.append(text) or encode(text, **options))
    with pytest.raises(UserError, match=r"1 of 1000000 training prompts.*row 1000000"):
        open_data(plan_for(train_files=str(tmp_path / "big.parquet"), max_prompt_length=100), tokenizer)
    assert len(calls) < 100
