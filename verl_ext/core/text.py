"""Preparing text for terminals, logs and tokenizers."""

from verl_ext.core.redaction import redacted

_MAX_LINE_LENGTH = 4000


def printable(text: str) -> str:
    """Escape control characters, which a terminal would otherwise obey."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def safe_message(message: str) -> str:
    """Redact, shorten and escape a message, which may quote a secret or any amount of a model's text."""
    lines = redacted(message).split("\n")
    shortened = (line[:_MAX_LINE_LENGTH] + "…" if len(line) > _MAX_LINE_LENGTH else line for line in lines)
    return "\n".join(map(printable, shortened))


def encodable(text: str) -> str:
    """Replace lone surrogates, which JSON accepts and a tokenizer does not."""
    return text.encode(errors="replace").decode()


def as_table(rows: list[list[str]]) -> str:
    """Format rows as text in aligned columns."""
    rows = [[printable(redacted(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
