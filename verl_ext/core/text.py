"""Text for people."""


def printable(text: str) -> str:
    """Spell out control characters, which a terminal would obey."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def encodable(text: str) -> str:
    """Replace halves of surrogate pairs, which JSON lets through and a tokenizer does not."""
    return text.encode(errors="replace").decode()
