"""The undocumented names of other libraries that this package uses."""

from typing import Any


def parse_docstring(docstring: str) -> tuple[str | None, dict[str, str], str | None]:
    """Split a Google-style docstring as transformers does: into its summary, its arguments and its return value."""
    from transformers.utils import chat_template_utils

    parse: Any = getattr(chat_template_utils, "parse_google_format_docstring", None)
    if parse is None:
        raise RuntimeError(
            "This version of transformers has no parse_google_format_docstring, which verl-ext needs to describe "
            "tools. Install a version that verl-ext supports."
        )
    summary, arguments, returns = parse(docstring)
    return summary, arguments or {}, returns
