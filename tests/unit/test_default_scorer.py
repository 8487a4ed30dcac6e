"""The default scorer on model-made cases. Each row is a response, a truth that it meets and one that it does not."""

import time

import pytest

from verl_ext.core.votes import vote_key
from verl_ext.rewards.builtin import default_scorer

THINKING = [
    ("<think>I guess the answer is 42.\nNo, wrong.</think>\nThere are 17 apples.", "17", "42"),
    (r"<think>Maybe \boxed{42}? Let me check again, since", None, "42"),
    (r"<think>\boxed{42}</think>", None, "42"),
    (r"<think>\boxed{42}</think>I do not know.", None, "42"),
    ("So \\boxed{42}? No.\n</think>\n\nIt is 17.", "17", "42"),
    (r"<think>a</think>So far 3.<think>\boxed{42}</think>It is 17.", "17", "42"),
    (r"<think>a</think>\boxed{17}<think>or \boxed{42}", "17", "42"),
    (r"<think>I use <think> and <answer>42</answer></think>17", "17", "42"),
    (r"<THINKING>\boxed{42}</THINKING>17", "17", "42"),
    (r"<reasoning>Answer: 42</reasoning> 17", "17", "42"),
    (r"<seed:think>\boxed{42}</seed:think>17", "17", "42"),
    (r"[THINK]\boxed{42}[/THINK]17", "17", "42"),
    (r"◁think▷\boxed{42}◁/think▷17", "17", "42"),
    (r"<|begin_of_thought|>\boxed{42}<|end_of_thought|><|begin_of_solution|>17<|end_of_solution|>", "17", "42"),
    (r"<|channel|>analysis<|message|>\boxed{42}<|end|><|start|>assistant<|channel|>final<|message|>17", "17", "42"),
    (r"<|channel|>analysis<|message|>\boxed{42}<|end|>", None, "42"),
    (r"analysisMaybe \boxed{42}.assistantfinal17", "17", "42"),
]
TAGS = [
    ("<answer>Paris</answer>", "Paris", "London"),
    ("<answer>\nParis\n</answer>\nI checked 2 maps.", "Paris", "2"),
    (r"\boxed{41} <answer>42</answer> Answer: 43", "42", "41"),
    ("<answer>41</answer> No: <answer>42</answer>", "42", "41"),
    (r"<answer>So \boxed{42}, in 3 steps</answer>", "42", "3"),
    ("<answer>42 apples in 6 boxes</answer>", "42", "6"),
    ("<answer>She has 6 boxes.\nThat makes 42.</answer>", "42", "6"),
    ("<answer>x^2 + 1</answer>", "1+x^2", "1"),
    ('{"answer": 42, "confidence": 0.9}', "42", "0.9"),
    ("<answer>42", "42", "4"),
    ("I use <answer>...</answer> tags. <answer>Paris", "Paris", None),
    ("<answer></answer><answer>Paris</answer>", "Paris", None),
    ("<answer>41</answer> or <answer></answer> or <answer>42</answer>", None, "42"),
    ("<answer></answer><answer>41</answer><answer>42</answer>", None, "42"),
    ("I use <answer> </answer> tags. It is 42.", "42", None),
    ("<|begin_of_box|>42<|end_of_box|> in 3 steps", "42", "3"),
]
BOXES = [
    ("\\boxed{42}\n\nLet me verify the answer: 42 / 6 = 7.", "42", "7"),
    ("\\boxed{42}\nThe answer is correct, as 42 / 6 = 7.", "42", "7"),
    ("\\boxed{42}\nIf the answer is 41, a box is short.", "42", "41"),
    ("\\boxed{42}\nIn dozens, the answer is 3.5.", "42", "3.5"),
    ("\\boxed{42}\n**Answer:** Her 6 boxes hold 42 apples.", "42", "6"),
    ("\\boxed{42}\nAnswer: 42 / 6 = 7, as required", "42", "7"),
    ("\\boxed{42}\n#### Check\n42 / 6 = 7", "42", "7"),
    ("\\boxed{Paris}\nThe answer is well known.", "Paris", None),
    ("\\boxed{41}\nWait, the answer is 42.", "42", "41"),
    ("\\boxed{41}\nFinal answer: $42$", "42", "41"),
    ("Answer: 41\nNo, it is \\boxed{42}", "42", "41"),
    (r"\boxed{41}. Wait, no: \boxed{42}", "42", "41"),
    (r"A box holds \boxed{7}, so in all she has \boxed{42}.", "42", "7"),
    ("\\boxed{42}\n\n**Final Answer**\n\\[ \\boxed{42} \\]", "42", None),
    (r"\boxed{42}, written in \boxed{}", "42", None),
    (r"\boxed{42}. Alternatively, 6 boxes of 7.", "42", "6"),
    ("\\boxed{\\frac13}\nThe answer is about 0.33.", "1/3", "0.33"),
    ("\\boxed{42}\nAnswer: B", "42", None),
    (r"\boxed{\text{The answer is 42}}", "42", None),
    (r"\boxed{\boxed{42}}", "42", None),
    (r"$\boxed 42$ in 3 steps", "42", "3"),
    (r"\fbox{42} in 3 steps", "42", "3"),
    (r"\boxed{42", None, "42"),
    (r"\boxed{2}", "2", r"\boxed{1} and \boxed{2}"),
    (r"\boxed{1} and \boxed{2}", r"\boxed{1} and \boxed{2}", "2"),
    (r"\boxed{2, 1}", r"\boxed{1} and \boxed{2}", r"\boxed{1}, \boxed{2}, \boxed{3}"),
    ("(a) It is \\boxed{1}.\n(b) The same argument gives \\boxed{200}.", r"\boxed{1} and \boxed{200}", "1200"),
    (r"\boxed{3}, \boxed{1}, \boxed{2}", "1, 2, 3", "1, 2"),
    (r"$x = \boxed{1}$ or $x = \boxed{-2}$", "-2, 1", "-2"),
    (r"\boxed{\text{red}} and \boxed{\text{blue}}", r"\boxed{red} and \boxed{blue}", "blue"),
]
STATEMENTS = [
    ("#### Step 2: conclude\nShe eats 7 eggs.", "7", "2"),
    ("#### 2. Conclude\nShe eats 7 eggs.", "7", "2"),
    ("#### 2 Conclusion\nShe eats 7 eggs.", "7", "2"),
    ("#### Conclusion\nParis", "Paris", "Conclusion"),
    ("#### Step 1\n6 * 12 = <<6*12=72>>72\n#### 72", "72", "1"),
    ("#### $18\nThat took 2 steps.", "18", "2"),
    ("#### 18 dollars\nThat took 2 steps.", "18", "2"),
    ("#### Paris", "Paris", None),
    ("#### Final Answer\n42\n\nThat took 2 steps.", "42", "2"),
    ("**Final Answer**\n\\[\n\\frac{1}{2}\n\\]\nThat took 3 steps.", "0.5", "3"),
    ("**Final Answer:** 42 🎉", "42", None),
    ("Answer: Mr. Li has 42 apples. That took 3 steps.", "42", "3"),
    ("The answer is 42, so half is 21.", "42", "21"),
    ("Correct answers: 6\nPoints: 42", "42", "6"),
    ("Each right answer is 6 points.\nA: 42", "42", "6"),
    ("Answer:\n- 42", "42", "-42"),
    ("The answer is 42 because 42 / 6 = 7.", "42", "7"),
    ("The answer is 42. Let me check the answer: 42 / 6 = 7.", "42", "7"),
    ("The answer is 42, not 41.", "42", "41"),
    ("The answer is not 41. She has 42.", "42", "41"),
    ("The answer is 42 (6 * 7).", "42", "7"),
    ("The answer is 42, 6 more than before.", "42", "6"),
    ("The answer is a multiple of 7. She has 42.", "42", "7"),
    ("The answer to the question is approximately 42, after 3 steps.", "42", "3"),
    ("Answer: 6 boxes * 7 apples = 42 apples", "42", "6"),
    ("Answer: She has 42 apples in 6 boxes.", "42", "6"),
    ("Answer: The cost of 6 boxes is $42.", "42", "6"),
    ("答案是42，共3步。", "42", "3"),
    ("She has 42 apples (6 boxes of 7).", "42", "7"),
    ("In 2020, 42 people came.", "42", "2020"),
    ("It costs $5 and then $37, so $42 in all.", "42", "5"),
    ("There are 42 values of $x$.", "42", None),
    ("6 * 7 = <<6*7=42>>42 apples\nA: 42", "42", "7"),
    ("\\[\n\\begin{aligned} n &= 6 \\cdot 7 \\\\ &= 42 \\end{aligned}\n\\]", "42", "7"),
    ("x^2+1", "1+x^2", "1"),
    ("42", "6 * 7 = 42\n#### 42", "It is 7."),
]
HEDGES = [
    *[
        (hedge, None, truth)
        for truth in ("41", "42")
        for hedge in (
            r"\boxed{41} or \boxed{42}",
            r"\boxed{41}\boxed{42}",
            r"It may be \boxed{41}. Alternatively, it could be \boxed{42}.",
            r"\boxed{41 \text{ or } 42}",
            r"\boxed{41, 42}",
            r"$\boxed{41}$, or maybe 42",
            "The answer is 41 or 42.",
            "The answer is either 41 or 42.",
            "The answer is 41 (or 42).",
            "The answer is 41. Or maybe 42.",
            "Answer: 41 apples or 42 apples",
            "<answer>40, 41, 42</answer>",
            "<answer>41</answer> or <answer>42</answer>",
            "It could be 40, 41 or 42.",
            "41, 42",
        )
    ],
    ("The answer is A or B.", None, "A"),
    (r"\boxed{A}, \boxed{B}", None, "A"),
    ("Answer: (A) or (B)", None, "B"),
    ("It is option A or option B.", None, "B"),
    ("Answer: Paris or London", None, "Paris"),
    ("It is London or it is Paris.", None, "Paris"),
    ("The answer is 1/2 or 0.5.", "0.5", None),
    (r"The answer is $\frac{2}{3}$ or 66.67%.", "2/3", "0.6"),
    (r"\boxed{\frac{70}{9} \approx 7.78}", "7.78", "7.77"),
    ("The answer is 90 minutes, or 1.5 hours.", "90", "1.5"),
]
NUMBERS = [
    *[(r"\boxed{50\%}", truth, "5") for truth in ("50", "0.5", "50%", r"50\%", "1/2")],
    (r"\boxed{12.5\%}", "12.5", "12.4%"),
    (r"\boxed{50\%}", None, "0.5%"),
    (r"\boxed{50}", "50%", "0.5"),
    (r"\boxed{0.5}", "50%", "50"),
    (r"$\boxed{28}$ percent", "0.28", None),
    (r"\boxed{33\frac{1}{3}\%}", "1/3", "0.33"),
    (r"\boxed{x = 50\%}", "0.5", None),
    (r"\boxed{(10\%, 20\%)}", "(0.1, 0.2)", "(0.1, 0.3)"),
    ("It rose by 12.5%.", "0.125", "125"),
    ("It is $1.5 million.", "1500000", "1500"),
    (r"\boxed{1.5 \text{ million}}", "1,500,000", "1.5"),
    ("Answer: 1500000", "1.5 million", "1.5 billion"),
    (r"\boxed{1.6 \times 10^{-19}}", "1.6e-19", r"3.2 \times 10^{-19}"),
    ("0.0000001", "1e-7", "0.0000002"),
    ("0.0000001", "10^{-7}", "0"),
    ("1000", "1e3", "1e4"),
    ("0.00001", "1e-05", "1e-06"),
    ("It is 1.6 x 10^-19 C.", "1.6E-19", "19"),
    ("It is 6.022 × 10²³ atoms.", "6.022e+23", "6.023e23"),
    (r"\boxed{2e3}", "2000", "3e2"),
    (r"\boxed{\frac{1}{2^{99}}}", "2^{-99}", r"\frac{1}{2^{98}}"),
    (r"\boxed{\sqrt{2} \cdot 10^{-30}}", "1.4142136e-30", r"\sqrt{3} \cdot 10^{-30}"),
    (r"\boxed{(1e-9, 2)}", "(0.000000001, 2)", "(2e-9, 2)"),
    (r"\boxed{x = 10^{-9}}", "x = 1e-9", "x = 2e-9"),
    (r"\boxed{100000000000000000001}", "10^{20}+1", "1e20"),
    ("1000000.5", "2000001/2", "1000000"),
    ("1234567.89", "1,234,567.890", "1234567.88"),
    ("0.333333", "1/3", None),
    ("0.33", "33/100", "1/3"),
    ("0.3", "0.30000000000000004", None),
    (r"\boxed{0.1\overline{6}}", "1/6", "0.16"),
    ("Answer: 2 1/2", "2.5", "1"),
    ("It takes 1½ hours.", "1.5", "1"),
    ("It is −5.", "-5", "5"),
    ("He lost -$5.", "-5", "5"),
    (r"\boxed{\$1,234.50}", "1234.5", "1234"),
    (r"\boxed{1{,}000{,}000}", "1,000,000", "1000"),
    (r"\boxed{10,\!000}", "10 000", "10"),
    (r"\boxed{€12}", "12", "$12"),
    (r"\boxed{3{,}14}", "3.14", "314"),
    (r"\boxed{9.8\,\mathrm{m/s^2}}", "9.8", None),
    (r"\boxed{12 \text{ cm}^2}", "12", "144"),
    (r"\boxed{5\text{ km}}", "5 kilometers", "5 m"),
    (r"\boxed{42 \text{ red apples}}", "42", None),
    (r"\boxed{25^\circ\text{C}}", "25", None),
    (r"\boxed{3^{\text{rd}}}", "3", None),
    ("42", r"42\text{ cm}", "43 cm"),
    ("She wakes at 4:00 am.", "4", "0"),
    ("Answer: one million, two thousand and three", "1002003", "3"),
    *[(f"Answer: {dotless}", None, "1") for dotless in ("fıve", "one point fıve", "one fıfth", "mıdnight")],
    ("Answer: 2 tımes 3", None, "6"),
    ("Answer: Aprıl 5", None, "April 6"),
    ("Answer: one thousand million", None, "1000"),
    ("Answer: one thousand, two thousand", None, "3000"),
    ("Answer: one thousand, two thousand", None, "2000"),
]
FORMULAS = [
    (r"\boxed{(1, 2)}", r"\left(1,2\right)", "(2, 1)"),
    (r"\boxed{(1, 200)}", "(1,200)", "1200"),
    ("The point is (3, -1).", "(3,-1)", "-1"),
    (r"\boxed{[0, 1)}", "[0,1)", "[0, 1]"),
    (r"\boxed{x > 3}", r"(3, \infty)", r"[3, \infty)"),
    ("Answer: (-∞, 0) ∪ (1, ∞)", r"(-\infty,0)\cup(1,\infty)", r"(1, \infty)"),
    (r"\boxed{\{3, 1, 2\}}", r"\{1,2,3\}", r"\{1,2\}"),
    ("The roots are x = 1 and x = 2.", "2, 1", "1"),
    (r"\boxed{1 \pm \sqrt2}", r"1-\sqrt{2}, 1+\sqrt{2}", r"1+\sqrt{2}"),
    (r"\boxed{(x+1)^2}", "x^2+2x+1", "x^2+1"),
    (r"\boxed{ax + b}", "b+ax", "ax"),
    (r"Answer: (0, 1) \cup (2, 3)", r"(2,3)\cup(0,1)", "(0, 1)"),
    ("The answer is $3! + 2 (3 + 4)$.", "20", "3"),
    (r"\boxed{0.1x}", r"\frac{x}{10}", "0.1"),
    (r"\boxed{2t}", r"t \cdot 2", "2"),
    (r"\boxed{y = 2x + 1}", "2x - y + 1 = 0", "y = 2x"),
    (r"\boxed{\gamma + \beta}", r"\beta+\gamma", r"\beta"),
    (r"\boxed{\Gamma(5)}", "24", None),
    ("Answer: 2*sqrt(3)", r"\sqrt{12}", "2"),
    ("It is 2√3 cm.", r"\sqrt{12}", "2"),
    ("Answer: pi/2", r"\frac{\pi}{2}", "2"),
    (r"\boxed{\begin{pmatrix} 0.5 \\ 1e-9 \end{pmatrix}}", r"\begin{bmatrix}1/2\\10^{-9}\end{bmatrix}", None),
    (r"\boxed{\begin{pmatrix} 1 \\ 0.0000001 \end{pmatrix}}", None, r"\begin{pmatrix}1\\0\end{pmatrix}"),
]
TEXT = [
    *[
        (response, "B", "A")
        for response in (
            "B",
            r"\boxed{\text{(B)}}",
            r"\boxed{\textbf{(B)}\ 42}",
            "Answer: b",
            "The answer is **B) Paris**.",
            "The answer is B because A is too small.",
            "A is too small. The correct option is (B).",
            "<answer>Option B</answer>",
            "\\boxed{B}\nAnswer: 42",
            "So I pick B.",
        )
    ],
    ("Answer: A dog barks.", None, "A"),
    (r"\boxed{\textbf{(B)}\ 42}", "42", None),
    (r"\boxed{\text{New York}}", "new york", "York"),
    ("The capital is **Paris**.", r"\text{Paris}", "capital"),
    ("The capital is not Paris.", None, "Paris"),
    ("The answer is Paris. It lies on the Seine.", "Paris", "Seine"),
    ("The answer is right triangle. Its sides fit.", "right triangle", "triangle"),
    ("The answer is right triangle or acute triangle. Its sides fit.", None, "right triangle"),
    ("Answer: left. The answer is right.", "left", "right"),
    ("Answer: Yes, it does.", "yes", "no"),
    (r"\boxed{on}", "on", "no"),
    (r"\boxed{listen}", "Listen", "silent"),
    ("Answer: Apollo 11", "Apollo 11", "Apollo 12"),
    ("Answer: St. Louis", "St. Louis", "St. Paul"),
    ("Answer: 北京", "北京", "京北"),
    ("Answer: Москва", "москва", "васком"),
    ("Answer: 5 March", "5 march", "5 April"),
    ("Answer: 2024-03-05", "2024-03-05", "2024-05-03"),
    (r"\boxed{\infty}", "infinity", None),
]
CASES = THINKING + TAGS + BOXES + STATEMENTS + HEDGES + NUMBERS + FORMULAS + TEXT


