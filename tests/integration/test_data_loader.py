import asyncio
import os
import signal
from contextlib import contextmanager

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.tiny import save_tiny, tiny_tokenizer
from tests.unit.test_data import numbered, plan_for, prompts
from verl_ext.core.errors import RunError, UserError
from verl_ext.data.loader import Loader
from verl_ext.data.stream import open_data

pytestmark = pytest.mark.timeout(400)

TRANSFORM = """
import os, random, numpy, time

def transform(row):
    import torch
    time.sleep(99 * (row["answer"] == "0" and os.path.exists(__file__ + ".hang")))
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


@contextmanager
def loading(settings):
    """Yield the loader, and a plain function for a stream's task."""
    with asyncio.Runner() as runner:
        runner.run((loader := Loader(settings)).start())
        try:
            yield loader, lambda stream, draw: runner.run(loader.task(stream, draw))
        finally:
            runner.run(loader.close())


def test_loader_processes_and_their_deaths_change_nothing(settings):
    settings = plan_for(**settings, shuffle=True, val_split=0.2, dataloader_num_workers=2).data
    data = open_data(settings)
    with loading(settings) as (loader, task):
        draws = [*range(20), 5, 500]
        assert [task(data.train, draw) for draw in draws] == list(map(data.train.task, draws))
        os.kill(loader.pool.pids[0], signal.SIGKILL)
        assert [task(data.validation, draw) for draw in range(2)] == prompts(data.validation)
        assert [task(data.train, draw) for draw in range(40)] == list(map(data.train.task, range(40)))
        while len(pids := loader.pool.pids) < 2:  # the replacement starts while the event loop runs
            task(data.train, 0)
    assert len(pids) == 2 and not any(map(psutil.pid_exists, pids))


def test_a_prefetched_error_waits_for_its_draw_and_a_stall_is_bounded(settings, tmp_path):
    settings = plan_for(**settings, dataloader_num_workers=1).data.replace(timeout_s=1)
    stream = open_data(settings).train
    (tmp_path / "t.py.fail").touch()
    with loading(settings) as (_, task):
        assert [task(stream, draw).row_index for draw in range(9)] == list(range(9))
        with pytest.raises(UserError, match=r"(?s)line 11.*nine"):
            task(stream, 9)
        (tmp_path / "t.py.hang").touch()
        with pytest.raises(RunError, match="stall_timeout_s"):
            task(stream, 100)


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
        open_data(plan_for(train_files=str(tmp_path / "big.parquet"), max_prompt_length=100).data, tokenizer)
    assert len(calls) < 100
