"""The private names of other libraries that this folder uses."""

from collections.abc import Sequence
from typing import Any

from verl_ext.core.private_api import private_attribute


def count_placeholders(processor: Any, sizes: Sequence[tuple[int, int]]) -> list[int]:
    """Return how many placeholders transformers' processor reckons for each width and height. It makes no pixels."""
    count = private_attribute(processor, "_get_num_multimodal_tokens", "transformers")
    return count(image_sizes=[(height, width) for width, height in sizes])["num_image_tokens"]