@pytest.mark.parametrize(("response", "met", "missed"), CASES, ids=lambda value: str(value)[:30])
def test_judgement(response, met, missed):
    assert met is None or default_scorer(response, met, False)["score"] == 1
    assert missed is None or default_scorer(response, missed, False)["score"] == 0


@pytest.mark.parametrize(
    ("response", "score"),
    [("So far 42, and then", 0), ("<answer>42", 0), (r"\boxed{42} Let me", 1), ("Answer: 42\nLet me", 1)],
)
def test_a_response_that_was_cut_off_counts_only_for_what_it_marked(response, score):
    assert default_scorer(response, "42", True)["score"] == score


@pytest.mark.parametrize(
    ("truth", "camps"),
    [
        ("7", [[r"1{,}200 \text{ cm}", r"\$1,200", "1200"], ["7", "7.0", "7 km", "seven"], ["7 hundred", "700"]]),
        (
            "1/2",
            [["0.5", r"\frac12", r"50\%", "2/4"], [r"\sqrt{12}", r"2\sqrt3"], ["x+1", "1+x"], ["y+1"], ["2^3", "8"]],
        ),
        ("5 km", [["5", "5 kilometres"], ["5 m", "5 meters"], ["6", "6 km"], ["not 5"]]),
        (r"40\%", [["40", "0.4", r"40\%"], ["50", "0.5", r"50\%"]]),
        ("(1, 2)", [["(1,2)", "(1.0, 2)"], ["(2, 1)", "(4/2, 1)"], ["3, 4", "4, 3"]]),
        ("3 PM", [["15:00", "3:00 pm"], ["4 p.m.", "16:00"], ["4 am"]]),
        ("7", [["10 to 12"], ["22"], ["2 to 20"]]),
        ("B", [["B", "(b)"], ["C", "(C) Paris"]]),
        ("Paris", [["paris", r"\text{Paris}"], ["The Hague", "hague"]]),
    ],
)
def test_equal_answers_vote_together_whether_right_or_wrong(truth, camps):
    results = [[default_scorer(rf"\boxed{{{answer}}}", truth, False) for answer in camp] for camp in camps]
    keys = [{vote_key(result.get("pred_key", result["pred"])) for result in camp} for camp in results]
    assert all(len(camp) == 1 for camp in keys) and len(set().union(*keys)) == len(camps)


