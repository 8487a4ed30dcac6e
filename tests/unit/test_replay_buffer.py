"""The real buffer, fed by a source whose groups are scripted and finish in a random order."""

import asyncio
import random
from itertools import accumulate

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.plans import tiny_plan
from verl_ext.algorithms.group_filter import GroupFilter, Verdict
from verl_ext.buffer.replay import ReplayBuffer
from verl_ext.config.settings import FilterSettings
from verl_ext.core.episode import Reward
from verl_ext.core.errors import RewardFailures, SamplingExhausted, UserError
from verl_ext.core.summaries import Group, Summary
from verl_ext.user_code import UserObject

SCORES = {"k": (0, 1), "w": (0, 0), "r": (1, 1), "f": (0, 0), "d": ()}  # kept, wrong, right, failed, dropped


def group_of(scores, draw=0, key="", extras=None, error=None, **fields):
    sizes = {"prompt_length": 3, "response_length": 5, "segment_lengths": (8,)}
    rewards = [Reward(score, extras[j] if extras else {"acc": score}, error) for j, score in enumerate(scores)]
    episodes = [
        Summary(key=f"{key}/{j}", draw=draw, reward=reward, **sizes, **fields) for j, reward in enumerate(rewards)
    ]
    return Group(draw=draw, row_index=draw, data_source="", episodes=tuple(episodes))


def filtering(metric="acc", rule=None):
    return GroupFilter(FilterSettings(metric=metric, rule=rule and UserObject(rule)))


class Script:
    def __init__(self, letters, seed=0):
        self.letters, self.random, self.live, self.version, self.started = letters, random.Random(seed), set(), 0, []

    async def produce(self, draw, transcribe):
        self.started.append(draw)
        letter, versions, ticket = self.letters[draw % len(self.letters)], (self.version,) * 2, len(self.started)
        for _ in range(self.random.randrange(12)):
            await asyncio.sleep(0)
        if letter == "!":
            raise UserError(f"draw {draw} is broken")
        group = group_of(
            SCORES[letter], draw, ticket, versions=versions, error="row 7: boom" if letter == "f" else None
        )
        self.live.update(group.keys)
        return group

    async def clear(self, keys):
        self.live.difference_update(keys)

    def take_waste(self):
        return {}


def make_buffer(source, *overrides, end=None):
    plan = tiny_plan("none", "data.train_batch_size=2", "rollout.n=2", "trainer.dump_prompts=3", *overrides)
    return ReplayBuffer(plan.buffer, source, GroupFilter(plan.algorithm.filter), 0, end)


def collect(letters, *overrides, steps=1, end=None, seed=0):
    """Every test through here also checks that no key is left, however collecting ends."""
    source = Script(letters, seed)

    async def scenario():
        buffer, batches = make_buffer(source, *overrides, end=end), []
        try:
            while len(batches) < steps and (batch := await buffer.collect()):
                assert source.live == set(batch.keys)
                batches.append(batch)
                await source.clear(batch.keys)
        finally:
            await buffer.close()
            assert not source.live
        return batches

    return asyncio.run(scenario())


def draws(batches):
    return [[group.draw for group in batch.groups] for batch in batches]


@given(st.text("kkwrd", min_size=1, max_size=40), st.integers(), st.sampled_from([2, 8, 1000]))
@settings(derandomize=True, max_examples=40, deadline=None, database=None)
def test_batches_are_the_passing_draws_in_order_whatever_the_timing(letters, seed, slots):
    overrides = f"rollout.max_num_seqs={slots}", "algorithm.filter_groups.max_num_gen_batches=0"
    batches = collect(letters, *overrides, steps=99, end=len(letters), seed=seed)
    passing = [draw for draw, letter in enumerate(letters) if letter == "k"]
    assert draws(batches) == [passing[start : start + 2] for start in range(0, len(passing) - 1, 2)]
    assert list(accumulate(batch.counts["prompts_examined"] for batch in batches)) == [
        kept[-1] + 1 for kept in draws(batches)
    ]
    assert [b.digests for b in batches] == [
        b.digests for b in collect(letters, overrides[1], steps=99, end=len(letters))
    ]


def test_metrics_cover_all_examined_groups_and_the_kept_ones_apart():
    [batch] = collect("wkrdwkkk")
    metrics = batch.metrics(1)
    counts = ["prompts_examined", "groups_kept", "groups_all_wrong", "groups_all_right", "prompts_dropped"]
    assert [metrics[f"sampling/{name}"] for name in counts] == [6, 2, 2, 1, 1]
    assert (metrics["sampling/score_mean"], metrics["critic/score/mean"], metrics["train/num_gen_batches"]) == (
        0.4,
        0.5,
        3,
    )
    assert metrics["sampling/tokens_generated"] - metrics["sampling/tokens_wasted"] == 50


