"""Finding the program in a response."""

import re
import textwrap

_BLOCK = re.compile(
    r"""
    ```+ [ ]? (?P<language> [\w+#-]* ) [^\n`]* \n   # the opening fence, such as ```python
    (?P<code> .*? )
    (?: ^[ \t]* ```+ | ```+ [ \t\r]* $ | \Z )        # a fence that begins or ends a line, or the end of the text
    """,
    re.VERBOSE | re.DOTALL | re.MULTILINE,
)
_PYTHON = ("python", "python3", "py", "py3")


def last_code_block(response: str) -> str | None:
    """Return the last block that is marked as Python or, if none is, the last that has no language.

    So the sample output that often follows a program is not taken for it.
    """
    blocks = [(found["language"].lower(), found["code"]) for found in _BLOCK.finditer(response)]
    marked = [code for language, code in blocks if language in _PYTHON]
    unmarked = [code for language, code in blocks if not language and code.strip()]
    if not (candidates := marked or unmarked):
        return None
    code = candidates[-1]
    is_indented = code.lstrip("\r\n").startswith((" ", "\t"))  # as in a numbered list
    return textwrap.dedent(code) if is_indented else code
