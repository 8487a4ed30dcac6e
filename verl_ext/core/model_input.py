"""What the model reads: runs of text tokens, and images."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from verl_ext.core.images import Image, Images

_ITEM_KEY_BIT = 1 << 62
"""Set in the keys of an item's positions, so that they differ from every token id and still fit an int64."""


@dataclass(frozen=True)
class Item:
    """An image and its tokens, from its first placeholder to its last. Between tiles or rows, some may be text."""

    tokens: tuple[int, ...]
    image: Image


class ItemSpan(NamedTuple):
    """The positions that an item's placeholder tokens take in a sequence."""

    start: int
    stop: int
    digest: str


class ModelInput:
    """A sequence for the model, made of chunks. Each chunk is a run of token ids or an `Item`. It is never changed.

    Two inputs with the same ids may hold different images. So whatever shares work between inputs compares their
    `keys`, and never their `tokens`.

    >>> cat, dog = (ModelInput([5], Item((9, 9), Image.of(data)), [6]) for data in (b"cat", b"dog"))
    >>> cat.tokens == dog.tokens, cat == dog, cat.starts_with(ModelInput([5]))
    (True, False, True)
    """

    def __init__(self, *chunks: Sequence[int] | Item) -> None:
        self.tokens: list[int] = []
        self.images: dict[str, Image] = {}
        """The items' images, by digest."""
        spans = []
        for chunk in chunks:
            start = len(self.tokens)
            self.tokens += chunk.tokens if isinstance(chunk, Item) else chunk
            if isinstance(chunk, Item):
                spans.append(ItemSpan(start, len(self.tokens), chunk.image.digest))
                self.images[chunk.image.digest] = chunk.image
        self.items = tuple(spans)

    @classmethod
    def of(cls, tokens: Sequence[int], items: Sequence[ItemSpan], images: Images) -> "ModelInput":
        """Build one from all its tokens, and the spans among them that images take."""
        chunks: list[Sequence[int] | Item] = []
        position = 0
        for start, stop, digest in items:
            chunks += [tokens[position:start], Item(tuple(tokens[start:stop]), images[digest])]
            position = stop
        return cls(*chunks, tokens[position:])

    @property
    def keys(self) -> list[int]:
        """One number for each position, which is equal only where the model reads the same thing."""
        return position_keys(np.array(self.tokens), self.items).tolist() if self.items else self.tokens

    def chunks(self, start: int = 0) -> list[list[int] | Item]:
        """Return the chunks from a position on. That position must not lie inside an item."""
        chunks: list[list[int] | Item] = []
        for span in self.items:
            if span.start < start < span.stop:
                raise ValueError(f"Position {start} lies inside the item {span.digest}, which cannot be cut.")
            if span.start >= start:
                chunks += [
                    self.tokens[start : span.start],
                    Item(tuple(self.tokens[span.start : span.stop]), self.images[span.digest]),
                ]
                start = span.stop
        return [chunk for chunk in [*chunks, self.tokens[start:]] if chunk]

    def starts_with(self, prefix: "ModelInput") -> bool:
        return self.keys[: len(prefix)] == prefix.keys

    def followed_by(self, *chunks: Sequence[int] | Item) -> "ModelInput":
        return ModelInput(*self.chunks(), *chunks)

    def __len__(self) -> int:
        return len(self.tokens)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ModelInput) and (self.tokens, self.items) == (other.tokens, other.items)

    def __repr__(self) -> str:
        return f"ModelInput({', '.join(map(repr, self.chunks()))})"


def position_keys(tokens: np.ndarray, items: Sequence[ItemSpan]) -> np.ndarray:
    """Return the token ids, with each item's placeholders replaced by numbers that its digest decides.

    Those numbers lie above every token id. `tokens` may end before an item does.
    """
    if not items:
        return tokens
    keys = tokens.astype(np.int64)
    for start, stop, digest in items:
        placeholders = keys[start:stop]
        hashed = hashlib.blake2b(f"{start} {stop} {digest}".encode(), digest_size=8).digest()
        hash_62_bits = int.from_bytes(hashed, "big") >> 2
        placeholders ^= hash_62_bits | _ITEM_KEY_BIT  # This changes `keys`, of which it is a view.
    return keys
