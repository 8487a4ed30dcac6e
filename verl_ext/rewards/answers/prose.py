"""Picks the answer out of sentences. Callers pass a bounded piece of text, so no search here can take long."""

import re
from typing import NamedTuple

from verl_ext.rewards.answers.choices import choice
from verl_ext.rewards.answers.context import is_denied, words_after, words_before
from verl_ext.rewards.answers.literals import DATE, read_identifier
from verl_ext.rewards.answers.notation import GROUPED, MINUS, SUPERSCRIPT, plain
from verl_ext.rewards.answers.number_words import OPERATORS, POWERS, PRECISION, SPELLED
from verl_ext.rewards.answers.quantities import read_quantity
from verl_ext.rewards.answers.truth import Truth, as_math, is_formula

_NUMBER = rf"(?:(?:{GROUPED}(?:\.\d+)?|\d+(?:[.,]\d+)?|\.\d+)(?:[eE][-+]?\d+)?)"
_BRACED = r"\{(?:[^{}]|\{[^{}]*\})*\}"
_FACTOR = rf"(?:\\[dt]?frac{_BRACED}{_BRACED}|\\sqrt{_BRACED}|√\d+|sqrt\(\d+\)|\\pi\b|[π¼-¾⅐-⅞])"
_POWER = rf"(?:\^{_BRACED}|{SUPERSCRIPT})"
_FACTORIAL = r"(?:!(?= ?[-+*/×÷=] ?[\d(]))"
_DIGITS = rf"(?:{_NUMBER}(?: \d+/\d+| (?=[¼-¾⅐-⅞]))?{_FACTOR}*|{_FACTOR}+)"
_TERM = rf"(?>[-{MINUS}]?(?:\\?[$€£¥₹][-{MINUS}]?)?{_DIGITS}{_POWER}?{_FACTORIAL}?)"
_IN_WORDS = "|".join(word for word in OPERATORS if word != "over")
_OPERATOR = rf"(?: ?(?:[-+*/^×÷·±{MINUS}]|\+/-|\\times|\\cdot|\\pm|x(?= ?\d)) ?|:| (?:{_IN_WORDS}) )"
_SUM = rf"{_TERM}(?:{_OPERATOR}{_TERM})*"
_OPERAND = rf"(?:{_TERM}|\({_SUM}\))"
_TUPLE = rf"[(\[]{_SUM}(?:, ?{_SUM})+[)\]]"
_DELIMITED = r"\$\$(?s:.{1,1000}?)\$\$|\\\[(?s:.{1,1000}?)\\\]|\\\(.{1,1000}?\\\)"
# A dollar sign is money, unless a second one follows with no prose between them and no amount after it.
_DOLLARS = r"(?<![\\\w])\$(?>\\[A-Za-z]+(?:\{[^{}$\n]*\})?|\\.|(?!\s[A-Za-z]{3,}\s)[^$\n\\]){1,400}\$(?!\.?\d)"
_MATH = rf"(?P<math>{_DELIMITED}|{_DOLLARS}|\\[a-z]+ \()"  # in which brackets and "!" are not punctuation
_STANDS_ALONE = r"(?<![A-Za-z\d_^.\\{/(\[#+-])(?<![Ss]tep )(?<!\d[:,])"
VALUE = re.compile(rf"{_DELIMITED}|{_DOLLARS}|{_STANDS_ALONE}(?:{_TUPLE}|{_OPERAND}(?:{_OPERATOR}{_OPERAND})+|{_TERM})")
SCALE_AFTER = re.compile(rf"(?:\$|\\[),]|\*\*| ){{0,3}}(\\?%|(?:per ?cent|pct|{'|'.join(POWERS)})\b)")

