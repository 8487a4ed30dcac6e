"""Finds the words around a value that modify it: a sign, a bound, a scale, a unit, or the thing that is counted.

These *modifiers* stay in the extracted answer, so that "more than 5" is not read as 5. They are not interpreted here:
the comparison does that, and marks the answer wrong if there is one that it does not understand.
"""

import re

from verl_ext.rewards.answers.literals import BASE_IN_WORDS
from verl_ext.rewards.answers.notation import CJK, MINUS, SUBSCRIPT, SUPERSCRIPT
from verl_ext.rewards.answers.number_words import DENOMINATOR, NUMBER_IN_WORDS, NUMBER_WORDS_PATTERN
from verl_ext.rewards.answers.quantities import FILLER, SCALES
from verl_ext.rewards.answers.units import symbol_of

CONTEXT_CHARS = 80
"""How many characters on each side of a value are searched."""
MAX_WORDS_AFTER = 6
# \text{, math delimiters, Markdown's stars and backticks, and a closing brace that is not part of a number
_MARKUP = re.compile(
    r"\\(?:text[a-z]*|math[a-z]*|mbox)\{|\\[()\[\]]|\*+(?![\d ])|(?<! )\*+|[$`]|(?<![-\d])\}|(?<=[a-z]{2})\}"
)


def _any_of(*patterns: str) -> str:
    return f"(?:{'|'.join(patterns)})"


_ADVERB = r"(?:(?:about|approximately|roughly|around|exactly|quite|just|really|actually|even) )?"
_NEGATION = _any_of(
    r"(?:\bnot|n't|\bcannot|\bnever|\bno longer)(?: (?:be|equals?|to|option|choice|pick|choose|select|possibly|ever))*",
    r"\b(?:neither|nor|except|excluding|(?:anything|everything|all) but|(?:other|rather) than|instead of)",
    r"(?:(?:\bnot|n't) (?:think|believe|say|true)|\b(?:doubt|false|unlikely))\b[a-z ]{0,40}\b(?:is|are|be|'s)",
    r"\bdifferent from|≠|!=|\\neq?|不是",
)
NEGATION = re.compile(rf"(?i){_NEGATION} ?{_ADVERB}$")
"""A negation at the end of the text before a value: "is not", "rather than", "I doubt that it is", "≠"."""
_AFTER_A_VERB = r"(?:(?<=\bis )|(?<=\bare )|(?<=\bbe )|(?<=\bwas )|(?<=\bwere )|(?<='s )|(?<=: )|(?<== ))"
_BOUND = _any_of(
    r"\b(?:not? )?(?:more|less|fewer|greater|smaller|larger|bigger|higher|lower) than(?: or equal to)?",
    r"\b(?:at least|at most|almost|nearly|exceeds|close to|next to|far from|(?:upwards|in excess|shy|short) of)",
    r"(?<!add )(?<!sum )(?<!und )(?<![dm]s )(?<!ed )(?<!ing )\bup to",  # but not "adds up to" or "rounds up to"
    rf"(?:{_AFTER_A_VERB}|^|just |well )(?:above|below|before|after|beyond|near)|(?<!left )\b(?:over|under)",
    r"(?<![-=\w/])(?:(?<!^)>|<)=?|[≤≥]|\\[lg]eq?",  # but not an arrow or a Markdown quotation
)
# What makes the value an operand: "a third of", "the square root of", "twice", "3 times", "x +"
_OPERATION = _any_of(
    rf"(?:{NUMBER_WORDS_PATTERN}|\b{DENOMINATOR}|(?:\d+ ?)?(?:%|percent)|\d+/\d+) of",
    r"\b(?:(?:the )?(?:square|cube) root|root|square|cube|power|log|logarithm|exponential|sine?|cosine|tangent) of",
    r"\b(?:reciprocal|inverse|opposite|negative|negation|complement|reverse|successor|predecessor|factorial) of",
    r"\b(?:multiple|(?<!by a )factor|divisor) of",
    r"\b(?:half|twice|thrice|double|triple|sqrt|root|log|ln|sin|cos|tan|(?<!the )past|quarter to)|√",
    r"\bto the power(?: of)?|\d\)? (?:times|over|plus|(?:divided )?by|mod|choose|point|through|root)|\b1 in",
    rf"(?<![\w'])(?-i:[b-z]) ?[-+*/^×{MINUS}]",
)
_SIGN = _any_of(
    r"\b(?:plus or minus|negative|minus)|[±∓负]|\+/-|\\pm",
    rf"(?<![\w)}}%] )(?<![\w)}}%])(?<!^)(?<!^ )(?<!^  )[-{MINUS}](?! )",  # but not a subtraction or a bullet
    rf"{_AFTER_A_VERB}[-{MINUS}]",
)
_CHANGE = r"\b(?:increase|decrease|loss|profit|gain)d? (?:of|by)"
LEADING_MODIFIERS = re.compile(rf"(?i)(?:{_any_of(_SIGN, _BOUND, _OPERATION, _CHANGE, '[€£¥₹]')} ?{_ADVERB}){{1,4}}$")
"""The modifiers that may directly precede a value."""
_REQUIREMENT = re.compile(r"(?i)\b(?:needs?|needed|must|requires?|required|ha(?:s|ve) to|should|can)\b(?! be )[^.]*$")
"""In "she needs at least 5", the question asked for a minimum, so the answer is 5 and not a bound."""

