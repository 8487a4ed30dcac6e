"""Picks the answer out of sentences. Callers pass a short piece of text, so no search here can take long."""

import re

from verl_ext.rewards.answers.candidates import (
    HEDGE,
    HEDGE_GAP,
    MATH,
    find_number_words,
    find_values,
    with_neighbours,
)
from verl_ext.rewards.answers.choices import read_choice
from verl_ext.rewards.answers.context import is_negated, words_after
from verl_ext.rewards.answers.literals import DATE, read_identifier
from verl_ext.rewards.answers.notation import plain
from verl_ext.rewards.answers.number_words import NUMBER_IN_WORDS
from verl_ext.rewards.answers.truth import Truth, as_math, is_formula

# A full stop does not end a sentence after a single letter, "Dr", "Mrs", "sq" or "A.M".
_NOT_AFTER_ABBREVIATION = r"(?<!\b[a-z])(?<!\b[DMS][rst])(?<!\bMrs)(?<!\bsq)(?<!\b[ABP]\.[A-Z])"
_SENTENCE_END = rf"{_NOT_AFTER_ABBREVIATION}(?:[.?]|!(?! [-+*/×÷=] ?[\d(]))[*_]*(?:\s|$)|。"
_CONJUNCTION = r"because|since|which|where|as|(?<!or )so|(?<!or )(?<!is )not|i\.e\.|and I|and we"
CLAUSE_END = re.compile(rf"{_SENTENCE_END}|,? (?:{_CONJUNCTION})[ ,]| [—–] | - (?=(?:as|the|this|that|it|so) )")
# Brackets that are not a mere remark: "(or 42)", "(base 2)", "(at least)", or one word such as "(km)"
_PART_OF_THE_VALUE = r"or\b|(?:in )?base\b|(?:at least|at most|not really|[A-Za-z]+)\)"
ASIDE = re.compile(
    rf" \((?!{_PART_OF_THE_VALUE})(?=[^()\\]*[A-Za-z]{{3}})[^()\\]*\)"
    r"|(?:(?<=[\d%*])|(?<=[a-z]{3})) \((?![A-Z.]+\))[^a-z()]*\)"
)
"""A remark in brackets, as in `42 (6 boxes of 7)` or `42 (6 * 7)`."""
FUNCTION_OF = re.compile(r"(?i)(?:the )?(?!an? |total|sum|each|all)(?:[a-z]+ ){1,2}of -?[\d.]+$")
"""An unknown function of a number. "The mantissa of 5" must not be read as 5, though "a total of 5" is."""


def first_clause(line: str) -> str:
    """Return a line up to its first full stop or conjunction outside mathematics, without remarks in brackets."""
    ends = (end for end in re.finditer(f"{MATH}|{CLAUSE_END.pattern}", line) if not end["math"])
    return _without_asides(line[: next((end.start() for end in ends), None)])


def _without_asides(text: str) -> str:
    return re.sub(f"{MATH}|{ASIDE.pattern}", lambda found: found["math"] or "", text)


def stated_answer(line: str, truth: Truth) -> str | None:
    """Return the answer in a line that follows a marker: its whole first clause, or that clause's main value."""
    if truth.is_choice:
        return _option_letter(line)
    clause = first_clause(line)
    # The "!" that ended the clause is a factorial if the truth has one, or in "(n + 1)!".
    if line.startswith("!", len(clause)) and (truth.has_factorial or re.fullmatch(r"\([\w +-]{1,9}\)", clause)):
        clause += "!"
    if truth.is_words:
        truth_has_several_clauses = CLAUSE_END.search(truth.text) or ASIDE.search(truth.text)
        return _verbal_answer(line if truth_has_several_clauses else clause, truth)
    line = _without_asides(line)
    if _clause_is_answer(clause, line[len(clause) :], truth) or FUNCTION_OF.match(clause):
        return clause
    values = find_values(line, truth) or find_number_words(line)
    in_clause = [index for index, value in enumerate(values) if value.start < len(clause)]
    # The main value is the last after "=", or else the last after a verb such as "is", or else the first.
    for lead in (r"=[ *]*$", r"\b(?:is|are|be|equals)(?: \w+ly| about)?[ *:]*$"):
        if results := [index for index in in_clause if re.search(lead, line[: values[index].start][-30:])]:
            return with_neighbours(line, values, results[-1], truth)
    return with_neighbours(line, values, in_clause[0], truth) if in_clause else None


