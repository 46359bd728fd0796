"""Holding output to a grammar, with llguidance. A service runs this only through `isolated_grammar`."""

import json
from functools import cached_property

import numpy as np
from llguidance import LLMatcher, LLTokenizer, grammar_from
from numpy.typing import NDArray

from draftwire.engine.sampling.schema_grammar import schema_grammar
from draftwire.errors import InvalidRequestError, first_line
from draftwire.info import TokenizerBundle
from draftwire.sampling import Frame, SamplingParams

_SUBJECTS = {"json_schema": "the JSON schema", "regex": "the regex", "choice": "the choice", "grammar": "the grammar"}


def subject_of(sampling: SamplingParams) -> str:
    """What an error is to blame."""
    return _SUBJECTS[sampling.constraints[0]] if sampling.constraints else "the JSON schema of the tools"


def unpack_bitmask(bits: bytes, vocab_size: int) -> NDArray[np.bool_]:
    return np.unpackbits(np.frombuffer(bits, np.uint8), count=vocab_size, bitorder="little").view(np.bool_)


class Grammar:
    def __init__(self, matcher: LLMatcher, vocab_size: int, subject: str = "the JSON schema") -> None:
        self._subject = subject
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
                f"{self._subject} cannot be followed: {self._matcher.get_error().splitlines()[0]}"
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

    def build(self, sampling: SamplingParams, frame: Frame | None = None) -> Grammar:
        subject = subject_of(sampling)
        try:
            grammar = _framed(sampling, frame) if frame else _answer(sampling)
        except ValueError as error:
            raise InvalidRequestError(f"{subject} cannot be followed: {first_line(error)}") from None
        return Grammar(LLMatcher(self.tokenizer, grammar, log_level=0), self._vocab_size, subject)


def _answer(sampling: SamplingParams) -> str:
    if sampling.json_schema is not None:
        return schema_grammar(sampling.json_schema, sampling.strict)
    if sampling.regex is not None:
        return grammar_from("regex", sampling.regex)
    if sampling.grammar is not None:
        return grammar_from("grammar", sampling.grammar)
    return grammar_from("choice", json.dumps(list(sampling.choice)))


def _framed(sampling: SamplingParams, frame: Frame) -> str:
    named = {f"schema{index}": schema_grammar(each.text, each.strict) for index, each in enumerate(frame.schemas)}
    if sampling.constraints:
        named["answer"] = _answer(sampling)
    # llguidance gives Lark as it is, and anything else as a list of one grammar.
    parts = [
        (json.loads(text)["grammars"][0] if text.startswith("{") else {"lark_grammar": text}) | {"name": name}
        for name, text in named.items()
    ]
    return json.dumps({"grammars": [{"lark_grammar": frame.lark}, *parts]})