# A word that cannot belong to the noun phrase after a value, such as "because" in "5 red apples because"
_ENDS_A_NOUN = re.compile(
    rf"{FILLER.pattern}|and|or|but|if|because|since|which|that|who|when|where|while|then|than|not|no|never|\w+n't"
    r"|he|she|they|we|i|you|this|there|now|has|have|had|will|would|can|be|do|does|did"
    r"|after|before|into|out|over|under|above|below|plus|minus|most"
)
# A unit's symbol, an abbreviation such as "p.m.", or a word in any script
_WORD = _any_of(
    r"°[CF]?|[℃℉%‰¢€£万亿千百]|\\%|\\Omega|\\mu ?\w+|(?:[A-Za-z]\.){2,3}|sq\.",
    rf"{CJK}{{1,4}}|(?:(?!{CJK})[^\W\d_²³¹])+(?:['’-][^\W\d_]+)*",
)
# The next word of a unit or a noun phrase, with its separator and its power: " apples", "/s^2", " per hour"
_NOUN = re.compile(rf"(?: ?/ ?| ?(?:\\cdot|·) ?| per | |-|)({_WORD})(?:\^\{{?-?\d\}}?|{SUPERSCRIPT})?")
# As in "5 (km)"
_IN_BRACKETS = re.compile(r" \(([A-Za-z.]+)\)")
# Notation that directly follows a value
_ATTACHED = re.compile(
    _any_of(
        r"\^ ?\{? ?\\circ\}?|\^\{?(?:st|nd|rd|th)\}?",
        rf"[_^](?:\{{[^{{}}]*\}}|\{{?\w+)|{SUBSCRIPT}|(?:\.\d+)+",  # a base, a power, or the rest of a version number
        r"\.?(?:\(\d+\)|\\(?:overline|bar|dot)\{\d+\})|\u0305",  # repeating digits
        r"\+(?![\w ]*\d)| ?[-+*/] ?[b-z](?![\w'/])",  # as in "5+" or "5 + x"
    )
)
# As in "7 remainder 2", "5 choose 2" or "1 in 6"
_SECOND_NUMBER = re.compile(
    r" (?:point|remainder|rem|through|thru|choose|by|base|root|in(?! \d{4})) \d+(?:\.\d+)?(?!\.?\d| \w)"
)
# As in "5 or six". An alternative that has digits is a value of its own, and is left to `candidates.py`.
_OR_A_WORD = re.compile(r" or [A-Za-z]+\b(?![ A-Za-z]{0,20}[\d\\=])")
# Words that qualify the value. A comma or brackets may set them off: "5, or more", "5 (squared)".
_QUALIFIER = _any_of(
    r"or (?:more|less|fewer|greater|higher|lower|above|below|over|under|larger|smaller|bigger|later|earlier|older)",
    r"or (?:so|not|something|thereabouts)|and (?:above|below|up|over|under)(?! \w)",
    r"at (?:the )?(?:very )?(?:least|most|minimum|maximum)(?! \d)",
    rf"squared|cubed|factorial|(?:but )?(?:negative|negated|not really)(?! \w)|{BASE_IN_WORDS}",
)
# Other phrases that belong to the value: "and a half", "below zero", "in the morning", "is wrong"
_PHRASE = _any_of(
    rf"and {NUMBER_WORDS_PATTERN}(?<!one)(?! of)|(?:below|above) (?:zero|0|sea level|ground)",
    r"(?:plus|minus|over|(?:divided|multiplied) by|to the power(?: of)?|mod(?:ulo)?)"
    rf" (?:\d+|[a-z]\b|{NUMBER_WORDS_PATTERN})",
    rf"(?:raised )?to the \w+ power|(?<=times )(?:\d+|{NUMBER_WORDS_PATTERN})|than (?:\d+|(?:that|[b-z])(?! \w))",
    rf"to the (?:second|{DENOMINATOR}|\d+[a-z]{{2}})(?! \w)",
    r"o['’]clock|in the (?:morning|afternoon|evening)|an? (?:second|minute|hour|day|week|month|year)",
    r"to the (?:north|south|east|west|left|right)\w*",
    r"(?:is not|was not|isn't) (?:the |my )?(?:answer|right|correct|it)|(?:is|was) (?:wrong|incorrect|too \w+)",
    r"of (?!th|his|her|it|an? |each|all)[a-z]{3,}(?= ?[.,;!]| ?$)",  # as in "5 kg of apples"
)
_CONTINUATION = re.compile(rf"(?i),? \(?{_QUALIFIER}\b\)?| {_PHRASE}\b")


