"""Finds the one final answer in a response. `final_answer` is the order of precedence.

Several parts come back joined by commas, and the candidates of a hedge by "or", so that a list never passes for one
of its members. Patterns that run over a whole response are linear; the others see a bounded piece of it.
"""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from verl_ext.rewards.answers.boxes import boxed_answer, find_boxes
from verl_ext.rewards.answers.candidates import VALUE
from verl_ext.rewards.answers.context import is_denied
from verl_ext.rewards.answers.notation import LONGEST, plain
from verl_ext.rewards.answers.prose import closing_answer, first_clause, stated_answer
from verl_ext.rewards.answers.thinking import ANSWER_TAG, without_thinking
from verl_ext.rewards.answers.truth import Truth, is_formula

_SUBJECT = r"(?:\banswer(?:s(?= are))?|\b(?:correct|right|best) (?:option|choice)|答案)[ *_}\"]{0,4}"
_VERB = r"(?:(?:to|for) [\w ]{1,40}? )?(?:is|are|(?:would|should|must|will) be)\b|[是为=]"
_TITLE = r"$|(?=[\d$\\])(?!\d+[:.)] )"
MARKER = re.compile(
    r"(?im)(?P<hashes>(?<!#)####(?!#|[ *]{0,4}(?:final )?answer))"
    r"|^A:(?= [-$\d].{0,40}\s*\Z)"  # how solutions in question-and-answer style close
    rf"|{_SUBJECT}(?:(?:{_VERB})?[ *]{{0,4}}[:：]|(?P<verb>{_VERB})|(?P<title>{_TITLE}))"
)
OPENS_SENTENCE = re.compile(
    r"(?i)(?:^|[\n.!?。])"
    r"(?:[\W_]|the|my|answer|so|thus|hence|therefore|wait|no|but|actually|sorry|final|correct(?:ed|ion)?)*$"
)
NOT_A_CLAIM = re.compile(
    r"(?i)\b(?:(?:verify|check|test|confirm|suppos|assum)(?:e|ing)?|if|whether|wrong|incorrect|previous|your)"
    r" (?:that )?(?:(?:the|my|our|this) )?(?:final )?$"
)
FILLER = re.compile(r"(?i)(?:[ *]*\n\s*[-•] )?(?:[\s*_:,}]|(?:therefore|thus|then|still|indeed|clearly|simply)\b)*")
REMARK = re.compile(
    r"(?i)(?:not|(?:in)?correct|right|wrong|verified|confirmed|consistent|helpful|[a-z]+ (?:by|on|than)|between"
    r"|at (?:least|most)|an? (?:multiple|factor|divisor|integer))\b"
)
"""What may follow "the answer is" without being one."""
RETRACTION = re.compile(
    r"(?i)(?:[^.!?\n]|\.(?=\d)){0,80}+[.!?\n][\W_]{0,9}(?:(?:wait|but|oops|actually|sorry|hm+),? ){0,3}"
    r"(?:no[,.!]|(?:that|this)(?:['’]s| is| was) (?:wrong|incorrect|not (?:right|correct)))"
)
"""The rest of an answer's sentence, and the start of one that takes it back."""
MOST_MARKERS = 20
_WORKED = re.compile(r"\$.+\$|\d.*\.$")


class Statement(NamedTuple):
    start: int
    answer: str
    is_outright: bool
    """Whether it is a sentence that gives an answer and nothing else."""


def final_answer(response: str, truth: Truth, truncated: bool = False) -> str | None:
    # 1. Thinking never counts. Nor do GSM8K's calculator notes, or what is struck out.
    reply = re.sub(r"<<[^<>\n]{1,80}>>|~~[^~\s][^~\n]{0,80}~~", "", without_thinking(response))
    # 2. An answer tag hides everything outside it.
    tagged = _tagged(reply, truncated)
    text = tagged or reply
    statements = list(_statements(text, truth))

    def unless_retracted(answer: str, position: int) -> str | None:
        retraction = None if truth.is_words else RETRACTION.match(text, position)  # "No." may be the answer
        return final_answer(text[retraction.end() :], truth, truncated) if retraction else answer

    # 3. The last box, unless an outright statement replaces it.
    if boxes := find_boxes(text):
        corrections = [later for later in statements if later.is_outright and later.start >= boxes[-1].end]
        if corrections:
            return unless_retracted(corrections[-1].answer, corrections[-1].start)
        boxed = boxed_answer(text, boxes, truth)
        # The box may itself hold a statement: \boxed{\text{Answer: } 42}
        boxed = next((inner.answer for inner in _statements(plain(boxed[:LONGEST]), truth)), boxed)
        return unless_retracted(boxed, boxes[-1].end)
    # 4. The last statement. A tag around a single line is one.
    if statements:
        return unless_retracted(statements[-1].answer, statements[-1].start)
    if tagged and "\n" not in tagged:
        return stated_answer(tagged[:LONGEST], truth)
    # 5. What the text ends with, unless it was cut off: it then ends by chance.
    return None if truncated and not tagged else closing_answer(text.rstrip()[-4 * LONGEST :], truth)


