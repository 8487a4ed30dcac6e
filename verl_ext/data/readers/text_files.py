"""Decodes the formats that people write in an editor."""

import codecs

from verl_ext.core.errors import UserError

# UTF-32 comes first, since its little-endian mark starts with that of UTF-16.
BYTE_ORDER_MARKS = {codecs.BOM_UTF32_LE: "utf-32", codecs.BOM_UTF32_BE: "utf-32"}
BYTE_ORDER_MARKS |= {codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16"}


def decode(name: str, content: bytes) -> str:
    """Decode UTF-8, or UTF-16 or UTF-32 with a byte-order mark, and make all line endings newlines."""
    encoding = next((encoding for mark, encoding in BYTE_ORDER_MARKS.items() if content.startswith(mark)), "utf-8-sig")
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise UserError(f"{name}, line {line}: the text is not UTF-8. Save the file with that encoding.") from None
    if "\0" in text:
        raise UserError(f"{name} holds zero bytes, so it is not UTF-8 text. Save the file with that encoding.")
    return text.replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a")  # DOS ends a file with Ctrl-Z
