"""Special tokens in a stream of text.

Each one that matters is a lone surrogate there. No decoded text holds one, so a model that merely spells out a special
token, say in quoting a user, has not written it.
"""

from collections.abc import Mapping
from functools import lru_cache

from draftwire.errors import require_at_most
from draftwire.special_tokens import any_of

_FIRST, _MOST = 0xD800, 2048


class Markers:
    def __init__(self, spellings: Mapping[int, str] | None = None) -> None:
        """`spellings` are by token id."""
        spellings = spellings or {}
        require_at_most(_MOST, spellings, "stop", "special tokens")
        self.by_token = {token: chr(_FIRST + index) for index, token in enumerate(spellings)}
        self._by_spelling = {spellings[token]: marker for token, marker in self.by_token.items()}
        self._spellings = {ord(marker): spelling for spelling, marker in self._by_spelling.items()}
        self._pattern = any_of(self._by_spelling)
        self.mark = lru_cache(256)(self._mark)  # a reader asks for the same few literals again and again

    def spell(self, text: str) -> str:
        return text.translate(self._spellings)

    def _mark(self, text: str) -> str:
        return self._pattern.sub(lambda match: self._by_spelling[match[0]], text)
