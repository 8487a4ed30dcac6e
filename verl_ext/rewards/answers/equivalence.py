"""Decides whether a final answer equals the truth."""

import re
from collections.abc import Iterator

from verl_ext.rewards.answers.formulas import same_formula
from verl_ext.rewards.answers.notation import (
    LONGEST,
    SCALE,
    SCALES,
    choice,
    is_words,
    latex,
    measures,
    plain,
    without_units,
)
from verl_ext.rewards.answers.truth import Truth


def judge(answer: str, truth: Truth) -> tuple[bool, str]:
    """Whether the answer is right, and the answer in the form in which votes are counted."""
    if len(answer) > LONGEST + len(truth.text):
        return False, answer[:LONGEST]
    answer, gold = plain(answer), plain(truth.text)
    if truth.is_choice and (letter := choice(answer)):
        return letter == choice(gold), letter
    if truth.is_words and _spelling(answer) == _spelling(gold) != []:
        return True, answer
    if truth.is_words and is_words(answer) and not re.search(r"[=+^\\]", gold):
        return False, answer  # as products of letters, "no" would equal "on"
    is_same_text = _tight(answer) == _tight(gold) != ""
    answer, gold = latex(answer), latex(gold)
    candidates = _candidates(answer) if truth.parts == 1 else [answer]
    return is_same_text or any(_equal(candidate, gold) for candidate in candidates), without_units(answer)


def _spelling(text: str) -> list[str]:
    return re.findall(r"\w+|[-+#/<>=]", re.sub(r"^(?:the|an?) ", "", text.casefold()))


def _candidates(answer: str) -> list[str]:
    """`2/3 or 0.67` is one answer in two forms, and either may match. `41 or 42` stays a list and matches neither."""
    forms = re.split(r",? (?:or|\\approx) ", answer)
    if len(forms) == 2:
        for exact, rounded in (forms, forms[::-1]):
            exact = _scaled(without_units(exact.rpartition("=")[2]))
            if decimal := re.fullmatch(r"(-?\d*\.(\d+)|-?\d+(?= ?%)) ?(%?)", without_units(rounded)):
                places = len(decimal[2] or "") + 2 * len(decimal[3])
                nearest = rf"\lfloor ({exact}) \cdot 10^{{{places}}} + 0.5 \rfloor"
                if same_formula(nearest, decimal[1].replace(".", "")):
                    return forms
            elif same_formula(exact, _scaled(without_units(rounded))):
                return forms
    return [answer]


def _equal(answer: str, truth: str) -> bool:
    given, wanted = measures(answer), measures(truth)
    if given and wanted and not given & wanted:
        return False
    pairs = dict.fromkeys(_readings(answer, truth))
    return any(left and (_tight(left) == _tight(right) or same_formula(left, right)) for left, right in pairs)


def _tight(text: str) -> str:
    return re.sub(r"(?<![\d,]) | (?!\d)|(?<=,) (?!\d{3})", "", text)  # "1 2" is not 12, nor "1, 200" 1,200


def _readings(answer: str, truth: str) -> Iterator[tuple[str, str]]:
    """The pairs to compare: as written, and then without what a truth usually leaves out."""
    yield _scaled(answer), _scaled(truth)
    answer = re.sub(r"^\(? ?[A-E] ?\) ?(?=[-\d\\])|(?<=\d):00\b", "", answer)  # the label of a choice; a full hour
    answer, truth = without_units(answer), without_units(re.sub(r"(?<=\d):00\b", "", truth))
    if truth.count("=") != 1 and not re.search(r"[,;<>!]|\b(?:or|and)\b", f"{answer} {truth}"):  # a calculation
        answer, truth = answer.rpartition("=")[2].strip(), truth.rpartition("=")[2].strip()
    if "." in truth + answer and re.fullmatch(r"-?\d+[.,]\d+ -?\d+[.,]\d+", f"{answer} {truth}"):  # a decimal comma
        answer, truth = answer.replace(",", "."), truth.replace(",", ".")
    yield _scaled(answer), _scaled(truth)
    if not (SCALE.search(answer) and SCALE.search(truth)):  # 50% is 0.5, but also 50 to a question that says "percent"
        yield SCALE.sub("", answer).strip(), SCALE.sub("", truth).strip()


def _scaled(text: str) -> str:
    return SCALE.sub(lambda scale: rf"\cdot {SCALES[scale[0]]}", text)
