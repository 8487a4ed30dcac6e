"""Extracts the one final answer from a response. `final_answer` lists the ways to give one, in order of precedence.

The parts of a list come back joined by commas, and the alternatives of a hedge by "or", so that neither can pass for
one of its members. To bound the time, patterns that scan a whole response are linear, and the others see only a short
piece of it.
"""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from verl_ext.rewards.answers.boxes import boxed_answer, find_boxes
from verl_ext.rewards.answers.candidates import VALUE
from verl_ext.rewards.answers.context import is_negated
from verl_ext.rewards.answers.notation import LONGEST, plain
from verl_ext.rewards.answers.prose import closing_answer, first_clause, stated_answer
from verl_ext.rewards.answers.thinking import ANSWER_TAG, without_thinking
from verl_ext.rewards.answers.truth import Truth, is_formula

_SUBJECT = r"(?:\banswer(?:s(?= are))?|\b(?:correct|right|best) (?:option|choice)|答案)[ *_}\"]{0,4}"
_VERB = r"(?:(?:to|for) [\w ]{1,40}? )?(?:is|are|(?:would|should|must|will) be)\b|[是为=]"
_TITLE = r"$|(?=[\d$\\])(?!\d+[:.)] )"
MARKER = re.compile(
    r"(?im)(?P<hashes>(?<!#)####(?!#|[ *]{0,4}(?:final )?answer))"
    r"|^A:(?= [-$\d].{0,40}\s*\Z)"  # the last line of a solution in question-and-answer style
    rf"|{_SUBJECT}(?:(?:{_VERB})?[ *]{{0,4}}[:：]|(?P<verb>{_VERB})|(?P<title>{_TITLE}))"
)
"""What announces an answer: `####`, `Answer:` or `the answer is`."""
OPENS_SENTENCE = re.compile(
    r"(?i)(?:^|[\n.!?。])"
    r"(?:[\W_]|the|my|answer|so|thus|hence|therefore|wait|no|but|actually|sorry|final|correct(?:ed|ion)?)*$"
)
NOT_A_CLAIM = re.compile(
    r"(?i)\b(?:(?:verify|check|test|confirm|suppos|assum)(?:e|ing)?|if|whether|wrong|incorrect|previous|your)"
    r" (?:that )?(?:(?:the|my|our|this) )?(?:final )?$"
)
"""Words before a marker which show that no answer is being given, as in "check whether the answer is 5"."""
FILLER = re.compile(r"(?i)(?:[ *]*\n\s*[-•] )?(?:[\s*_:,}]|(?:therefore|thus|then|still|indeed|clearly|simply)\b)*")
REMARK = re.compile(
    r"(?i)(?:not|(?:in)?correct|right(?![ -](?:triangle|angle))|wrong|verified|confirmed|consistent|helpful"
    r"|[a-z]+ (?:by|on|than)|between|at (?:least|most)|an? (?:multiple|factor|divisor|integer))\b"
)
"""What may follow "the answer is" without being one."""
RETRACTION = re.compile(
    r"(?i)(?:[^.!?\n]|\.(?=\d)){0,80}+[.!?\n][\W_]{0,9}(?:(?:wait|but|oops|actually|sorry|hm+),? ){0,3}"
    r"(?:no[,.!]|(?:that|this)(?:['’]s| is| was) (?:wrong|incorrect|not (?:right|correct)))"
)
"""The rest of an answer's sentence, followed by the start of one that takes it back."""
_EMPTY_TAG = re.compile(r"(?i)<((?:final_)?answer)>[. \n]*</\1>")
MAX_MARKERS = 20
_WORKED_SOLUTION = re.compile(r"\$.+\$|\d.*\.$")


class Statement(NamedTuple):
    """An answer that a marker announces, and the position of that marker."""

    start: int
    answer: str
    is_outright: bool
    """Whether the sentence gives the answer and nothing else. Only such a statement overrides an earlier box."""


