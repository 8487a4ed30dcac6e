"""Finds the `\\boxed{}` answers in a text, in one pass however long it is."""

import re

from verl_ext.rewards.answers.candidates import HEDGE, LIST_GAP, NAME, VALUE, Candidate, find_connective
from verl_ext.rewards.answers.context import words_after, words_before_box
from verl_ext.rewards.answers.notation import plain
from verl_ext.rewards.answers.truth import Truth, count_parts

BRACE = re.compile(r"(?P<box>\\(?:boxed|fbox) ?\{)|\\boxed (?P<bare>[^\s${}]{1,40})|\\[{}]|[{}]")
ALTERNATIVE = re.compile(rf"(?<= )(?:{VALUE.pattern}|[A-H]\b)")
r"""A value or an option letter after a box, which may be offered as an alternative: `\boxed{41} or 42`."""
CORRECTION = re.compile(r"(?i)\b(?:no|not|wait|wrong|actually|instead|mistake)\b")
MAX_HEDGE_GAP = 60
"""Two values that are at most this many characters apart may be the alternatives of one hedge."""
MAX_BOXES = 50


def find_boxes(text: str) -> list[Candidate]:
    """Return the boxes that are closed and not empty. Of nested boxes, only the innermost counts."""
    boxes: list[Candidate] = []
    opened: list[re.Match[str]] = []
    for brace in BRACE.finditer(text):
        if brace["bare"]:
            boxes.append(Candidate(brace.start(), brace.end(), brace["bare"]))
        elif brace["box"] or brace[0] == "{":
            opened.append(brace)
        elif brace[0] == "}" and opened and (box := opened.pop())["box"]:
            is_innermost = not boxes or boxes[-1].end <= box.start()
            if is_innermost and (content := text[box.end() : brace.start()]).strip(". \n"):
                boxes.append(Candidate.at(text, box.start(), brace.end(), content))
    return boxes


def boxed_answer(text: str, boxes: list[Candidate], truth: Truth) -> str:
    """Return the answer that a text's boxes give.

    That is the last box, joined with any alternatives and list members beside it. If the truth has several parts,
    earlier boxes are added until the answer has as many.
    """
    *earlier, later = boxes[-MAX_BOXES:]
    answer, seen = _with_modifiers(text, later, truth), {later.text}
    alternative = ALTERNATIVE.search(text, later.end, later.end + MAX_HEDGE_GAP)
    if (
        alternative
        and find_connective(text, later, other := Candidate.at(text, *alternative.span(), alternative[0]), truth)
        == " or "
    ):
        answer += f" or {other.text}"
    is_point_or_interval = re.fullmatch(r"[(\[][^()\[\]]*[)\]]|.*\\cup.*", plain(truth.text))
    wanted = 1 if is_point_or_interval else truth.parts
    for box in reversed(earlier):
        gap, later = text[box.end : later.start], box
        if box.text in seen:
            continue
        if len(gap) < MAX_HEDGE_GAP and HEDGE.search(gap) and not CORRECTION.search(gap):
            answer = f"{_with_modifiers(text, box, truth)} or {answer}"
        elif re.fullmatch(LIST_GAP + NAME, gap) or count_parts(answer) < wanted:
            answer = f"{_with_modifiers(text, box, truth)}, {answer}"
        else:
            break
        seen.add(box.text)
    return answer


def _with_modifiers(text: str, box: Candidate, truth: Truth) -> str:
    r"""Return a box's text with any sign or negation before it, and any unit after it.

    A following "dozen" or "mod" is left out, because `\boxed{7} dozen` marks 7 as the answer.
    """
    is_number = not (truth.is_words or truth.is_choice) and re.search(r"[\d}%]$|illion$|\\pi$", plain(box.text[-100:]))
    after = words_after(text, box.end) if is_number else ""
    return words_before_box(text, box.start) + box.text + re.sub(r"^ (?:dozens?\b|mod(?:ulo)? .*)", "", after)