def closing_answer(text: str, truth: Truth) -> str | None:
    """Return the answer of a text without any marker: its last value, or the letter or words that it ends with."""
    last_line = text.rpartition("\n")[2]
    last_sentence = re.split(r"(?<=\w\w[.!?]) ", last_line)[-1]
    # A letter or words may be set off at the end, in math or in bold: "The capital is **Paris**."
    marked_up = re.search(r"(\$[^$]+\$|\\\(.+\\\)|\*\*[^*]+\*\*)\.?$", last_sentence)
    if marked_up and (truth.is_choice or truth.is_words):
        is_hedged_negated_or_listed = re.search(rf"{HEDGE.pattern}|not\b|, \W", last_sentence)
        if not is_hedged_negated_or_listed:
            last_line = last_sentence = marked_up[1]
    if truth.is_choice:
        return _option_letter(last_sentence) or _option_letter(last_line)
    if truth.is_words:
        return _verbal_answer(last_line if CLAUSE_END.search(truth.text) else last_sentence, truth)
    if not truth.is_number and is_formula(last_line):
        return last_line
    for searched in (_without_asides(text), text):  # a value in a bracketed remark counts only if there is no other
        if values := find_values(searched, truth):
            return with_neighbours(searched, values, len(values) - 1, truth)
    values = find_number_words(last_sentence)
    return with_neighbours(last_sentence, values, len(values) - 1, truth) if values else None


def _clause_is_answer(clause: str, rest: str, truth: Truth) -> bool:
    """Return whether the whole clause is the answer, so that no value needs to be picked out of it."""
    has_alternative = re.search(rf"\({HEDGE.pattern}", clause) or re.match(HEDGE_GAP, rest)
    # As in "42, after 3 steps" and "42 apples, all red"
    has_trailing_prose = (
        truth.parts == 1
        and re.search(", | or | and ", clause)
        and re.search(r"\d [A-Za-z]{2,}\b(?<! or)(?<! and)", plain(clause))
    )
    lacks_a_number = truth.is_number and not re.search(r"\d|pi", as_math(clause))
    # As in "One table has more, so there are 65"
    only_leads_in = NUMBER_IN_WORDS.search(clause) and not re.search(r"\d", clause) and re.search(r"\d", rest)
    is_qualified = rest.startswith(",") and words_after(rest, 0)  # as in "42, not really"
    return is_formula(clause) and not (
        has_alternative or has_trailing_prose or lacks_a_number or only_leads_in or is_qualified
    )


def _option_letter(line: str) -> str | None:
    """Return the option letter that a line begins with, or that follows a word such as "is" or "choose"."""
    if letter := read_choice(line):
        return letter
    lead = re.search(r"(?i:\b(?:is|be|option|choice|choose|pick|select))[ :*]+(?=\W*(?:text\w*\W+)?[A-J]\b)", line)
    return read_choice(line[lead.end() :]) if lead and not is_negated(line, lead.end()) else None


def _verbal_answer(sentence: str, truth: Truth) -> str:
    """Return the verbal answer in a sentence: `Paris` from `The capital is Paris`, `Yes` from `Yes, it does`."""
    verb = r"\b(?:is|are|was)\b"
    if HEDGE.search(sentence):
        return sentence
    if name := _only_date_or_identifier(plain(sentence), truth):
        return name
    if re.search(f"{verb}|,", truth.text):  # the truth is itself a sentence or a list
        return sentence
    if verdict := re.match(r"(?i)\W*(yes|no|true|false)\W*, (?!.*\b(?:yes|no|true|false|answer)\b)", sentence):
        return verdict[1]
    after_verb = re.split(verb, sentence)[-1]
    return sentence if is_negated(sentence, len(sentence) - len(after_verb)) else after_verb


def _only_date_or_identifier(sentence: str, truth: Truth) -> str | None:
    """If the truth is a date or an identifier, return the only one in the sentence.

    Return None if the words around it change or deny it, as in "before 5 March" or "H2O is wrong".
    """
    names = list(DATE.finditer(sentence)) if truth.is_date else []
    if truth.is_identifier:
        names = [word for word in re.finditer(r"[^\s,;]+", sentence) if read_identifier(word[0])]
    if len(names) != 1:
        return None
    before, after = sentence[: names[0].start()], sentence[names[0].end() :]
    is_qualified = re.search(r"(?:\b(?:before|after|until|than|not|no)|n't)\b|[-+=\d] ?$", before)
    return None if is_qualified or re.search(r"^ B\.?C|^ [-+=(]|not\b|n't|wrong|incorrect", after) else names[0][0]
