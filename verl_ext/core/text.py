"""Text for people."""

from verl_ext.core.redaction import redacted

_LONGEST_LINE = 4000


def printable(text: str) -> str:
    """Spell out control characters, which a terminal would obey."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def safe_message(message: str) -> str:
    """Fit for a terminal or a log, although it may quote a secret or any amount of a model's text."""
    lines = redacted(message).split("\n")
    return "\n".join(printable(line[:_LONGEST_LINE]) + "…" * (len(line) > _LONGEST_LINE) for line in lines)


def encodable(text: str) -> str:
    """Replace halves of surrogate pairs, which JSON lets through and a tokenizer does not."""
    return text.encode(errors="replace").decode()


def as_table(rows: list[list[str]]) -> str:
    rows = [[printable(redacted(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
