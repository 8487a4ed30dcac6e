"""Extracts the one final answer from a response. `final_answer` lists the ways to give one, in order of precedence.

A *marker* is text that announces an answer, such as "Answer:". A marker and its answer are a *statement*.

A list is returned whole, as "1, 2", and so is a hedge, as "41 or 42". Returning only the last number would reward a
response for naming several.

A response may be very long. So only linear-time patterns scan all of it, and the others are given a short slice.
"""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from verl_ext.rewards.answers.boxes import boxed_answer, find_boxes
from verl_ext.rewards.answers.candidates import VALUE
from verl_ext.rewards.answers.context import is_negated
from verl_ext.rewards.answers.notation import MAX_ANSWER_CHARS, plain
from verl_ext.rewards.answers.prose import closing_answer, first_clause, stated_answer
from verl_ext.rewards.answers.thinking import ANSWER_TAG, without_thinking
from verl_ext.rewards.answers.truth import Truth, is_formula

# "answer", "correct option", with any Markdown that closes after it
_SUBJECT = r"(?:\banswer(?:s(?= are))?|\b(?:correct|right|best) (?:option|choice)|答案)[ *_}\"]{0,4}"
# "is", "would be", "to the question is"
_VERB = r"(?:(?:to|for) [\w ]{1,40}? )?(?:is|are|(?:would|should|must|will) be)\b|[是为=]"
# A marker without a verb or a colon counts at the end of a line ("**Final Answer**"), or before a value ("Answer 42").
# It does not count before the number of an item ("Answer 1: ...").
_NO_PUNCTUATION = r"$|(?=[\d$\\])(?!\d+[:.)] )"
MARKER = re.compile(
    r"(?im)(?P<hashes>(?<!#)####(?!#|[ *]{0,4}(?:final )?answer))"
    r"|^A:(?= [-$\d].{0,40}\s*\Z)"  # the last line of a solution in question-and-answer style
    rf"|{_SUBJECT}(?:(?:{_VERB})?[ *]{{0,4}}[:：]|(?P<verb>{_VERB})|(?P<unpunctuated>{_NO_PUNCTUATION}))"
)
"""What announces an answer: `####`, `Answer:` or `the answer is`."""
SENTENCE_OPENING = re.compile(
    r"(?i)(?:^|[\n.!?。])"
    r"(?:[\W_]|the|my|answer|so|thus|hence|therefore|wait|no|but|actually|sorry|final|correct(?:ed|ion)?)*$"
)
"""Matches the text before a marker, if only words such as "Wait, the final" lie between it and its sentence's start."""
NOT_A_CLAIM = re.compile(
    r"(?i)\b(?:(?:verify|check|test|confirm|suppos|assum)(?:e|ing)?|if|whether|wrong|incorrect|previous|your)"
    r" (?:that )?(?:(?:the|my|our|this) )?(?:final )?$"
)
"""Words before a marker which show that no answer is being given, as in "check whether the answer is 5"."""
LEADING_FILLER = re.compile(
    r"(?i)(?:[ *]*\n\s*[-•] )?(?:[\s*_:,}]|(?:therefore|thus|then|still|indeed|clearly|simply)\b)*"
)
"""What is skipped between a marker and its answer: punctuation, Markdown, a bullet, or a word such as "therefore"."""
REMARK = re.compile(
    r"(?i)(?:not|(?:in)?correct|right(?![ -](?:triangle|angle))|wrong|verified|confirmed|consistent|helpful"
    r"|[a-z]+ (?:by|on|than)|between|at (?:least|most)|an? (?:multiple|factor|divisor|integer))\b"
)
"""What may follow "the answer is" without being an answer, such as "correct", "divisible by 3" or "an integer"."""
RETRACTION = re.compile(
    r"(?i)(?:[^.!?\n]|\.(?=\d)){0,80}+[.!?\n][\W_]{0,9}(?:(?:wait|but|oops|actually|sorry|hm+),? ){0,3}"
    r"(?:no[,.!]|(?:that|this)(?:['’]s| is| was) (?:wrong|incorrect|not (?:right|correct)))"
)
"""The rest of an answer's sentence, followed by the start of one that takes it back: "42. Wait, that's wrong"."""
_EMPTY_TAG = re.compile(r"(?i)<((?:final_)?answer)>[. \n]*</\1>")
MAX_MARKERS = 20
"""Only this many markers are read, the last ones."""
_WORKED_SOLUTION = re.compile(r"\$.+\$|\d.*\.$")
"""Signs that prose is a worked solution: it has inline mathematics, or has a digit and ends with a full stop."""
_NUMERIC_TRUTH = Truth("0")
"""Makes `final_answer` look for a number. Only the form of a truth matters there, so any number would do."""
_VALUE_AFTER_HASHES = re.compile(r"(?!\d+(?:[):]|\. ))[^A-Za-z]+(?: [a-z]+)?")
"""Tells GSM8K's "#### 18" and "#### 18 dollars" from a Markdown heading such as "#### 2. Check"."""


