"""The undocumented names of other libraries that this package uses."""

from verl_ext.core.private_api import private_attribute


def parse_docstring(docstring: str) -> tuple[str | None, dict[str, str], str | None]:
    """Split a Google-style docstring as transformers does: into its summary, its arguments and its return value."""
    parse = private_attribute("transformers.utils.chat_template_utils", "parse_google_format_docstring", "transformers")
    summary, arguments, returns = parse(docstring)
    return summary, arguments or {}, returns
