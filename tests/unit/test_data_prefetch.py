"""The loader's prefetching, with the pool's calls made in this process."""

import asyncio

import pytest

from tests.data_files import TOKENIZER, plan_for
from verl_ext.data.loader import Loader
from verl_ext.data.sources.base import EXAMINED_ROWS, TaskSource
from verl_ext.data.stream import open_data
from verl_ext.processes.pool import Outcome

FAULTY_ROW = EXAMINED_ROWS + 3


class FailsOnOneRow(TaskSource):
    def __len__(self):
        return 2 * EXAMINED_ROWS

    def row(self, index):
        if index == FAULTY_ROW:
            raise ValueError("no such task")
        return {"question": f"What is {index}?", "answer": str(index)}


def test_a_generators_error_waits_for_its_draw(monkeypatch):
    settings = plan_for(dataloader_num_workers=1).data.replace(training=[FailsOnOneRow("numbers")], validation=[])
    stream = open_data(settings, TOKENIZER).train
    loader = Loader(settings)

    async def call(row):
        return Outcome(stream.rows.builder.build(row))

    async def draw_up_to_the_fault():
        try:
            for draw in range(EXAMINED_ROWS, FAULTY_ROW):
                assert (await loader.task(stream, draw)).row_index == draw
            with pytest.raises(ValueError, match="no such task"):
                await loader.task(stream, FAULTY_ROW)
        finally:
            await loader.close()

    monkeypatch.setattr(loader.pool, "call", call)
    asyncio.run(draw_up_to_the_fault())
