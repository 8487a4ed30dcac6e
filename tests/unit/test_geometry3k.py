"""The scorer of `hiyouga/geometry3k`. The values are those of verl 0.9.1 with mathruler 0.1.0 and pylatexenc 2.11."""

import pytest

from verl_ext.rewards.builtin import scorer_for
from verl_ext.rewards.verl_reward_score import MODULES

RIGHT = [
    *[("48.0", "48"), (r"48^{\circ}", "48"), ("x = 48", "48"), (r"48 \text{ cm}", "48"), ("1,000", "1000")],
    *[(r"\sqrt{12}", r"2 \sqrt { 3 }"), (r"\frac{6}{\sqrt{3}}", r"2 \sqrt { 3 }"), (r"4^2\pi", r"16 \pi")],
    *[("0.5", r"\frac { 1 } { 2 }"), (r"7\frac{1}{2}", "7.5"), ("(3.0,4)", "(3, 4)"), ("1+2x", "2x+1")],
    (r"\frac{14+1}{2}", "14.5"),  # the bar groups nothing
]
WRONG = [
    *[("47", "48"), (r"\frac{96}{2}", "48"), ("3.46", r"2 \sqrt { 3 }"), (r"\frac{2}{4}", r"\frac { 1 } { 2 }")],
    *[("[3,4]", "(3, 4)"), (r"\alpha", r"\beta"), ("", "2"), (r"x = 2\sqrt{3}", r"2 \sqrt { 3 }")],
]


def score(response, truth="2"):
    return scorer_for("hiyouga/geometry3k")(response, truth, False)


def test_answers_are_compared_as_in_verl():
    assert [pair for pair in RIGHT if score(rf"\boxed{{{pair[0]}}}", pair[1]) != 0.9] == []
    assert [pair for pair in WRONG if score(rf"\boxed{{{pair[0]}}}", pair[1]) != 0] == []


@pytest.mark.parametrize(
    ("response", "expected"),
    [
        ("<think>a\nb</think> So \\boxed{2}.", 1.0),
        (r"<think>a</think>\boxed{3}", 0.1),
        (r" <think>a</think>\boxed{2}", 0.9),
        (r"<think>\boxed{2}</think>", 0.9),
        (r"<think>a</think>\boxed{2", 0.0),
    ],
)
def test_thinking_before_the_box_earns_a_tenth(response, expected):
    assert score(response) == expected
    assert MODULES["verl.utils.reward_score.geo3k"]["compute_score"](predict_str=response, ground_truth="2") == expected


def test_an_answer_is_never_run_and_cannot_take_long():
    assert score(r"\boxed{[0.5][0]}", "0.5") == 0  # which Python would work out
    assert score("\\boxed{" + "(" * 30 + "9" + ")^9" * 30 + "}", "0.5") == 0