class Statement(NamedTuple):
    """An answer that a marker announces, and the position of that marker."""

    start: int
    answer: str
    overrides_box: bool
    """True if the sentence holds only the marker and the answer, as "Wait, the answer is 42" does.

    After a box, that is a correction. A longer sentence, such as "In dozens, the answer is 3.5", is only a comment.
    """


def final_answer(response: str, truth: Truth, truncated: bool = False) -> str | None:
    """Return the text of the response's final answer, or None if it gives none.

    The form of `truth` says what to look for, such as a number or a letter. Its value is never used.
    """
    # 1. Thinking never counts, and nor do GSM8K's calculator notes (<<6*7=42>>) or ~~struck-out~~ text.
    reply = re.sub(r"<<[^<>\n]{1,80}>>|~~[^~\s][^~\n]{0,80}~~", "", without_thinking(response))
    # 2. If there is an answer tag, only its content counts.
    tagged = answer_tag_content(reply, truncated)
    text = tagged or reply
    statements = list(_statements(text, truth))

    def unless_retracted(answer: str, position: int) -> str | None:
        """Return the answer or, if the next sentence takes it back, the final answer of the rest of the text."""
        # If the truth is in words, "No." may be the answer itself.
        retraction = None if truth.is_words else RETRACTION.match(text, position)
        return final_answer(text[retraction.end() :], truth, truncated) if retraction else answer

    # 3. The last box counts, unless a later statement corrects it.
    if boxes := find_boxes(text):
        corrections = [later for later in statements if later.overrides_box and later.start >= boxes[-1].end]
        if corrections:
            return unless_retracted(corrections[-1].answer, corrections[-1].start)
        boxed = boxed_answer(text, boxes, truth)
        # The box may itself hold a statement: \boxed{\text{Answer: } 42}
        boxed = next((inner.answer for inner in _statements(plain(boxed[:MAX_ANSWER_CHARS]), truth)), boxed)
        return unless_retracted(boxed, boxes[-1].end)
    # 4. Otherwise the last statement counts. A tag around a single line is a statement too.
    if statements:
        return unless_retracted(statements[-1].answer, statements[-1].start)
    if tagged and "\n" not in tagged:
        return stated_answer(tagged[:MAX_ANSWER_CHARS], truth)
    # 5. Otherwise the last value counts, unless the response was truncated and so ends on it by chance.
    if truncated and not tagged:
        return None
    return closing_answer(text.rstrip()[-4 * MAX_ANSWER_CHARS :], truth)


@lru_cache(maxsize=256)  # every answer of a group has the same truth
def read_truth(text: str) -> Truth:
    """Parse a ground truth. If it is a worked solution, take its final answer, or all of its boxes."""
    text = without_thinking(text).strip()
    if boxes := find_boxes(text):
        return Truth(", ".join(dict.fromkeys(box.text for box in boxes)))
    if MARKER.search(text) or (not is_formula(text) and _WORKED_SOLUTION.search(text[-MAX_ANSWER_CHARS:])):
        return Truth(final_answer(text, _NUMERIC_TRUTH) or text)
    return Truth(text)


