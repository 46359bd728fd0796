"""The target's tokens as the drafter's, and the drafter's logits as the target's."""

from collections.abc import Sequence
from itertools import groupby

import numpy as np
from tokenizers import Tokenizer

from draftwire.engine.sampling.host_sampler import Row
from draftwire.spelling import Overlap, Spelling

_STAND_IN = (0,)  # for a token of which the drafter can spell nothing
_LONGEST_TOKEN = 256  # bytes; no more of one is looked at


class _Lexicon:
    """From text to a token. A special token's name is not text, and matches only another special token's."""

    def __init__(self, spelling: Spelling) -> None:
        self.special = {spelling.tokens[token]: token for token in spelling.special_ids}
        # Of two tokens with one text the later wins, since byte fallbacks come first and are never used.
        self.plain = {
            text: token for token, text in enumerate(spelling.tokens) if text and token not in spelling.special_ids
        }

    def longest_start(self, text: bytes) -> bytes:
        """The longest token that the text begins with, or nothing."""
        starts = (text[:end] for end in range(min(len(text), _LONGEST_TOKEN), 0, -1))
        return next((start for start in starts if start in self.plain), b"")


class VocabularyMap:
    def __init__(self, tokenizer_json: str, vocab_size: int, target: Spelling) -> None:
        """The tokenizer and the size are the drafter's."""
        own, theirs = Spelling.read(tokenizer_json, vocab_size), _Lexicon(target)
        self._tokenizer = Tokenizer.from_str(tokenizer_json)
        self._tokenizer.encode_special_tokens = True  # a special token's spelling in a prompt stays text
        self._vocab_size = vocab_size
        self._own = _Lexicon(own)
        self._target = target
        self._nowhere = len(target.tokens)

        # The chance of a token that the target lacks goes to the target's longest token that starts it.
        self._counterparts = np.array([
            theirs.special.get(text, self._nowhere)
            if token in own.special_ids
            else theirs.plain.get(theirs.longest_start(text), self._nowhere)
            for token, text in enumerate(own.tokens)
        ])  # fmt: skip
        shared = len(theirs.plain.keys() & self._own.plain) + len(theirs.special.keys() & self._own.special)
        self.overlap = Overlap(shared, len(theirs.plain) + len(theirs.special))

    def to_own(self, token: int) -> tuple[int, ...]:
        """One of the target's tokens as at least one of the drafter's, whatever is around it."""
        text = self._text(token)[:_LONGEST_TOKEN]
        if token in self._target.special_ids and text in self._own.special:
            return (self._own.special[text],)
        tokens = []
        while text:
            start = self._own.longest_start(text)
            if start:
                tokens.append(self._own.plain[start])
            text = text[max(len(start), 1) :]
        return tuple(tokens) or _STAND_IN

    def each_to_own(self, tokens: Sequence[int]) -> list[int]:
        return [own for token in tokens for own in self.to_own(token)]

    def prompt_to_own(self, prompt: Sequence[int]) -> list[int]:
        """As the drafter's own tokenizer would cut the text, which is how that model knows it best."""
        tokens: list[int] = []
        for is_special, run in groupby(prompt, self._target.special_ids.__contains__):
            together = list(run)
            encoded = [] if is_special else self._encode(b"".join(map(self._text, together)))
            tokens += encoded or self.each_to_own(together)
        bos = self._tokenizer.encode("").ids[:1]
        return tokens if tokens[: len(bos)] == bos else bos + tokens

    def to_target(self, logits: Row) -> Row:
        """From [own vocabulary] to [target's vocabulary]. The sampler then adds the noise of the target's ids."""
        with np.errstate(divide="ignore", invalid="ignore"):
            weights = np.bincount(self._counterparts, np.exp(logits - logits.max()), self._nowhere + 1)
            mapped: Row = np.log(weights[:-1].astype(np.float32)) + logits.max()
        return mapped

    def _text(self, token: int) -> bytes:
        return self._target.tokens[token] if token < self._nowhere else b""

    def _encode(self, text: bytes) -> list[int]:
        """Nothing, unless the bytes are text that the model has ids for."""
        try:
            # The batch form releases the GIL.
            tokens: list[int] = self._tokenizer.encode_batch_fast([text.decode()], add_special_tokens=False)[0].ids
        except UnicodeDecodeError:
            return []
        return tokens if max(tokens, default=0) < self._vocab_size else []
