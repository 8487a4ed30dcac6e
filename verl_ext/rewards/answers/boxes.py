"""Finds the `\\boxed{}` answers in a text, in one pass however long it is."""

import re

from verl_ext.rewards.answers.candidates import HEDGE, LIST_GAP, NAME, VALUE, Found, find_joint
from verl_ext.rewards.answers.context import words_after, words_before_box
from verl_ext.rewards.answers.notation import plain
from verl_ext.rewards.answers.truth import Truth, count_parts

BRACE = re.compile(r"(?P<box>\\(?:boxed|fbox) ?\{)|\\boxed (?P<bare>[^\s${}]{1,40})|\\[{}]|[{}]")
RIVAL = re.compile(rf"(?<= )(?:{VALUE.pattern}|[A-H]\b)")
CORRECTION = re.compile(r"(?i)\b(?:no|not|wait|wrong|actually|instead|mistake)\b")
NEAR = 60
"""Characters between two candidates of one hedge."""
MOST_BOXES = 50


def find_boxes(text: str) -> list[Found]:
    """The boxes that are closed and not empty; of nested ones, the innermost."""
    boxes: list[Found] = []
    opened: list[re.Match[str]] = []
    for brace in BRACE.finditer(text):
        if brace["bare"]:
            boxes.append(Found(brace.start(), brace.end(), brace["bare"]))
        elif brace["box"] or brace[0] == "{":
            opened.append(brace)
        elif brace[0] == "}" and opened and (box := opened.pop())["box"]:
            is_innermost = not boxes or boxes[-1].end <= box.start()
            if is_innermost and (content := text[box.end() : brace.start()]).strip(". \n"):
                boxes.append(Found.at(text, box.start(), brace.end(), content))
    return boxes


def boxed_answer(text: str, boxes: list[Found], truth: Truth) -> str:
    """The last box, with what is listed beside it, and with as many earlier boxes as the truth has parts."""
    *earlier, later = boxes[-MOST_BOXES:]
    answer, seen = _in_context(text, later, truth), {later.text}
    rival = RIVAL.search(text, later.end, later.end + NEAR)
    if rival and find_joint(text, later, other := Found.at(text, *rival.span(), rival[0]), truth) == " or ":
        answer += f" or {other.text}"
    is_point_or_interval = re.fullmatch(r"[(\[][^()\[\]]*[)\]]|.*\\cup.*", plain(truth.text))
    wanted = 1 if is_point_or_interval else truth.parts
    for box in reversed(earlier):
        gap, later = text[box.end : later.start], box
        if box.text in seen:
            continue
        if len(gap) < NEAR and HEDGE.search(gap) and not CORRECTION.search(gap):
            answer = f"{_in_context(text, box, truth)} or {answer}"
        elif re.fullmatch(LIST_GAP + NAME, gap) or count_parts(answer) < wanted:
            answer = f"{_in_context(text, box, truth)}, {answer}"
        else:
            break
        seen.add(box.text)
    return answer


def _in_context(text: str, box: Found, truth: Truth) -> str:
    """With a sign or a denial before it, and a unit after a number. `\\boxed{7} dozen` marks 7 as the answer."""
    is_number = not (truth.is_words or truth.is_choice) and re.search(r"[\d}%]$|illion$|\\pi$", plain(box.text[-100:]))
    after = words_after(text, box.end) if is_number else ""
    return words_before_box(text, box.start) + box.text + re.sub(r"^ (?:dozens?\b|mod(?:ulo)? .*)", "", after)