def final_answer(response: str, truth: Truth, truncated: bool = False) -> str | None:
    """Return the text of the response's final answer, or None if it gives none.

    The form of `truth` says what to look for, such as a number or a letter. Its value is never used.
    """
    # 1. Thinking never counts, and nor do GSM8K's calculator notes or struck-out text.
    reply = re.sub(r"<<[^<>\n]{1,80}>>|~~[^~\s][^~\n]{0,80}~~", "", without_thinking(response))
    # 2. If there is an answer tag, only its content counts.
    tagged = _tagged(reply, truncated)
    text = tagged or reply
    statements = list(_statements(text, truth))

    def unless_retracted(answer: str, position: int) -> str | None:
        retraction = None if truth.is_words else RETRACTION.match(text, position)  # in words, "No." may be the answer
        return final_answer(text[retraction.end() :], truth, truncated) if retraction else answer

    # 3. The last box counts, unless an outright statement follows it.
    if boxes := find_boxes(text):
        corrections = [later for later in statements if later.is_outright and later.start >= boxes[-1].end]
        if corrections:
            return unless_retracted(corrections[-1].answer, corrections[-1].start)
        boxed = boxed_answer(text, boxes, truth)
        # The box may itself hold a statement: \boxed{\text{Answer: } 42}
        boxed = next((inner.answer for inner in _statements(plain(boxed[:LONGEST]), truth)), boxed)
        return unless_retracted(boxed, boxes[-1].end)
    # 4. Otherwise the last statement counts. A tag around a single line is a statement too.
    if statements:
        return unless_retracted(statements[-1].answer, statements[-1].start)
    if tagged and "\n" not in tagged:
        return stated_answer(tagged[:LONGEST], truth)
    # 5. Otherwise the last value counts, unless the response was truncated and so ends on it by chance.
    return None if truncated and not tagged else closing_answer(text.rstrip()[-4 * LONGEST :], truth)


@lru_cache(maxsize=256)  # every answer of a group has the same truth
def read_truth(text: str) -> Truth:
    """Parse a ground truth. If it is a worked solution, take its final answer, or all of its boxes."""
    text = without_thinking(text).strip()
    if boxes := find_boxes(text):
        return Truth(", ".join(dict.fromkeys(box.text for box in boxes)))
    if MARKER.search(text) or (not is_formula(text) and _WORKED_SOLUTION.search(text[-LONGEST:])):
        return Truth(final_answer(text, Truth("0")) or text)
    return Truth(text)


def readings(answer: str, response: str) -> list[str]:
    """Return the ways to read an answer: a closing `Answer: 5!` may be 5 or its factorial. In a sentence it is 5."""
    closing = re.search(
        r"(?i)(?:answer[ *]*:|####|<answer>|\A)[ *]*(\d+)![ *.]*(?:</answer>)?$", response.rstrip()[-60:]
    )
    return [answer, f"{answer}!"] if closing and closing[1] == plain(answer[:LONGEST]) else [answer]


def _tagged(reply: str, truncated: bool) -> str | None:
    """Return the content of the last answer tag that is not empty. A stop string may have cut off the closing tag."""
    # Skip the empty tags with which a reply may begin by repeating its instructions.
    position = 0
    while (first := ANSWER_TAG.search(reply, position)) and (empty := _EMPTY_TAG.match(reply, first.start())):
        position = empty.end()
    reply = reply[position:]
    # Two adjacent tags are a hedge.
    reply = re.sub(r"(?i)</answer>[\s,]{0,9}(?:(?:or|and)\s{1,9})?<answer>", " or ", reply)
    found, start = [], None
    for tag in ANSWER_TAG.finditer(reply):
        if start is not None and not tag["start"]:
            found.append(reply[start : tag.start()])
        start = tag.end() if tag["start"] else None
    if start is not None and not truncated and not found:
        found.append(reply[start:])
    return next((text.strip() for text in reversed(found) if text.strip(". \n")), None)


def _statements(text: str, truth: Truth) -> Iterator[Statement]:
    """Yield what follows each marker, unless that is a remark or a heading."""
    for marker in list(MARKER.finditer(text))[-MAX_MARKERS:]:
        before = text[max(0, marker.start() - 60) : marker.start()]
        line, is_last = _next_line(text[marker.end() : marker.end() + LONGEST])
        clause, opens_sentence = first_clause(line), bool(OPENS_SENTENCE.search(before))
        # It may also be a Markdown heading: "#### 18 dollars" is an answer, but "#### 2. Check" is not.
        if marker["hashes"]:
            is_answer = is_last or bool(re.fullmatch(r"(?!\d+(?:[):]|\. ))[^A-Za-z]+(?: [a-z]+)?", line))
        elif marker["verb"]:
            is_answer = not REMARK.match(line) and not is_negated(text, marker.end())
        else:
            is_answer = opens_sentence or marker["title"] is None
        if is_answer and not NOT_A_CLAIM.search(before) and (answer := stated_answer(line, truth)):
            if truth.is_number:
                is_bare = bool(VALUE.match(line)) and is_formula(clause) and "=" not in clause
            else:  # words or letters after "the answer is" may be any remark
                is_bare = not marker["verb"] and (truth.is_words or truth.is_choice or is_formula(clause))
            yield Statement(marker.start(), answer, opens_sentence and is_bare)


def _next_line(text: str) -> tuple[str, bool]:
    """Return the first line with content, or a displayed formula of several lines, and whether it ends the text."""
    text = FILLER.sub("", text, count=1).rstrip()
    display = VALUE.match(text)
    end = text.find("\n", display.end() if display else 0)
    return (text, True) if end < 0 else (text[:end].rstrip(), False)
