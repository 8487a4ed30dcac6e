import random
import threading
import time
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.samples import sequence
from tests.unit.test_network import row_lists
from verl_ext.kernels.cpu.kernels import _cut_for_pairs
from verl_ext.kernels.cpu.paired_passes import in_turn, run_in_pairs, turn
from verl_ext.kernels.prefix_tree import PrefixTree
from verl_ext.learner.packing import micro_batch_splitter


def paired_micro_batches(batch, budget, max_rows):
    return _cut_for_pairs(micro_batch_splitter([[row] for row in batch], max_rows, True), budget)


@pytest.fixture(autouse=True)
def two_threads(one_thread_and_restored_flags):
    torch.set_num_threads(2)


@pytest.mark.parametrize("seed", range(3))
def test_changes_come_in_one_order_however_the_lanes_are_delayed(seed):
    rng, log, threads = random.Random(seed), {"tied": [], "layer": []}, []

    def task(index, delays):
        threads.append(torch.get_num_threads())
        for shared, label, delay in zip(("tied", "layer", "tied"), "abc", delays, strict=True):
            time.sleep(delay)
            in_turn(shared, partial(log[shared].append, f"{label}{index}"))

    run_in_pairs([partial(task, index, [rng.random() / 200 for _ in range(3)]) for index in range(5)])
    assert " ".join(log["layer"]) == "b0 b1 b2 b3 b4"
    assert " ".join(log["tied"]) == "a0 a1 c0 a2 c1 a3 c2 c3 a4 c4"
    assert threads == [1, 1, 1, 1, 2] and torch.get_num_threads() == 2


def test_two_tasks_do_run_at_once():
    meeting = threading.Barrier(2, timeout=10)
    run_in_pairs([meeting.wait] * 4)
    assert not meeting.broken


@pytest.mark.parametrize("failing", range(4))
def test_an_error_in_one_lane_ends_both(failing):
    def task(index):
        with turn("shared"):
            if index == failing:
                raise ValueError("in a lane")

    with pytest.raises(ValueError, match="in a lane"):
        run_in_pairs([partial(task, index) for index in range(6)])
    assert torch.get_num_threads() == 2


@given(row_lists, st.integers(1, 30))
@settings(derandomize=True, max_examples=40, deadline=None, database=None)
def test_paired_micro_batches_hold_every_row_and_keep_the_budget(batch, budget):
    parts = paired_micro_batches(batch, budget, 3)
    assert sorted(index for part in parts for index in part) == list(range(len(batch)))
    assert all(len(part) == 1 or len(PrefixTree([batch[i] for i in part]).tokens) <= budget for part in parts)
    assert max(map(len, parts)) <= 3


def test_a_micro_batch_is_halved_unless_that_repeats_a_long_prompt():
    def sizes(prompt_length):
        rows = [sequence(np.arange(prompt_length), np.full(20, sibling)) for sibling in range(8)]
        return list(map(len, paired_micro_batches(rows, 1000, None)))

    assert sizes(5) == [4, 4] and sizes(500) == [8]
    assert paired_micro_batches([], 10, None) == []
