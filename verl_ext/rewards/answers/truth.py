"""The expected answer, as the default scorer sees it."""

import re
from dataclasses import dataclass
from functools import cached_property

from verl_ext.rewards.answers.notation import count_parts, is_words, plain


@dataclass(frozen=True)
class Truth:
    """Its form tells what to look for in a sentence. Its value plays no part in that search."""

    text: str

    @cached_property
    def is_choice(self) -> bool:
        return bool(re.fullmatch(r"\(? ?[A-Ja-d] ?\)?", plain(self.text)))

    @cached_property
    def is_words(self) -> bool:
        return is_words(self.text)

    @cached_property
    def is_number(self) -> bool:
        return not self.is_words and bool(re.match(r"[-+]?[\d.,/]+(?:$|[ %eE\\])", plain(self.text)))

    @cached_property
    def parts(self) -> int:
        return 1 if self.is_words else count_parts(self.text)