def factorial_readings(answer: str, response: str) -> list[str]:
    """Return the answer, and also its factorial if the response ends like `Answer: 5!`, which may mean either.

    At the end of a sentence, as in "She has 5!", the mark is only an exclamation.
    """
    closing = re.search(
        r"(?i)(?:answer[ *]*:|####|<answer>|\A)[ *]*(\d+)![ *.]*(?:</answer>)?$", response.rstrip()[-60:]
    )
    return [answer, f"{answer}!"] if closing and closing[1] == plain(answer[:MAX_ANSWER_CHARS]) else [answer]


def answer_tag_content(reply: str, truncated: bool) -> str | None:
    """Return the content of the last answer tag that is not empty. A stop string may have cut off the closing tag."""
    # Skip the empty tags with which a reply may begin by repeating its instructions.
    position = 0
    while (first := ANSWER_TAG.search(reply, position)) and (empty := _EMPTY_TAG.match(reply, first.start())):
        position = empty.end()
    reply = reply[position:]
    # Two adjacent tags are a hedge.
    reply = re.sub(r"(?i)</answer>[\s,]{0,9}(?:(?:or|and)\s{1,9})?<answer>", " or ", reply)
    contents: list[str] = []
    open_at: int | None = None  # where the content of the tag that is now open begins
    for tag in ANSWER_TAG.finditer(reply):
        if open_at is not None and not tag["start"]:
            contents.append(reply[open_at : tag.start()])
        open_at = tag.end() if tag["start"] else None
    if open_at is not None and not truncated and not contents:
        contents.append(reply[open_at:])
    return next((content.strip() for content in reversed(contents) if content.strip(". \n")), None)


def _statements(text: str, truth: Truth) -> Iterator[Statement]:
    """Yield a statement for each marker that really announces an answer, in the order of the text."""
    for marker in list(MARKER.finditer(text))[-MAX_MARKERS:]:
        before = text[max(0, marker.start() - 60) : marker.start()]
        opens_sentence = bool(SENTENCE_OPENING.search(before))
        line, is_last_line = _line_after_marker(text[marker.end() : marker.end() + MAX_ANSWER_CHARS])
        if marker["hashes"]:  # "####" may also begin a heading, though not on the last line
            announces_answer = is_last_line or bool(_VALUE_AFTER_HASHES.fullmatch(line))
        elif marker["verb"]:  # "the answer is" may also go on with "correct" or "not 41"
            announces_answer = not REMARK.match(line) and not is_negated(text, marker.end())
        elif marker["unpunctuated"] is not None:  # a lone "answer" may also be a word within a sentence
            announces_answer = opens_sentence
        else:  # "Answer:"
            announces_answer = True
        if announces_answer and not NOT_A_CLAIM.search(before) and (answer := stated_answer(line, truth)):
            overrides_box = opens_sentence and _is_only_an_answer(line, truth, follows_verb=bool(marker["verb"]))
            yield Statement(marker.start(), answer, overrides_box)


def _is_only_an_answer(line: str, truth: Truth, follows_verb: bool) -> bool:
    """Return whether the first clause after a marker is an answer alone: "42", but not "42 / 6 = 7" or "She has 42"."""
    clause = first_clause(line)
    if truth.is_number:
        return bool(VALUE.match(line)) and is_formula(clause) and "=" not in clause
    if follows_verb:  # in "the answer is well known", a remark cannot be told from an answer in words or letters
        return False
    return truth.is_words or truth.is_choice or is_formula(clause)


def _line_after_marker(text: str) -> tuple[str, bool]:
    r"""Return the first line with content, and whether it is the last. A leading `\[ ... \]` may span several lines."""
    text = LEADING_FILLER.sub("", text, count=1).rstrip()
    leading_value = VALUE.match(text)
    end = text.find("\n", leading_value.end() if leading_value else 0)
    return (text, True) if end < 0 else (text[:end].rstrip(), False)