_ABBREVIATION = r"(?<!\b[a-z])(?<!\b[DMS][rst])(?<!\bMrs)(?<!\bsq)(?<!\b[ABP]\.[A-Z])"
_SENTENCE_END = rf"{_ABBREVIATION}(?:[.?]|!(?! [-+*/×÷=] ?[\d(]))[*_]*(?:\s|$)|。"
_CONJUNCTION = r"because|since|which|where|as|(?<!or )so|(?<!or )(?<!is )not|i\.e\.|and I|and we"
CLAUSE_END = re.compile(rf"{_SENTENCE_END}|,? (?:{_CONJUNCTION})[ ,]| [—–] | - (?=(?:as|the|this|that|it|so) )")
_PART_OF_THE_VALUE = r"or\b|(?:in )?base\b|(?:at least|at most|not really|[A-Za-z]+)\)"
ASIDE = re.compile(
    rf" \((?!{_PART_OF_THE_VALUE})(?=[^()\\]*[A-Za-z]{{3}})[^()\\]*\)|(?:(?<=[\d%*])|(?<=[a-z]{{3}})) \([^a-z()]*\)"
)
"""A remark in brackets, as in `42 (6 boxes of 7)` or `42 (6 * 7)`."""
HEDGE = re.compile(r"(?i:\b(?:or|alternatively|maybe|perhaps|possibly)\b(?! rather))")
LIST_GAP = r"(?:[\s,;*${}]|\\[()\[\] ,;]|\\q?quad|\\text|\band\b)*+"
HEDGE_GAP = (
    rf"{LIST_GAP}[.?(]?{LIST_GAP}{HEDGE.pattern}(?:{LIST_GAP}(?:{HEDGE.pattern}|it|'s|is|could|might|be))*+{LIST_GAP}"
)
MOST_NEIGHBOURS = 100
NAME = r"(?:\b\w{1,3} ?= ?)?"


class Found(NamedTuple):
    """A value, and where it stands in a text."""

    start: int
    end: int
    text: str

    @classmethod
    def at(cls, text: str, start: int, end: int, content: str) -> "Found":
        """Takes in a `%` or `million` that follows."""
        scale = SCALE_AFTER.match(text, end)
        return cls(start, scale.end(), f"{content} {scale[1]}") if scale else cls(start, end, content.strip())


def first_clause(line: str) -> str:
    ends = (end for end in re.finditer(f"{_MATH}|{CLAUSE_END.pattern}", line) if not end["math"])
    return _without_asides(line[: next((end.start() for end in ends), None)])


def _without_asides(text: str) -> str:
    return re.sub(f"{_MATH}|{ASIDE.pattern}", lambda found: found["math"] or "", text)


def stated_answer(line: str, truth: Truth) -> str | None:
    """The answer in a line that is known to give one: its first clause, or the value that this clause leads to."""
    if truth.is_choice:
        return _letter(line)
    clause = first_clause(line)
    if truth.has_factorial and line.startswith("!", len(clause)):
        clause += "!"
    if truth.is_words:
        return _words(line if CLAUSE_END.search(truth.text) or ASIDE.search(truth.text) else clause, truth)
    line = _without_asides(line)
    if _is_all_answer(clause, line[len(clause) :], truth):
        return clause
    values = _values(line, truth) or _spelled_values(line)
    inside = [index for index, value in enumerate(values) if value.start < len(clause)]
    for lead in (r"=[ *]*$", r"\b(?:is|are|be|equals)(?: \w+ly| about)?[ *:]*$"):
        if results := [index for index in inside if re.search(lead, line[: values[index].start][-30:])]:
            return _with_neighbours(line, values, results[-1], truth)
    return _with_neighbours(line, values, inside[0], truth) if inside else None


