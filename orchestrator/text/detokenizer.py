"""From a stream of tokens to a stream of text, in whole characters."""

from collections.abc import Container, Sequence

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

_BROKEN = "\ufffd"
_CONTEXT_TOKENS = 6
_MOST_PENDING = 16  # tokens, all of which are decoded again at each step
_LONGEST_CHARACTER = 4  # tokens


class Detokenizer:
    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], special_ids: Container[int] = ()) -> None:
        self._tokenizer = tokenizer
        self._special_ids = special_ids
        self._pending: list[int] = []  # tokens that have given no text yet
        self._given = 0  # characters of their text that were given early
        # Some tokenizers drop the space in front of the first word, so decoding starts inside the prompt.
        self._restart(list(prompt[-_CONTEXT_TOKENS:]))

    def push(self, token: int) -> str:
        if token in self._special_ids or not self._tokenizer.id_to_token(token):
            return ""  # it has no text, and the stream would decode it again at each step
        self._pending.append(token)
        try:
            text: str | None = self._stream.step(self._tokenizer, token)
        except Exception:  # tokenizers raises a bare one when a stray byte changes text that it has already given
            text = self._decode(self._pending)[self._given :]
            self._restart(self._pending)
            return text
        if not text:
            return self._give_early() if len(self._pending) > _MOST_PENDING else ""
        text = text[self._given :]
        self._context, self._pending, self._given = self._pending, [], 0
        return text

    def flush(self) -> str:
        """The text of the last tokens, if they end inside a character."""
        before, whole = self._decode(self._context), self._decode(self._context + self._pending)
        text = whole[len(before) :] if whole.startswith(before) else self._decode(self._pending)
        return text[self._given :]

    def _give_early(self) -> str:
        """The stream holds back all text while it ends in a broken character, but only that last one can change."""
        text, kept = self.flush(), self._pending[-_LONGEST_CHARACTER:]
        self._restart([])
        for token in kept:
            self.push(token)
        self._given = len(self.flush()[:-1])
        return text[:-1] if self._pending else text

    def _restart(self, context: list[int]) -> None:
        while context and _BROKEN in self._decode(context):
            del context[0]
        self._stream = DecodeStream(skip_special_tokens=True)
        for token in context:
            self._stream.step(self._tokenizer, token)
        self._context = context
        self._pending = []
        self._given = 0

    def _decode(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=True))
