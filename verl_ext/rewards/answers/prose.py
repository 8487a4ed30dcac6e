"""Picks the answer out of sentences. Callers pass a bounded piece of text, so no search here can take long."""

import re
from typing import NamedTuple

from verl_ext.rewards.answers.notation import GROUPED, SCALE_WORD, UNITS, choice, is_formula, plain
from verl_ext.rewards.answers.truth import Truth

_NUMBER = rf"(?:(?:{GROUPED}(?:\.\d+)?|\d+(?:[.,]\d+)?|\.\d+)(?:[eE][-+]?\d+)?)"
_BRACED = r"\{(?:[^{}]|\{[^{}]*\})*\}"
_FACTOR = rf"(?:\\[dt]?frac{_BRACED}{_BRACED}|\\sqrt{_BRACED}|√\d+|sqrt\(\d+\)|\\pi\b|[π¼-¾⅐-⅞])"
_POWER = rf"(?:\^{_BRACED}|[⁰¹²³⁴⁵⁶⁷⁸⁹⁻]+)"
_TERM = rf"(?>[-−]?(?:\\?[$€£¥₹][-−]?)?(?:{_NUMBER}(?: \d+/\d+)?{_FACTOR}*|{_FACTOR}+){_POWER}?)"
_OPERATOR = r"(?: ?(?:[-+*/^×÷·−]|\\times|\\cdot|x(?= ?\d)) ?|:)"
_SUM = rf"{_TERM}(?:{_OPERATOR}{_TERM})*"
_OPERAND = rf"(?:{_TERM}|\({_SUM}\))"
_TUPLE = rf"[(\[]{_SUM}(?:, ?{_SUM})+[)\]]"
_DELIMITED = r"\$\$(?s:.{1,1000}?)\$\$|\\\[(?s:.{1,1000}?)\\\]|\\\(.{1,1000}?\\\)"
# A dollar sign is money, unless a second one follows with no prose between them and no amount after it.
_DOLLARS = r"(?<![\\\w])\$(?>\\[A-Za-z]+(?:\{[^{}$\n]*\})?|\\.|(?!\s[A-Za-z]{3,}\s)[^$\n\\]){1,400}\$(?!\.?\d)"
_MATH = rf"(?P<math>{_DELIMITED}|{_DOLLARS}|\\[a-z]+ \()"  # in which brackets and "!" are not punctuation
_STANDS_ALONE = r"(?<![A-Za-z\d_^.\\{/(\[#+-])(?<![Ss]tep )"
VALUE = re.compile(rf"{_DELIMITED}|{_DOLLARS}|{_STANDS_ALONE}(?:{_TUPLE}|{_OPERAND}(?:{_OPERATOR}{_OPERAND})+|{_TERM})")
SCALE_AFTER = re.compile(rf"(?:\$|\\[),]|\*\*| ){{0,3}}({SCALE_WORD})")

_SENTENCE_END = r"(?<!\b[a-z])(?<!\b[DMS][rst])(?<!\bMrs)[.!?][*_]*(?:\s|$)|。"
CLAUSE_END = re.compile(rf"{_SENTENCE_END}|,? (?:because|since|which|where|as|so|not|i\.e\.|and I|and we)[ ,]| [—–] ")
ASIDE = re.compile(r" \((?!or\b)(?=[^()\\]*[A-Za-z]{3})[^()\\]*\)|(?:(?<=[\d%*])|(?<=[a-z]{3})) \([^a-z()]*\)")
"""A remark in brackets, as in `42 (6 boxes of 7)` or `42 (6 * 7)`."""
HEDGE = re.compile(r"(?i:\b(?:or|alternatively|maybe|perhaps|possibly)\b(?! rather))")
LIST_GAP = r"(?:[\s,;*${}]|\\[()\[\] ,;]|\\q?quad|\\text|\band\b)*+"
HEDGE_GAP = (
    rf"{LIST_GAP}[.?(]?{LIST_GAP}{HEDGE.pattern}(?:{LIST_GAP}(?:{HEDGE.pattern}|it|'s|is|could|might|be))*+{LIST_GAP}"
)
NAME = r"(?:\b\w{1,3} ?= ?)?"


class Found(NamedTuple):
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
    if truth.is_words:
        return _words(line if CLAUSE_END.search(truth.text) or ASIDE.search(truth.text) else clause, truth)
    line = _without_asides(line)
    if _is_all_answer(clause, line[len(clause) :], truth):
        return clause
    values = _values(line, truth)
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
    return None


def _is_all_answer(clause: str, rest: str, truth: Truth) -> bool:
    has_rival = re.search(rf"\({HEDGE.pattern}", clause) or re.match(HEDGE_GAP, rest)
    goes_on = (
        truth.parts == 1 and re.search(", | or | and ", clause) and UNITS.search(plain(clause))
    )  # 42, after 3 steps
    lacks_a_number = truth.is_number and not re.search(r"\d|pi|π", plain(clause))
    return is_formula(clause) and not (has_rival or goes_on or lacks_a_number)


def _letter(line: str) -> str | None:
    lead = re.search(r"(?i:\b(?:is|be|option|choice|choose|pick|select))[ :*]+(?=\W*(?:text\w*\W+)?[A-J]\b)", line)
    return choice(line) or (choice(line[lead.end() :]) if lead else None)


def _words(sentence: str, truth: Truth) -> str:
    """`Paris` from `The capital is Paris`, and `Yes` from `Yes, it does`."""
    verb = r"\b(?:is|are|was)\b"
    if HEDGE.search(sentence) or re.search(f"{verb}|,", truth.text):
        return sentence
    verdict = re.match(r"(?i)\W*(yes|no|true|false)\W*, (?!.*\b(?:yes|no|true|false|answer)\b)", sentence)
    return verdict[1] if verdict else re.split(verb, sentence)[-1]


def _values(text: str, truth: Truth) -> list[Found]:
    """The numbers and formulas in prose, but for denied ones (`not 41`) and names (`values of $x$`)."""
    return [
        Found.at(text, value.start(), value.end(), value[0])
        for value in VALUE.finditer(text)
        if not re.search(r"(?:\bnot|n't(?: be)?) \**$", text[max(0, value.start() - 10) : value.start()])
        and not (truth.is_number and re.fullmatch(r"\W*[A-Za-z]{1,4}(?:\(\w\))?\W*", value[0]))
    ]


def _with_neighbours(text: str, values: list[Found], chosen: int, truth: Truth) -> str:
    """The chosen value and those that are listed with it."""
    answer = values[chosen].text
    for index in reversed(range(chosen)):
        if not (joint := find_joint(text, values[index], values[index + 1], truth)):
            break
        answer = values[index].text + joint + answer
    for index in range(chosen + 1, len(values)):
        if not (joint := find_joint(text, values[index - 1], values[index], truth)):
            break
        answer += joint + values[index].text
    return answer


def find_joint(text: str, left: Found, right: Found, truth: Truth) -> str | None:
    """What makes two neighbouring values one answer: " or " in a hedge, ", " in a list, or nothing."""
    gap = text[left.end : right.start]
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
