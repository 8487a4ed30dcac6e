import pytest
import sympy
from sympy.parsing import sympy_parser

from verl_ext.core.task import Task
from verl_ext.rewards.builtin import scorer_for
from verl_ext.rewards.request import RewardRequest
from verl_ext.rewards.runner import _compare_with_truth


# The expected values of the first two tests are outputs of verl 0.9.1.
@pytest.mark.parametrize(
    ("response", "truth", "right", "pred"),
    [
        ("Answer: 42", "42", True, "42"),
        ("so\nanswer : $42$", "42", True, "42"),
        ("Answer: 41\nAnswer: 42", "42", True, "42"),
        ("Answer: 42\nAnswer: 41", "42", False, "41"),
        ("Answer: 1,000", "1000", True, "1000"),
        ("Answer: 42.", "42", False, "42."),
        ("Answer: 42.0", "42", False, "42.0"),
        ("Answer: 042", "42", False, "042"),
        ("Answer: \\boxed{42}", "42", True, "42"),
        ("so \\boxed{42}", "42", True, "42"),
        ("**Answer:** 42", "42", False, "**42"),
        ("Answer: x = 42", "42", True, "42"),
        ("Answer: 42 degrees", "42", True, "42"),
        ("Answer: \\frac12", "\\frac{1}{2}", True, "\\frac{1}{2}"),
        ("Answer: -7", "-7", True, "-7"),
        ("42", "42", False, "[INVALID]"),
        ("", "42", False, "[INVALID]"),
        ("Answer: 42\n" + "more words " * 40, "42", False, "[INVALID]"),
    ],
)
def test_math_dapo_matches_verl(response, truth, right, pred):
    expected = {"score": 1.0 if right else -1.0, "acc": right, "pred": pred}
    assert scorer_for("math_dapo")(response, truth, False) == scorer_for("aime24")(response, truth, False) == expected


@pytest.mark.parametrize(
    ("response", "truth", "score"),
    [
        ("#### 18", "18", 1.0),
        ("#### 18.", "18", 0.0),
        ("####18", "18", 0.0),
        ("#### 1,200", "1200", 1.0),
        ("#### -3", "-3", 1.0),
        ("#### 17\n#### 18", "18", 1.0),
        ("#### $18", "18", 0.0),
        ("It is 18", "18", 0.0),
        ("#### 18.0", "18", 0.0),
        ("", "18", 0.0),
    ],
)
def test_gsm8k_matches_verl(response, truth, score):
    assert scorer_for("openai/gsm8k")(response, truth, False) == score


@pytest.mark.parametrize(
    ("source", "response", "truth", "score"),
    [
        ("lighteval/MATH", r"\boxed{3} no, \boxed{\dfrac12}", r"\frac{1}{2}", 1),
        ("lighteval/MATH", r"\boxed{x = .5}", "1/2", 1),
        ("lighteval/MATH", r"\boxed{\left(1, \sqrt2\right)}", r"(1,\sqrt{2})", 1),
        ("lighteval/MATH", r"\boxed{90^\circ}", r"So it is $\boxed{90}$.", 1),
        ("lighteval/MATH", "90", "90", 0),
        ("lighteval/MATH", r"\boxed{90", "90", 0),
        ("addition", "27 + 82 = 109.", "109", 1),
        ("addition", "109 or 110", "109", 0),
        ("addition", "-109", "109", 0),
        ("addition", "9" * 5000, "109", 0),
        ("addition", "", "109", 0),
        ("addition", "The sum of 27 and 82 is **109**!", "109", 1),
        ("addition", "$27 + 82 = 109.0$", "109", 1),
        *[("addition", wrong, "109", 0) for wrong in ("0.109", "1,109", "−109", "negative 109", "not 109", "1/109")],
        *[("addition", wrong, "109", 0) for wrong in ("110 or 109", "109 thousand", "27 + 109", "27 + 82")],
        ("mine", "**Answer:** 42", "42", 1),
        ("mine", "First 3, then 6.\n#### 18.", "18", 1),
        ("mine", "#### 18\nThat took 2 steps.", "18", 1),
        ("mine", "Answer: 41\nAnswer: $42", "42", 1),
        ("mine", "The answer is 1,200 dollars.", "1200", 1),
        ("mine", "So she makes 18 dollars.", "18", 1),
        ("mine", r"Thus $\boxed{\frac{1}{2}}$.", "0.5", 1),
        ("mine", "It comes to 2/4", "1/2", 1),
        ("mine", "Answer: 1 + x^2", "x^2+1", 1),
        ("mine", "Answer: 7", "007", 1),
        ("mine", "The answer is **paris**.", "Paris", 1),
        ("mine", "Answer: on", "no", 0),
        ("mine", "Answer: 42\nAnswer: 41", "42", 0),
        ("mine", "Answer: -42", "42", 0),
        ("mine", "", "42", 0),
    ],
    ids=lambda value: str(value)[:20],
)
def test_other_scorers(source, response, truth, score):
    result = scorer_for(source)(response, truth, False)
    assert (result["score"] if isinstance(result, dict) else result) == score


def test_a_truncated_sum_is_wrong():
    assert scorer_for("addition")("109", "109", True) == {"score": 0.0, "acc": False, "pred": "109"}


def test_model_text_never_reaches_eval(monkeypatch, tmp_path):
    evaluated, original = [], sympy_parser.eval_expr
    monkeypatch.setattr(sympy_parser, "eval_expr", lambda *args: evaluated.append(args[0]) or original(*args))
    code = f"open('{tmp_path}/made', 'w')"
    matrix = rf"$\begin{{pmatrix}}\text{{{code}}}\end{{pmatrix}}$"
    for response in ("It is 3*(4+5)", r"\boxed{2.75}", f"Answer: {code}", rf"\boxed{{\text{{{code}}}}}", matrix):
        assert not scorer_for("mine")(response, "1", False)["acc"]
    assert not evaluated and not list(tmp_path.iterdir())
    assert sympy.sympify("1 + 1") == 2 and evaluated  # other code keeps the usual sympy, and the spy sees it


@pytest.mark.parametrize(
    "truth", ["METADATA = {}\n\ndef check(candidate):\n    assert candidate(1)", '["assert f(1)"]']
)
def test_a_test_of_code_is_not_compared_as_text(truth):
    request = RewardRequest(task=Task(0, 0, [1], "", "default", truth), response="1", seed=0)
    with pytest.raises(TypeError, match=r"data\.data_source=code"):
        _compare_with_truth(request)