def closing_answer(text: str, truth: Truth) -> str | None:
    """The last value in a text that marks no answer, or the letter or words that it ends with."""
    last_line = text.rpartition("\n")[2]
    last_sentence = re.split(r"(?<=\w\w[.!?]) ", last_line)[-1]
    marked_up = re.search(r"(\$[^$]+\$|\\\(.+\\\)|\*\*[^*]+\*\*)\.?$", last_sentence)
    if (
        marked_up
        and (truth.is_choice or truth.is_words)
        and not re.search(rf"{HEDGE.pattern}|not\b|, \W", last_sentence)
    ):
        last_line = last_sentence = marked_up[1]
    if truth.is_choice:
        return _letter(last_sentence) or _letter(last_line)
    if truth.is_words:
        return _words(last_line if CLAUSE_END.search(truth.text) else last_sentence, truth)
    if not truth.is_number and is_formula(last_line):
        return last_line
    for candidate in (_without_asides(text), text):
        if values := _values(candidate, truth):
            return _with_neighbours(candidate, values, len(values) - 1, truth)
    values = _spelled_values(last_sentence)
    return _with_neighbours(last_sentence, values, len(values) - 1, truth) if values else None


def _is_all_answer(clause: str, rest: str, truth: Truth) -> bool:
    has_rival = re.search(rf"\({HEDGE.pattern}", clause) or re.match(HEDGE_GAP, rest)
    # As in "42, after 3 steps" and "42 apples, all red"
    goes_on = (
        truth.parts == 1
        and re.search(", | or | and ", clause)
        and re.search(r"\d [A-Za-z]{2,}(?<! or)(?<! and)", plain(clause))
    )
    lacks_a_number = truth.is_number and not re.search(r"\d|pi", as_math(clause))
    # As in "One table has more, so there are 65"
    only_leads_in = SPELLED.search(clause) and not re.search(r"\d", clause) and re.search(r"\d", rest)
    is_qualified = rest.startswith(",") and words_after(rest, 0)
    return is_formula(clause) and not (has_rival or goes_on or lacks_a_number or only_leads_in or is_qualified)


def _letter(line: str) -> str | None:
    lead = re.search(r"(?i:\b(?:is|be|option|choice|choose|pick|select))[ :*]+(?=\W*(?:text\w*\W+)?[A-J]\b)", line)
    return choice(line) or (choice(line[lead.end() :]) if lead and not is_denied(line, lead.end()) else None)


def _words(sentence: str, truth: Truth) -> str:
    """`Paris` from `The capital is Paris`, and `Yes` from `Yes, it does`."""
    verb = r"\b(?:is|are|was)\b"
    if not HEDGE.search(sentence) and (name := _only_name(plain(sentence), truth)):
        return name
    if HEDGE.search(sentence) or re.search(f"{verb}|,", truth.text):
        return sentence
    verdict = re.match(r"(?i)\W*(yes|no|true|false)\W*, (?!.*\b(?:yes|no|true|false|answer)\b)", sentence)
    last = re.split(verb, sentence)[-1]
    return verdict[1] if verdict else sentence if is_denied(sentence, len(sentence) - len(last)) else last


def _only_name(sentence: str, truth: Truth) -> str | None:
    """The date or identifier in a sentence that has just one, if the truth is such."""
    names = list(DATE.finditer(sentence)) if truth.is_date else []
    if truth.is_identifier:
        names = [word for word in re.finditer(r"[^\s,;]+", sentence) if read_identifier(word[0])]
    if len(names) != 1:
        return None
    before, after = sentence[: names[0].start()], sentence[names[0].end() :]
    is_qualified = re.search(r"(?:\b(?:before|after|until|than|not|no)|n't)\b|[-+=\d] ?$", before)
    return None if is_qualified or re.search(r"^ B\.?C|^ [-+=(]|not\b|n't|wrong|incorrect", after) else names[0][0]


def _values(text: str, truth: Truth) -> list[Found]:
    """The numbers and formulas in prose, but for denied ones (`not 41`), totals (`out of 9`) and names (`$x$`)."""
    return [
        Found.at(text, value.start(), value.end(), value[0])
        for value in VALUE.finditer(text)
        if not is_denied(text, value.start())
        and (truth.is_fraction or not re.search(r"\d out of $", text[max(0, value.start() - 10) : value.start()]))
        and not (truth.is_number and re.fullmatch(r"\W*[A-Za-z]{1,4}(?:\(\w\))?\W*", value[0]))
    ]


