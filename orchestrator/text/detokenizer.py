"""From a stream of tokens to a stream of text, in whole characters."""

from collections.abc import Sequence

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

_BROKEN = "\ufffd"
_CONTEXT_TOKENS = 6


class Detokenizer:
    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        self._pending: list[int] = []  # tokens that have given no text yet
        # Some tokenizers drop the space in front of the first word, so decoding starts inside the prompt.
        self._restart(list(prompt[-_CONTEXT_TOKENS:]))

    def push(self, token: int) -> str:
        self._pending.append(token)
        try:
            text: str | None = self._stream.step(self._tokenizer, token)
        except Exception:  # tokenizers raises a bare one when a stray byte changes text that it has already given
            text = self._decode(self._pending)
            self._restart(self._pending)
            return text
        if text:
            self._context, self._pending = self._pending, []
        return text or ""

    def flush(self) -> str:
        """The text of the last tokens, if they end inside a character."""
        before, whole = self._decode(self._context), self._decode(self._context + self._pending)
        return whole[len(before) :] if whole.startswith(before) else self._decode(self._pending)

    def _restart(self, context: list[int]) -> None:
        while context and _BROKEN in self._decode(context):
            del context[0]
        self._stream = DecodeStream(skip_special_tokens=True)
        for token in context:
            self._stream.step(self._tokenizer, token)
        self._context = context
        self._pending = []

    def _decode(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=True))
