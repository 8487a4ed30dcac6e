import numpy as np
import pytest

from verl_ext.core.columns import Ragged
from verl_ext.core.errors import WorkerLost
from verl_ext.runtime.local import MemoryStore

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]


def test_columns_of_any_name_and_shape_come_back_whole(ray_lab):
    def episode(lengths):
        routes = Ragged.of([np.full((length, 3, 2), 300 + length, np.uint16) for length in lengths])
        extremes = {kind: np.full(len(lengths), np.iinfo(kind).max, kind) for kind in INTEGERS}
        others = {kind: np.array(lengths, kind) for kind in ("bool", "float16", "float64")}
        return {"routes": routes, "pairs": np.float32([lengths, lengths]).T} | extremes | others

    async def scenario(store):
        for episodes in ({"a": episode([2, 0, 1]), "b": episode([0]), "c": episode([1, 2])}, {"d": episode([0, 0])}):
            await store.put(episodes)
            for found, sent in zip(await store.get(list(episodes)), episodes.values(), strict=True):
                assert found.keys() == sent.keys()
                for name in sent.keys() - {"routes"}:
                    np.testing.assert_array_equal(found[name], sent[name], strict=True)
                np.testing.assert_array_equal(found["routes"].values, sent["routes"].values, strict=True)
                np.testing.assert_array_equal(found["routes"].lengths, sent["routes"].lengths, strict=True)
            assert [list(found) for found in await store.get(list(episodes)[:1], ["routes"])] == [["routes"]]
            await store.clear(list(episodes))

    ray_lab.run("trainer.total_training_steps=1")
    for store in (MemoryStore(), ray_lab.workers.store):
        ray_lab.loop.run_until_complete(scenario(store))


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
