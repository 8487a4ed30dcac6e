"""Finds the `\\boxed{}` answers in a text, in one pass however long it is."""

import re

from verl_ext.rewards.answers.candidates import HEDGE, LIST_GAP, VALUE, VARIABLE_LABEL, Candidate, find_connective
from verl_ext.rewards.answers.context import words_after, words_before_box
from verl_ext.rewards.answers.notation import plain
from verl_ext.rewards.answers.truth import Truth, count_parts

BRACE = re.compile(r"(?P<box>\\(?:boxed|fbox) ?\{)|\\boxed (?P<bare>[^\s${}]{1,40})|\\[{}]|[{}]")
r"""The opening of a box, a whole `\boxed 42` without braces, an escaped brace (which is skipped), or a plain brace."""
ALTERNATIVE = re.compile(rf"(?<= )(?:{VALUE.pattern}|[A-H]\b)")
r"""A value or an option letter after a box, which may be offered as an alternative: `\boxed{41} or 42`."""
CORRECTION = re.compile(r"(?i)\b(?:no|not|wait|wrong|actually|instead|mistake)\b")
"""Between two boxes, such a word shows that the second replaces the first, and is not an alternative to it."""
MAX_HEDGE_GAP = 60
"""Two values that are at most this many characters apart may be the alternatives of one hedge."""
MAX_BOXES = 50
_ENDS_IN_NUMBER = re.compile(r"[\d}%]$|illion$|\\pi$")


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
    *earlier_boxes, last_box = boxes[-MAX_BOXES:]
    answer = _with_modifiers(text, last_box, truth)
    if found := ALTERNATIVE.search(text, last_box.end, last_box.end + MAX_HEDGE_GAP):
        alternative = Candidate.at(text, *found.span(), found[0])
        if find_connective(text, last_box, alternative, truth) == " or ":
            answer += f" or {alternative.text}"
    # A point such as (1, 2), or a union of intervals, has commas but fills only one box.
    is_point_or_interval = re.fullmatch(r"[(\[][^()\[\]]*[)\]]|.*\\cup.*", plain(truth.text))
    wanted_parts = 1 if is_point_or_interval else truth.parts
    seen = {last_box.text}
    next_box = last_box
    for box in reversed(earlier_boxes):
        gap = text[box.end : next_box.start]
        next_box = box
        if box.text in seen:
            continue
        if len(gap) < MAX_HEDGE_GAP and HEDGE.search(gap) and not CORRECTION.search(gap):
            answer = f"{_with_modifiers(text, box, truth)} or {answer}"
        elif re.fullmatch(LIST_GAP + VARIABLE_LABEL, gap) or count_parts(answer) < wanted_parts:
            answer = f"{_with_modifiers(text, box, truth)}, {answer}"
        else:
            break
        seen.add(box.text)
    return answer


def _with_modifiers(text: str, box: Candidate, truth: Truth) -> str:
    r"""Return a box's text with any sign or negation before it, and any unit after it.

    A following "dozen" or "mod" is left out, because `\boxed{7} dozen` marks 7 as the answer.
    """
    after = ""
    if not (truth.is_words or truth.is_choice) and _ENDS_IN_NUMBER.search(plain(box.text[-100:])):
        after = words_after(text, box.end)
    return words_before_box(text, box.start) + box.text + re.sub(r"^ (?:dozens?\b|mod(?:ulo)? .*)", "", after)