@lru_cache(maxsize=256)  # it comes once for each answer of its group
def read_truth(text: str) -> Truth:
    """A truth may be a worked solution too. All of its boxes are then required."""
    text = without_thinking(text).strip()
    if boxes := find_boxes(text):
        return Truth(", ".join(dict.fromkeys(box.text for box in boxes)))
    if MARKER.search(text) or (not is_formula(text) and _WORKED.search(text[-LONGEST:])):
        return Truth(final_answer(text, Truth("0")) or text)
    return Truth(text)


def readings(answer: str, response: str) -> list[str]:
    """`Answer: 5!` may be a factorial as well as an exclamation. In a sentence it is the latter."""
    closing = re.search(
        r"(?i)(?:answer[ *]*:|####|<answer>|\A)[ *]*(\d+)![ *.]*(?:</answer>)?$", response.rstrip()[-60:]
    )
    return [answer, f"{answer}!"] if closing and closing[1] == plain(answer[:LONGEST]) else [answer]


def _tagged(reply: str, truncated: bool) -> str | None:
    """The text of the last answer tag that has any. A stop string may have taken the closing tag."""
    reply = re.sub(r"(?i)</answer>[\s,]{0,9}(?:(?:or|and)\s{1,9})?<answer>", " or ", reply)  # side by side, they hedge
    found, start = [], None
    for tag in ANSWER_TAG.finditer(reply):
        if start is not None and not tag["start"]:
            found.append(reply[start : tag.start()])
        start = tag.end() if tag["start"] else None
    if start is not None and not truncated and not found:
        found.append(reply[start:])
    return next((text.strip() for text in reversed(found) if text.strip(". \n")), None)


def _statements(text: str, truth: Truth) -> Iterator[Statement]:
    """What follows `Answer:`, `the answer is` or `####`, where that is an answer and not a remark or a title."""
    for marker in list(MARKER.finditer(text))[-MOST_MARKERS:]:
        before = text[max(0, marker.start() - 60) : marker.start()]
        line, is_last = _next_line(text[marker.end() : marker.end() + LONGEST])
        clause, opens_sentence = first_clause(line), bool(OPENS_SENTENCE.search(before))
        if marker["hashes"]:  # Markdown's too: "#### 18 dollars" is an answer, "#### 2. Check" a title
            counts = is_last or bool(re.fullmatch(r"(?!\d+(?:[):]|\. ))[^A-Za-z]+(?: [a-z]+)?", line))
        elif marker["verb"]:
            counts = not REMARK.match(line) and not is_denied(text, marker.end())
        else:
            counts = opens_sentence or marker["title"] is None
        if counts and not NOT_A_CLAIM.search(before) and (answer := stated_answer(line, truth)):
            if truth.is_number:
                is_bare = bool(VALUE.match(line)) and is_formula(clause) and "=" not in clause
            else:  # after "the answer is", words or letters may be any remark
                is_bare = not marker["verb"] and (truth.is_words or truth.is_choice or is_formula(clause))
            yield Statement(marker.start(), answer, opens_sentence and is_bare)


def _next_line(text: str) -> tuple[str, bool]:
    """The first line with any content, or a displayed formula of several lines; and whether nothing follows it."""
    text = FILLER.sub("", text, count=1).rstrip()
    display = VALUE.match(text)
    end = text.find("\n", display.end() if display else 0)
    return (text, True) if end < 0 else (text[:end].rstrip(), False)
