"""Which failures are outages, and what the others score."""

import errno
import subprocess
import time
from email.utils import formatdate

import httpx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from verl_ext.config.schema import RewardKwargs
from verl_ext.core.episode import Reward
from verl_ext.core.outages import is_outage, is_transient, pause_before, retry_after
from verl_ext.rewards.failures import FailureScore
from verl_ext.rewards.overlong import with_overlong_penalty

OVERLONG = RewardKwargs(max_resp_len=10, overlong_buffer_cfg={"enable": True, "len": 2, "log": True})


def status(code, **headers):
    return httpx.HTTPStatusError("", request=None, response=httpx.Response(code, headers=headers))


def caused_by(cause):
    error = RuntimeError()
    error.__context__ = cause
    return error


@pytest.mark.parametrize(
    "error",
    [
        caused_by(ConnectionResetError()),
        OSError(errno.EHOSTUNREACH, "no route"),
        httpx.ConnectTimeout(""),
        ExceptionGroup("", [ConnectionRefusedError(), status(503)]),
        *map(status, (408, 429, 500)),
    ],
    ids=repr,
)
def test_outages(error):
    assert is_outage(error) and is_transient(error)


@pytest.mark.parametrize("error", [TimeoutError(), caused_by(MemoryError()), OSError(errno.ENOSPC, "full")], ids=repr)
def test_what_an_answer_can_cause_is_tried_again_but_is_no_outage(error):
    assert is_transient(error) and not is_outage(error)


@pytest.mark.parametrize(
    "error",
    [
        ValueError(),
        BrokenPipeError(),
        status(400),
        subprocess.TimeoutExpired("python", 1),
        ExceptionGroup("", [ConnectionRefusedError(), KeyError()]),
    ],
    ids=repr,
)
def test_plain_errors(error):
    assert not is_outage(error) and not is_transient(error)


def test_a_server_says_how_long_to_wait_within_a_bound():
    assert retry_after(caused_by(status(429, **{"retry-after": "7"}))) == 7
    assert retry_after(status(503, **{"Retry-After": formatdate(time.time() + 90)})) == pytest.approx(90, abs=20)
    assert retry_after(status(429, **{"Retry-After": "soon"})) == retry_after(ValueError()) == 0
    assert [pause_before(1, asked) for asked in (0, 7, 1e9)] == [0.5, 7, 300]


@pytest.mark.parametrize(("length", "score"), [(8, 1), (9, 0.5), (10, 0), (26, 0)])
def test_the_overlong_penalty_is_at_most_its_factor(length, score):
    assert with_overlong_penalty(1.0, {}, OVERLONG, length).score == score


answers = st.tuples(st.floats(-5, 5), st.integers(1, 12))


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.lists(answers, max_size=4), st.integers(1, 12))
def test_failing_never_pays(siblings, length):
    rewards = [
        with_overlong_penalty(score, {"score": score, "acc": score > 0}, OVERLONG, tokens) for score, tokens in siblings
    ]
    penalty = with_overlong_penalty(0.0, {}, OVERLONG, length).penalty
    failed = FailureScore(rewards).apply_to(Reward(error="raised", penalty=penalty))
    as_scored = [
        with_overlong_penalty(score, {}, OVERLONG, length).score for score in [0.0, *(score for score, _ in siblings)]
    ]
    assert failed.score <= min([*as_scored, *(reward.score for reward in rewards)]) + 1e-12
    assert not failed.extras.get("acc")
