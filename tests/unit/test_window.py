"""The rule of partial rollouts, on made-up lengths and verdicts."""

import random

import pytest

from verl_ext.buffer.window import Window


def play(window, rounds_of, is_kept, steps, rng):
    """Yield each step's batch, and check on the way that `may_end_with_round` never rules out an end that comes."""
    left = {}
    for _ in range(steps):
        while not window.is_ready:
            left |= {draw: rounds_of(draw) for draw in window.open_draws()}
            if not (running := window.running):
                break
            going_on, dropped, may_end = [], 0, True
            for draw in rng.sample(running, len(running)):  # in any order of arrival
                left[draw] -= 1
                going_on += [draw] * bool(left[draw])
                dropped += not left[draw] and not is_kept(draw)
                may_end &= window.may_end_with_round(going_on, dropped)
            for draw in running:
                if not left[draw]:
                    window.record(draw, is_kept(draw))
            assert may_end or not window.is_ready
        ages = {draw: window.step - step for draw, step in window.opened_in.items()}
        yield {draw: ages[draw] for draw in window.take()}
        window.step += 1


@pytest.mark.parametrize("seed", range(40))
def test_every_kept_draw_is_trained_once_and_in_time_however_long_it_is(seed):
    rng = random.Random(seed)
    quota, carry, keep_rate = rng.randint(1, 6), rng.randint(1, 3), rng.choice([0.2, 0.5, 1])
    rounds = [rng.choice([1, 1, 2, 3, 40]) for _ in range(2000)]
    kept = [rng.random() < keep_rate for _ in rounds]
    window = Window(step=1, next_draw=0, quota=quota, size=rng.randint(1, 30), carry=carry)
    batches = list(play(window, rounds.__getitem__, kept.__getitem__, 12, rng))
    assert all(len(batch) == quota and max(batch.values()) <= carry for batch in batches)
    trained = [draw for batch in batches for draw in batch]
    waiting = [draw for draw in window.opened_in if kept[draw]]
    assert sorted(trained + waiting) == [draw for draw in range(max(trained + waiting) + 1) if kept[draw]]


def test_short_answers_go_first_until_a_long_one_is_due():
    window = Window(step=1, next_draw=0, quota=1, size=3, carry=2)
    batches = play(window, lambda draw: 100 if draw == 0 else 1, lambda _: True, 4, random.Random(0))
    assert [list(batch) for batch in batches] == [[1], [2], [0], [3]]


def test_a_step_examines_no_more_than_the_cap_and_opens_nothing_past_the_end():
    window = Window(step=1, next_draw=0, quota=4, size=8, carry=2, cap=6, end=9)
    batches = play(window, lambda _: 1, lambda draw: draw % 3 == 0, 2, random.Random(0))
    assert (list(next(batches)), window.has_run_out) == ([0, 3], False)
    assert (list(next(batches)), window.has_run_out) == ([6], True)