def test_an_error_counts_only_once_the_cursor_reaches_it():
    assert draws(collect("kk!")) == [[0, 1]]
    with pytest.raises(UserError, match="draw 2"):
        collect("kk!", steps=2)


CAP = "algorithm.filter_groups.max_num_gen_batches=2"


def test_stop_says_what_became_of_the_prompts():
    with pytest.raises(SamplingExhausted, match=r"cap of 4 .* 1 of 2 groups .* 2 all wrong, 1 all right. Try easier"):
        collect("wkwrk", CAP)


def test_skip_moves_the_cursor_alone_and_is_bounded():
    [batch] = collect("wkwwkwkk", CAP, "algorithm.filter_groups.on_exhausted=skip")
    assert (draws([batch]), batch.counts["prompts_examined"], batch.counts["skips"], batch.counts[Verdict.KEPT]) == (
        [[4, 6]],
        7,
        1,
        2,
    )
    with pytest.raises(SamplingExhausted, match="10 skips in a row"):
        collect("w", CAP, "algorithm.filter_groups.on_exhausted=skip")
    with pytest.raises(SamplingExhausted, match="2 skips in a row"):
        collect(
            "w", CAP, "algorithm.filter_groups.on_exhausted=skip", "algorithm.filter_groups.max_consecutive_skips=2"
        )


def test_train_partial_takes_what_there_is_and_skips_nothing_at_all():
    assert draws(collect("wkwwwwwwwwkw", CAP, "algorithm.filter_groups.on_exhausted=train_partial", steps=2)) == [
        [1],
        [10],
    ]


def test_a_few_failures_are_passed_over_but_many_stop_the_run():
    assert draws(collect("kfk")) == [[0, 2]]
    with pytest.raises(RewardFailures, match="row 7: boom"):
        collect("kffff")


def test_without_a_cap_the_wait_can_be_described():
    async def scenario():
        buffer = make_buffer(Script("w"), "algorithm.filter_groups.max_num_gen_batches=0")
        task = asyncio.create_task(buffer.collect())
        while buffer.batch.counts["prompts_examined"] < 50:
            await asyncio.sleep(0)
        task.cancel()
        return buffer.describe()

    description = asyncio.run(scenario())
    assert "0 of 2 groups kept" in description and "all wrong" in description and "waiting for draws" in description


def test_the_free_schedule_keeps_work_past_the_cursor_and_redoes_what_is_too_stale():
    async def scenario():
        buffer = make_buffer(
            source, "trainer.schedule=free", "trainer.max_staleness=2", "algorithm.filter_groups.enable=false"
        )
        batches = [await buffer.collect(0, lambda: 2)]
        for _ in range(30):
            await asyncio.sleep(0)
        batches.append(await buffer.collect(0))
        source.version = 1
        return [*batches, await buffer.collect(oldest_version=1)]

    source = Script("k")
    batches = asyncio.run(scenario())
    assert draws(batches) == [[0, 1], [2, 3], [4, 5]] and source.started == [0, 1, 2, 3, 4, 5, 4, 5]
    assert batches[2].counts["draws_redone"] == 2 and {tag.versions for tag in batches[2].episodes} == {(1, 1)}
    assert source.live == {key for batch in batches for key in batch.keys}


def test_the_filter_uses_the_named_metric_and_no_substitute():
    with_overlong_penalty = group_of(
        (-1.0, -1.3), extras=[{"acc": False, "steps": [1, 2]}, {"acc": False, "steps": [3]}]
    )
    assert filtering(metric="acc")(with_overlong_penalty) is Verdict.ALL_WRONG
    assert filtering(metric="seq_reward")(with_overlong_penalty) is Verdict.KEPT
    assert (
        filtering(metric="steps")(with_overlong_penalty) is Verdict.ALL_WRONG
    )  # token-level scores count by their sum
    assert filtering(metric="seq_final_reward")(with_overlong_penalty, [0.5, 0.5]) is Verdict.ALL_WRONG
    with pytest.raises(UserError, match="no number of that name"):
        filtering(metric="f1")(with_overlong_penalty)


def test_rounding_is_no_spread_a_lone_answer_passes_and_a_user_may_decide():
    assert filtering()(group_of((0.1 + 0.2, 0.3))) is Verdict.FLAT
    assert filtering()(group_of((0,))) is Verdict.KEPT
    assert filtering(rule=lambda values: sum(values) == 2)(group_of((1, 1))) is Verdict.KEPT
