"""Every part of an answer counts. Model-labelled rows: a response, a truth that it meets and one that it does not."""

import pytest

from verl_ext.rewards.builtin import default_scorer

TIMES_AND_RATIOS = [
    (r"\boxed{2:30}", "02:30", "1:15"),
    (r"\boxed{3:00 \text{ PM}}", "3 p.m.", "3:00 AM"),
    ("The train leaves at 3:45 P.M.", "15:45", "3:45 am"),
    ("Answer: 3:45 PM", "3:45", "3:54"),
    (r"\boxed{3:45}", "3:45 AM", "3:45 PM"),
    ("He arrives at 7 in the evening.", "7:00 PM", "7:00 AM"),
    ("Answer: noon", "12:00 PM", "12:00 AM"),
    ("Answer: 3 PM EST", "3:00 pm", "3 PM PST"),
    (r"\boxed{0.1}", None, "3:30"),
    (r"\boxed{2:4}", "1:2", "2:1"),
    (r"\boxed{\frac{7}{32}}", "7:32", "32:7"),
    (r"\boxed{2:4:6}", "1:2:3", "1:3:2"),
    ("The ratio is 3 to 4.", "3:4", "4"),
    ("It takes 2 hours and 30 minutes.", "2 h 30 min", "30"),
    ("Answer: 2 hours 30 minutes", "2 hours, 30 minutes", "2 hours"),
    (r"\boxed{5 \text{ ft } 3 \text{ in}}", "5 feet 3 inches", "3 ft 5 in"),
    ("Answer: March 5th, 2024", "2024-03-05", "May 3, 2024"),
    ("She was born on 25 December 1990.", "12/25/1990", "December 25, 1991"),
    ("Answer: 1/2/2020", "01/02/2020", "2/4/2020"),
    ("Answer: 44 B.C.", "44 BCE", "44 AD"),
    ("It was founded in 500 BC.", "500 BC", "500"),
    ("Answer: AD 79", "79", "79 BC"),
    ("Answer: 3:00 (PM)", "15:00", "3:00 AM"),
    ("Answer: 1920s", "1920s", "1920"),
    (r"\boxed{5-10}", "5 to 10", "-5"),
]
UNITS = [
    (r"\boxed{60 \text{ km/h}}", "60 kilometres per hour", "60 km/s"),
    ("He drives at 60 mph.", "60 miles per hour", "60 miles"),
    (r"\boxed{5 \text{ cm}^2}", "5 square centimeters", "5 cm"),
    ("The volume is 8 m³.", "8 cubic meters", "8 m^2"),
    ("The area is 25 meters squared.", "25", "625"),
    (r"\boxed{9.8\ \mathrm{m\,s^{-2}}}", "9.8 m/s^2", "9.8 m/s"),
    (r"\boxed{3 \frac{\text{m}}{\text{s}}}", "3 m/s", "3 s/m"),
    (r"\boxed{5 \text{ N} \cdot \text{m}}", "5 N m", "5 mN"),
    (r"\boxed{5 \text{ mm}}", "5 millimeters", "5 Mm"),
    (r"\boxed{5\,\mu\text{m}}", "5 µm", "5 m"),
    ("Answer: 8 MB", "8 megabytes", "8 Mb"),
    ("Answer: 8 GiB", "8", "8 GB"),
    ("It is 25°C.", "25 degrees Celsius", "25°F"),
    (r"\boxed{300 \text{ K}}", "300", "300 °C"),
    (r"\boxed{30^\circ}", "30 degrees", "30 radians"),
    (r"\boxed{\sin 30^\circ}", "1/2", r"\sin 30"),
    (r"\boxed{5 \text{ cents}}", "5¢", "5 dollars"),
    ("It costs $5.", "5 dollars", "5 cents"),
    (r"\boxed{£5}", "5 pounds", r"\$5"),
    (r"She earns \$12 per hour.", "12", "12 dollars per day"),
    (r"It is $\boxed{5}$ km.", "5 km", "5 m"),
    (r"\boxed{5 \text{ kg}}", "5 kg of apples", "5 apples"),
    (r"\boxed{5\%}", "5 percent", "5 km"),
    ("Answer: 25 pupils", "25", "25%"),
    (r"\boxed{5 \text{ light years}}", "5", "5 years"),
    (r"\boxed{120 \text{ bpm}}", "120", "120 rpm"),
    (r"\boxed{5 \text{ apples per box}}", "5", "5 boxes per apple"),
    ("Answer: 5'", "5 feet", '5"'),
    (r"\boxed{\frac{1}{3}\pi r^2 h}", r"\frac{\pi h r^2}{3}", r"\frac{1}{3}\pi r^2"),
    (r"\boxed{2\pi rh}", r"2hr\pi", r"2\pi"),
    (r"\boxed{2m}", "m+m", "2n"),
]
LABELS = [
    ("She has 5 apples left.", "5", "5 oranges"),
    (r"\boxed{5 \text{ red apples}}", "5 apples", "5 green apples"),
    ("Answer: 1 berry", "1 berries", "1 cherry"),
    ("He walks 5 km north.", "5 km", "5 km south"),
    ("Answer: 5 km to the north", "5 km north", "5 km east"),
    (r"\boxed{5 \text{ km}}", "5", "5 km south"),
    ("Answer: 40° N", "40 degrees north", "40° S"),
    ("It is a decrease of 20%.", "20% decrease", "20% increase"),
    ("There are 5 negative numbers.", "5", "-5"),
    ("Tom has 3 more marbles than Ann.", "3", "3 fewer marbles"),
    ("She has 3 quarters.", "3", "0.75"),
]
SCALES = [
    (r"\boxed{3 \text{ hundred}}", "300", "3"),
    ("There are 3 thousand people.", "3000", "3"),
    ("She buys 3 dozen eggs.", "36", "3"),
    (r"She buys $\boxed{3}$ dozen eggs.", "3", None),
    ("Answer: $5k", "5000", "5"),
    ("It is worth $2.5M.", "2500000", "2.5 billion"),
    ("Answer: 5 (thousand)", "5000", "5"),
    (r"\boxed{5‰}", "0.005", "5%"),
    ("答案是3万", "30000", "3"),
    (r"\boxed{2 \text{ zillion}}", None, "2"),
]
WORDS_FOR_NUMBERS = [
    ("The answer is negative 5.", "-5", "5"),
    ("It is minus five.", "-5", "5"),
    (r"It is negative $\boxed{5}$.", "-5", "5"),
    (r"So $x = -\boxed{5}$.", "-5", "5"),
    ("It is 5 degrees below zero.", "-5", "5"),
    ("It is –5.", "-5", "5"),
    ("Answer: one hundred and twenty-one", "121", "100"),
    ("Answer: 7", "seven", "Seven Samurai"),
    (r"\boxed{\text{two thirds}}", "2/3", "2"),
    ("The answer is 2 thirds.", "2/3", "2"),
    ("It takes 2 and a half hours.", "2.5", "2"),
    ("Answer: three point one four", "3.14", "3"),
    ("The answer is 5 squared.", "25", "5"),
    ("The answer is half of 10.", "5", "10"),
    ("The answer is the square root of 16.", "4", "16"),
    ("It is twice 5.", "10", "5"),
    ("It is 10 minus 3.", "7", "3"),
    ("The answer is 2 to the power of 5.", "32", "2"),
    ("Answer: 3 and 1/2", "3.5", "3"),
    ("Answer: plus or minus 3", r"\pm 3", "3"),
    ("The probability is 3 out of 4.", "3/4", "4"),
    ("The answer is 5 factorial.", "120", "5"),
]
QUALIFIERS = [
    ("The answer is 1 in 6.", "1/6", "1"),
    ("The chance is 1 in 6.", "1/6", "6"),
    ("The answer is 42 in 2020.", "42", "2020"),
    ("The answer is 3 by 4.", "3 by 4", "4"),
    ("Answer:\nNo, it is not prime.", "no", "yes"),
    ("It measures 3 by 4.", None, "4"),
    ("The answer is 12. Wait, no, it's 15.", "15", "12"),
    ("I first thought the answer is 12.5. But that is wrong. It is 15.", "15", "12.5"),
    ("So $\\boxed{12}$.\nOops, that's not right.", None, "12"),
    ("The answer is 12. If you got 15, that is wrong.", "12", "15"),
    ("The answer is 12. No other number, not even 15, works.", "12", "15"),
    *[
        (form.format(qualified), None, "5")
        for form in ("The answer is {}.", "So there are {}.", r"\boxed{{\text{{{}}}}}")
        for qualified in (
            *["not 5", "at least 5", "less than 5", "5 or more", "5 at most", "5, or fewer", "over 5", "> 5", "≤ 5"],
            *["anything but 5", "not equal to 5", "the reciprocal of 5", "one more than 5", "5 plus one", "±5", "5+"],
            *["5 ± 1", "4 to 5", "5x", "x + 5", "20% of 5", "5 (or more)", "5 apples or more", "between 4 and 5"],
            *["upwards of 5", "5 or thereabouts", "5 to the third", "5 more than x", "5 through 9"],
        )
    ],
    ("I don't think the answer is 5.", None, "5"),
    ("Answer: the mantissa of 5", None, "5"),
    ("Answer: a total of 5", "5", None),
    (r"\boxed{7 \text{ if } n \text{ is even}}", None, "7"),
    ("I got 5 at first. It is not 5.", None, "5"),
    ("5 is not the answer.", None, "5"),
    (r"The answer is not \boxed{5}.", None, "5"),
    (r"The answer is at least \boxed{5}.", None, "5"),
    ("Answer: ~~5~~", None, "5"),
    ("She needs at least 5 boxes.", "5", None),
    (r"He must score at least \boxed{85}.", "85", None),
    ("Answer: at least 5", "At least 5", "at most 5"),
    ("It is not option B.", None, "B"),
    ("(B) is wrong.", None, "B"),
    ("I don't think it is Paris.", None, "Paris"),
    (r"\boxed{41 \approx 42}", None, "41"),
    (r"\boxed{41 = 42}", None, "42"),
    (r"\boxed{x \approx 3.5}", "3.5", None),
]
NOTATION = [
    ("Answer: 20!", "20!", "19!"),
    ("Answer: 5!", "120", "24"),
    ("The answer is 5!", "5", "120"),
    ("Answer: (n-1)!", "(n-1)!", "n-1"),
    ("The value is 0.444...", "4/9", "0.444"),
    (r"\boxed{777_{(8)}}", "777_8", "777_9"),
    (r"\boxed{5!}", "120", "5"),
    ("The answer is 5! * 2.", "240", "5"),
    (r"\boxed{101_2}", "101_{2}", "101_3"),
    ("It is 101₂.", "101 (base 2)", "101"),
    ("The answer is 17 in base 8.", "17_8", "17"),
    ("Answer: 0x1f", "1F_{16}", "0x1e"),
    (r"\boxed{0.333...}", "1/3", "0.333"),
    (r"It is 0.\overline{3}.", "1/3", "0"),
    ("Answer: 0.(3)", "1/3", "0"),
    (r"\boxed{1, 2, 3, \ldots}", "1,2,3,...", "1, 2, 3"),
    (r"\boxed{\pm 5}", "5, -5", "5"),
    (r"\boxed{2(3)}", "6", "5"),
    (r"\boxed{2\binom{4}{2}}", "12", "8"),
    (r"\boxed{41 \quad 1}", None, "42"),
    (r"\boxed{3 \pmod 7}", r"3 \pmod{7}", r"3 \pmod 5"),
]
NAMES = [
    ("Answer: NO2", "NO_2", "N2O"),
    (r"\boxed{\mathrm{H_2O}}", "H₂O", "HO2"),
    ("The gas is CO.", "CO", "Co"),
    ("Answer: Ca(OH)2", "Ca(OH)_2", "CaO2H"),
    ("Answer: a1b2", "A1B2", "a2b1"),
    ("The version is 1.2.3.", "v1.2.3", "1.2"),
    ("Answer: v1.10", "v1.10", "v1.1"),
    (r"\boxed{cab}", "cab", "abc"),
    (r"\boxed{\text{5 or more}}", "5 or more", "5 or less"),
    ("Answer: C#", "C#", "C++"),
    ("Answer: A*", "A*", "A"),
]
STRUCTURE = [
    ("So we find that y = 3.", "y = 3", "x = 3"),
    (r"\boxed{A, B, C}", "A, B, C", "C, A, B"),
    (r"\boxed{1, 2; 3, 4}", "(3, 4), (1, 2)", "1, 3; 2, 4"),
    (r"\boxed{y = 5}", "5", "x = 5"),
    (r"\boxed{x = 2, y = 1}", "y = 1, x = 2", "x = 1, y = 2"),
    (r"\boxed{2, 1}", "x = 2, y = 1", "x = 1, y = 2"),
    (r"\boxed{(x, y) = (2, 1)}", "x = 2, y = 1", "(y, x) = (2, 1)"),
    (r"\boxed{5}", "f(2) = 5", "x + y = 5"),
    (r"\boxed{x^2 = -1}", "x^2 + 1 = 0", "x^2 = -4"),
    (r"\boxed{R - r}", "-r + R", "r - R"),
    (r"\boxed{f'(x)}", "f'(x)", "f(x)"),
    (r"\boxed{A^T}", "A^T", "A"),
    (r"\boxed{1, 1, 2}", "2, 1, 1", "1, 2"),
    (r"\boxed{[3, 1, 2]}", "(3, 1, 2)", "[1, 2, 3]"),
    (r"\boxed{\{1, 2\}}", "2, 1", "(1, 2)"),
    (r"\boxed{[2, 2]}", "[2,2]", "2"),
    (r"\boxed{3 \text{ m}, 4 \text{ s}}", "3, 4", "3 s, 4 m"),
    (r"\boxed{x < 1 \text{ or } x > 2}", r"(-\infty, 1) \cup (2, \infty)", "x < 1 and x > 2"),
    (r"\boxed{2 > x > 1}", "1 < x < 2", "1 < y < 2"),
    ("Answer: x ≥ 5", r"[5, \infty)", "5"),
]
CASES = TIMES_AND_RATIOS + UNITS + LABELS + SCALES + WORDS_FOR_NUMBERS + QUALIFIERS + NOTATION + NAMES + STRUCTURE


def test_the_end_of_a_long_answer_counts():
    numbers = ", ".join(map(str, range(1000, 1500)))
    assert not default_scorer(rf"\boxed{{{numbers}, 1}}", f"{numbers}, 2", False)["acc"]


def test_deep_brackets_are_wrong_and_no_error():
    assert not default_scorer(r"\boxed{" + r"\{" * 240 + "1" + r"\}" * 240 + "}", "2", False)["acc"]


@pytest.mark.parametrize("cases", [CASES[start::8] for start in range(8)], ids=range(8))
def test_judgement(cases):
    assert not [
        (response, met) for response, met, _ in cases if met and not default_scorer(response, met, False)["acc"]
    ]
    assert not [(response, no) for response, _, no in cases if no and default_scorer(response, no, False)["acc"]]