def _spelled_values(text: str) -> list[Found]:
    """The numbers in words, but for the pronoun: `this one`, `one of them`."""
    return [
        Found.at(text, *value.span(), value[0])
        for value in SPELLED.finditer(text)
        if not is_denied(text, value.start())
        and (
            value[0].lower() != "one"
            or re.search(r"(?:^|\b(?:is|only|negative|minus) )\W*one\b(?! of)", text[: value.end() + 3].lower())
        )
    ]


def _with_neighbours(text: str, values: list[Found], chosen: int, truth: Truth) -> str:
    """The chosen value and those that are listed with it, each with the words that belong to it."""
    first = last = chosen
    joints = {}
    while first and (joint := find_joint(text, values[first - 1], values[first], truth)):
        first -= 1
        joints[first] = joint
    while last + 1 < len(values) and (joint := find_joint(text, values[last], values[last + 1], truth)):
        joints[last] = joint
        last += 1
    if last - first > MOST_NEIGHBOURS:
        return text[values[first].start : values[last].end]
    answer = ""
    for index in range(first, last + 1):
        value = values[index]
        before = words_before(text, value.start, values[index - 1].end if index > first else 0)
        after = words_after(text, value.end, values[index + 1].start if index < last else None)
        after = "" if joints.get(index) == " out of " else after
        factorial = "!" * (truth.has_factorial and text.startswith("!", value.end))
        answer += f"{before}{plain(value.text)}{factorial}{after}{joints.get(index, '')}"
    return answer


def _dimension(text: str, value: Found) -> tuple[str | None, int]:
    """What the unit after a value measures, and the length of that unit."""
    unit = re.match(r" ?[A-Za-z]+\.?|[°']+", text[value.end : value.end + 20])
    quantity = read_quantity(f"1{unit[0]}") if unit else None
    return (quantity.dimension, unit.end()) if unit and quantity else (None, 0)


def find_joint(text: str, left: Found, right: Found, truth: Truth) -> str | None:
    """What makes two neighbouring values one answer: " or " in a hedge, ", " in a list, or nothing."""
    gap = text[left.end : right.start]
    dimension, length = _dimension(text, left)
    if dimension and re.fullmatch(r",? ?(?:and )?", gap[length:]) and dimension == _dimension(text, right)[0]:
        return ", "  # 2 hours 30 minutes
    lead, following = text[max(0, left.start - 10) : left.start], text[right.end : right.end + 20]
    if gap == " to " and not re.search(r"(?i)\b(?:from|add|adding|of|by) $", lead):
        return None if re.match(f" {PRECISION}", following) else " to "
    if gap == " and " and lead.lower().endswith("between "):
        return " to "
    if gap in (" out of ", " in ") and truth.is_fraction and (left.text + right.text).isdigit():
        return " out of "
    word_after = re.match(r" (?!or\b|and\b)[^\s,.;]+", text[right.end : right.end + 40])
    if word_after and gap.startswith(word_after[0]):
        gap, word_after = gap.removeprefix(word_after[0]), None  # 41 cats or 42 cats
    if truth.parts > 1 and re.fullmatch(LIST_GAP + NAME, gap):
        return ", "
    if word_after:  # these go on to something else: "90 minutes, or 1.5 hours", "In 2020, 42 people came"
        return " or " if gap.strip() in ("or", "≈") else None
    if re.fullmatch(rf"(?: [a-z]+)??{HEDGE_GAP}{NAME}| ?≈ ?", gap):
        return " or "
    return ", " if re.fullmatch(LIST_GAP, gap) and re.search("[,;]|and", gap) and "\n" not in gap else None