def test_the_prediction_shows_the_answer_as_found():
    assert default_scorer(r"So \boxed{\frac{2}{4} \text{ cents}}.", "5", False)["pred"] == r"\frac{2}{4} cents"
    assert default_scorer("I give up.", "5", False) == {"score": 0, "acc": False, "pred": "[INVALID]"}


@pytest.mark.parametrize(
    "piece",
    [*" \n9(${*", "1, ", "1+", "99|", "_A", "\\[", "\\boxed{", "\\boxed{1}", "<think>", "<answer>", "answer is "],
)
def test_degenerate_text_is_judged_quickly(piece):
    default_scorer("1", "2", False)  # the imports
    text, start = piece * (50_000 // len(piece)), time.process_time()
    for response in (text, f"Answer: {text}x", rf"\boxed{{{text}}}"):
        assert not default_scorer(response, "42", False)["acc"]
    assert time.process_time() - start < 3


@pytest.mark.parametrize(
    "answer", ["9^{9^{9^9}}", "10^{10^{10}}", "1e999999999", "(10^{9})!", "(x+1)^{9999}", "((9^{999})^{999})^{999}"]
)
@pytest.mark.timeout(30)
def test_huge_values_are_not_worked_out(answer):
    assert not default_scorer(rf"\boxed{{{answer}}}", "42.5", False)["acc"]
    assert default_scorer(rf"\boxed{{{answer}}}", answer, False)["acc"]
