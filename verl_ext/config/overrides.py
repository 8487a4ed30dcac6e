"""Adapts a `KEY=VALUE` argument to Hydra's grammar, so that `+` and the quotes around plain text are optional."""

import re

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException

from verl_ext.compat.verl.keys import ONLY

GROUPS = ("experiment", "model", "data", "cluster")
"""Hydra's config groups, which the docs call presets."""

_PARSER = OverridesParser.create()
# One entry of a list or a sweep. A comma within quotes or brackets does not end it: `a (1,2).csv, 'b,c'` has two.
_ENTRY = re.compile(
    r"""
    '[^']*' | "[^"]*"                                            # quoted text
    | (?=[^,\s])                                                 # or, from the first character that is no separator,
      (?: \s* (?: \{[^}]*\} | \([^)]*\) | \[[^]]*\] | [^,\s] ) )+  # bracketed parts and characters other than commas
    """,
    re.VERBOSE,
)
# Text that Hydra cannot read, and that is probably a mistake. Quoting it would hide that.
_MISTAKE = re.compile(
    r"""
    ^['"[=]                                    # an unclosed quote or list, or `key==value`
    | ^(choice|range|glob|sort|shuffle)\(.*\)$  # a malformed sweep, such as `range(1,)`
    | (?<!\$)\{                                # a brace that opens no interpolation: a malformed dict
    | \s\+*[\w.]+\.\w+=                        # a second argument, as in `8 data.seed=1`
    """,
    re.VERBOSE,
)


def prepare_override(override: str) -> str:
    """Return the argument as Hydra should get it. With `++` Hydra accepts any key; `translate` checks it later."""
    key, equals, value = override.lstrip("+").partition("=")
    if key in GROUPS:
        return key + equals + value
    is_setting = "." in key or key in ONLY  # a few of verl's keys are at the top level
    if not equals or not is_setting or key.startswith(("~", "hydra.")):
        return override
    if key.endswith(("threshold", "_name")) and re.fullmatch(r"[\d.e-]+(_[\d.e-]+)+", value):
        value = f"'{value}'"  # Hydra would read the range 0.5_2 as the number 0.52, and the name 1_2 as 12
    elif not _hydra_reads(value):
        is_list = value.startswith("[") and value.endswith("]")
        value = f"[{_ENTRY.sub(_quoted, value[1:-1])}]" if is_list else _ENTRY.sub(_quoted, value)
    return f"++{key}={value}"


def _quoted(entry: re.Match[str]) -> str:
    """Quote plain text that Hydra's grammar has no room for, such as `données (2).csv`."""
    text = entry[0]
    return text if _MISTAKE.search(text) or _hydra_reads(text) else QuotedString(text, Quote.single).with_quotes()


def _hydra_reads(value: str) -> bool:
    if re.fullmatch(r"[\w./-]*", value, re.ASCII):  # the parser is slow, and most values are like this
        return True
    try:
        _PARSER.parse_override(f"key={value}")
    except HydraException:
        return False
    return True
