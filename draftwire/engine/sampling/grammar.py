"""Holding output to a JSON schema, with llguidance. A service runs this only through `isolated_grammar`."""

import json
from functools import cached_property

import numpy as np
from llguidance import LLMatcher, LLTokenizer
from numpy.typing import NDArray

from draftwire.errors import InvalidRequestError, first_line
from draftwire.info import TokenizerBundle

# A space, or a new line with its indent. Free whitespace would let a model pad for ever, and none at all forces it
# off the layout that it knows, and into odd keys.
_STYLE = {"whitespace_pattern": r" |\n {0,40}"}


def unpack_bitmask(bits: bytes, vocab_size: int) -> NDArray[np.bool_]:
    return np.unpackbits(np.frombuffer(bits, np.uint8), count=vocab_size, bitorder="little").view(np.bool_)


class Grammar:
    def __init__(self, matcher: LLMatcher, vocab_size: int) -> None:
        self._matcher = matcher
        self._vocab_size = vocab_size
        self._check()

    def bitmask(self) -> bytes:
        bits = self._matcher.compute_bitmask()
        self._check()
        return bits

    def allowed(self) -> NDArray[np.bool_]:
        return unpack_bitmask(self.bitmask(), self._vocab_size)

    def commit(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            raise InvalidRequestError(
                f"the JSON schema cannot be followed: {self._matcher.get_error().splitlines()[0]}"
            )


class Grammars:
    def __init__(self, tokenizer: TokenizerBundle, vocab_size: int) -> None:
        self._bundle = tokenizer
        self._vocab_size = vocab_size

    @cached_property
    def tokenizer(self) -> LLTokenizer:
        # Built at first use, since it takes a second and tens of MB.
        try:
            return LLTokenizer(self._bundle.tokenizer_json, self._vocab_size, list(self._bundle.eos_token_ids))
        except ValueError as error:
            raise InvalidRequestError(f"this model's tokenizer cannot follow a schema: {first_line(error)}") from None

    def for_schema(self, schema: str) -> Grammar:
        try:
            grammar = LLMatcher.grammar_from_json_schema(json.loads(schema), defaults=_STYLE)  # type: ignore[arg-type]
        except ValueError as error:
            raise InvalidRequestError(f"the JSON schema cannot be followed: {first_line(error)}") from None
        return Grammar(LLMatcher(self.tokenizer, grammar, log_level=0), self._vocab_size)