def _without_markup(text: str) -> str:
    """Remove the markup that may stand between a value and its words."""
    return re.sub(r"(?:\\[ ,;:!]|[ ~\u00a0\u202f])+", " ", _MARKUP.sub("", text))


def _before(text: str, start: int, limit: int = 0) -> str:
    """Return the text before `start` on the same line, without markup, and going back no further than `limit`."""
    return _without_markup(text[max(limit, start - CONTEXT_CHARS) : start].rpartition("\n")[2])


def is_negated(text: str, start: int) -> bool:
    """Return whether the value that begins at `start` is negated, as in "the answer is not 5"."""
    return bool(NEGATION.search(_before(text, start).rstrip("(")))


def words_before(text: str, start: int, limit: int = 0) -> str:
    """Return the modifiers before the value at `start`, such as "more than". The search stops at `limit`."""
    before = _before(text, start, limit)
    if not (found := LEADING_MODIFIERS.search(before)):
        return ""
    is_requirement = re.fullmatch("at least |at most |up to ", found[0]) and _REQUIREMENT.search(
        before[: found.start()]
    )
    return "" if is_requirement else found[0]


def words_before_box(text: str, start: int) -> str:
    r"""Return the modifiers before a box.

    A box often fills a blank, as in `x > \boxed{5}`, where the answer is 5. So only a sign, a currency, a negation, or
    words that follow "the answer is" count.
    """
    if is_negated(text, start) and not re.search(r"(?:≠|!=|\\neq?) ?$", _before(text, start)):
        return "not "
    words = words_before(text, start)
    before = _before(text, start)
    is_about_the_answer = re.search(r"(?i)(?:answer(?: is|:)|^ ?it is) ?$", before.removesuffix(words))
    return words if is_about_the_answer or re.fullmatch(f"(?i){_SIGN} ?|[€£¥₹-]", words) else ""


def words_after(text: str, end: int, limit: int | None = None) -> str:
    """Return the modifiers after the value that ends at `end`, such as "km north". The search stops at `limit`."""
    rest_of_line = text[end : end + CONTEXT_CHARS].partition("\n")[0]
    after = _without_markup(rest_of_line if limit is None else rest_of_line[: limit - end])
    if after.startswith(("...", "…")) and re.search(r"\.\d+$", text[max(0, end - 20) : end]):  # as in "0.333..."
        return r"\ldots"
    if joined := _SECOND_NUMBER.match(after) or _OR_A_WORD.match(after):
        return joined[0]
    is_quoted = re.search(r"(?<!\w)['\"‘“]", text[max(0, end - CONTEXT_CHARS) : end])
    attached = _ATTACHED.match(after)
    if not attached and not is_quoted:  # with no quotation to close, a quote mark means feet, inches or minutes
        attached = re.match(r"['′″\"]+(?!\w)", after)
    position = attached.end() if attached else 0
    for _ in range(MAX_WORDS_AFTER):
        if more := _CONTINUATION.match(after, position):
            return after[: more.end()].replace(",", "")
        noun = _NOUN.match(after, position) or _IN_BRACKETS.match(after, position)
        if not noun or not _continues_value(noun, after, is_first=position == 0):
            break
        position = noun.end()
    return after[:position]


def _continues_value(noun: re.Match[str], after: str, is_first: bool) -> bool:
    """Return whether the next word is still part of the value's unit or noun phrase."""
    word = noun[1]
    if noun[0].startswith(" ("):  # in brackets, only a unit, a scale, a time of day, an era or a direction counts
        return bool(
            symbol_of(word) or word in SCALES or re.fullmatch(r"(?i)[ap]\.?m\.?|bce?|north|south|east|west", word)
        )
    if noun[0].startswith(word):  # attached to the value, as in "5x" or "5km"
        return True
    if word in ("A", "AD", "CE"):  # amperes and eras, which in lower case would be fillers
        return True
    if word == "in":  # inches, unless another word follows
        return not re.match(r" \S", after[noun.end() :])
    if NUMBER_IN_WORDS.match(word) and not (is_first and word == "half"):  # the next number, but not "5 half days"
        return False
    if word == "x" and not is_first:  # a multiplication sign, as in "5 cm x 3 cm"
        return False
    return not _ENDS_A_NOUN.fullmatch(word.lower())
