import numpy as np
import pytest

from verl_ext.core.errors import WorkerLost


def test_jagged_columns_come_back_in_the_order_asked_for_and_clearing_is_repeatable(ray_lab):
    async def scenario():
        store = ray_lab.workers.store
        await store.put({f"test/{length}": {"response": np.arange(length)} for length in (1, 5, 3)})
        rows = await store.get(["test/3", "test/1", "test/5"], ["response"])
        assert [row["response"].tolist() for row in rows] == [[0, 1, 2], [0], [0, 1, 2, 3, 4]]
        assert await store.live_keys() == 3
        await store.clear(["test/1", "never written"])
        with pytest.raises(WorkerLost, match="lost 1 of 2"):
            await store.get(["test/1", "test/3"], ["response"])
        for _ in range(2):
            await store.clear(["test/1", "test/3", "test/5"])
        assert await store.live_keys() == 0

    ray_lab.run("trainer.total_training_steps=1")
    ray_lab.loop.run_until_complete(scenario())
