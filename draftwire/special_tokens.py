"""Only a chat template may write special tokens. Whatever a client gives the template stays text."""

import re
import secrets
from collections.abc import Iterable, Mapping
from typing import Any

from tokenizers import AddedToken

# Templates compare roles with these, and some make a special token of one.
_ROLES = {"system", "developer", "user", "assistant", "model", "tool", "function", "ipython", "observation"}


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """Prefers the longest, as a tokenizer does."""
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")


class SpecialTokens:
    """A client's spellings are replaced by marks that no client can guess, and put back after rendering."""

    def __init__(self, tokens: Mapping[int, AddedToken]) -> None:
        self.tokens = tokens
        self._ids = {token.content: index for index, token in tokens.items()}
        self._spelling = any_of(self._ids)
        self._beginnings = {spelling[:end] for spelling in self._ids for end in range(1, len(spelling))}
        self._initials = re.compile("|".join({re.escape(spelling[0]) for spelling in self._ids}) or "(?!)")
        self._longest = max(map(len, self._ids), default=0)
        # Digits, which survive a template that changes a text's case.
        self._mark = str(secrets.randbits(96) | 1 << 96)

    def hide(self, value: Any) -> Any:
        """Any JSON value, keys included."""
        if isinstance(value, str):
            return self._hide_text(value)
        if isinstance(value, Mapping):
            return {self.hide(key): self.hide(item) for key, item in value.items()}
        return [self.hide(item) for item in value] if isinstance(value, list | tuple) else value

    def hide_message(self, message: Mapping[str, Any]) -> dict[str, Any]:
        hidden: dict[str, Any] = self.hide(message)
        role = hidden.get("role")
        if isinstance(role, str) and role and role not in _ROLES and any(role in spelling for spelling in self._ids):
            hidden["role"] = f"{role}{self._mark}t_"  # or "end" would make a template write <|end|>
        return hidden

    def hides_any(self, rendered: str) -> bool:
        return self._mark in rendered

    def named_in(self, texts: Iterable[str]) -> dict[int, str]:
        """The spellings in the texts, by token id."""
        return {self._ids[spelling]: spelling for text in texts for spelling in self._spelling.findall(text)}

    def count(self, text: str) -> int:
        return len(self._spelling.findall(text))

    def reveal(self, rendered: str) -> str:
        def original(match: re.Match[str]) -> str:
            return str(self.tokens[int(match[1])].content) if match[1] else ""

        return re.sub(rf"{self._mark}[tT](\d*)_", original, rendered)

    def with_aliases(self, rendered: str) -> str:
        """The client's text as it was, and the template's own special tokens by their aliases."""
        return self.reveal(self._spelling.sub(lambda match: self.alias(self._ids[match[0]]), rendered))

    def alias(self, token: int) -> str:
        return f"s{self._mark[::-1]}_{token}_"

    def _hide_text(self, text: str) -> str:
        text = self._spelling.sub(lambda match: f"{self._mark}t{self._ids[match[0]]}_", text)
        # The template may put the rest of a spelling, from another field, right after this one.
        end = len(text.rstrip())
        for initial in self._initials.finditer(text, max(end - self._longest, 0), end):
            if text[initial.start() : end] in self._beginnings:
                return f"{text[:end]}{self._mark}t_{text[end:]}"
        return text
