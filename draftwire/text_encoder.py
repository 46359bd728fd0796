"""From text to token ids, for serving and for training alike."""

import json
from collections.abc import Collection
from functools import cached_property
from itertools import takewhile
from typing import Any

from tokenizers import AddedToken, Tokenizer

from draftwire.errors import InvalidRequestError
from draftwire.special_tokens import SpecialTokens


class TextEncoder:
    def __init__(self, tokenizer_json: str) -> None:
        self._tokenizer_json = tokenizer_json
        self.tokenizer = _load(tokenizer_json)
        added = self.tokenizer.get_added_tokens_decoder()
        self.specials = SpecialTokens({index: token for index, token in added.items() if token.special})

    def encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        """A special token's spelling is that token."""
        return _encode(self.tokenizer, text, add_special_tokens)

    def encode_chat(self, rendered: str, add_special_tokens: bool = False) -> list[int]:
        """What a template made of values that `specials` had hidden. Only the template's own tokens are special."""
        if not self.specials.hides_any(rendered) and not self._normalizes_into_special(rendered):
            return self.encode(rendered, add_special_tokens)
        tokenizer, real_ids = self._aliased
        aliased = _encode(tokenizer, self.specials.with_aliases(rendered), add_special_tokens)
        return [real_ids.get(token, token) for token in aliased]

    def with_one_bos(self, tokens: list[int], bos: int | None) -> list[int]:
        """The template may have written it, perhaps after a stray newline, and the tokenizer may have added another."""
        if bos is None:
            return tokens
        start = 0
        for index, token in enumerate(tokens):
            if token == bos:
                start = index + 1
            elif self.tokenizer.decode([token], skip_special_tokens=False).strip():
                break
        return [bos, *tokens[start:]]

    def _normalizes_into_special(self, text: str) -> bool:
        """Some tokenizers look for a special token only after folding case or width."""
        normalizer, specials = self.tokenizer.normalizer, self.specials
        if not normalizer or not any(token.normalized for token in specials.tokens.values()):
            return False
        return specials.count(normalizer.normalize_str(text.encode(errors="replace").decode())) > specials.count(text)

    @cached_property
    def _aliased(self) -> tuple[Tokenizer, dict[int, int]]:
        """A tokenizer that knows the special tokens only by names that no client can guess, and their real ids."""
        tokenizer, specials = _load(self._tokenizer_json), self.specials
        tokenizer.encode_special_tokens = True
        tokenizer.add_tokens([
            AddedToken(specials.alias(index), lstrip=token.lstrip, rstrip=token.rstrip, normalized=False)
            for index, token in specials.tokens.items()
        ])  # fmt: skip
        return tokenizer, {_encode(tokenizer, specials.alias(index))[0]: index for index in specials.tokens}


class PlainEncoder:
    """For the pieces of a prompt that is put together from ids. It writes no special token, and none of `markers`."""

    def __init__(self, encoder: TextEncoder, markers: Collection[str]) -> None:
        spec = json.loads(encoder.tokenizer.to_str(), object_hook=_without_leading_space)
        for token in spec["added_tokens"]:
            token["special"] |= token["content"] in markers  # Qwen's and DeepSeek's are not special
        self._tokenizer = _load(json.dumps(spec))
        self._tokenizer.encode_special_tokens = True

        word = encoder.encode("a")
        # What the model's own tokenizer puts before a text: tokens such as a BOS, and SentencePiece's space.
        self.opening = list(takewhile(lambda token: token != word[0], encoder.encode("a", add_special_tokens=True)))
        self.leading_space = "" if self.encode("a") == word else " "

    def encode(self, text: str) -> list[int]:
        return _encode(self._tokenizer, text)


def _without_leading_space(part: dict[str, Any]) -> dict[str, Any]:
    """For each object in a tokenizer's JSON."""
    if part.get("type") == "Prepend":
        return {"type": "Sequence", "normalizers": []}
    if part.get("type") == "Metaspace":
        return part | {"prepend_scheme": "never"}
    return part


def _load(tokenizer_json: str) -> Tokenizer:
    tokenizer = Tokenizer.from_str(tokenizer_json)
    # Its cache would grow to 10,000 words, and to a tokenizer that does not split at spaces a word is a whole prompt.
    if resize_cache := getattr(tokenizer.model, "_resize_cache", None):
        resize_cache(512)
    return tokenizer


def _encode(tokenizer: Tokenizer, text: str, add_special_tokens: bool = False) -> list[int]:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InvalidRequestError("the prompt is not valid Unicode: it has a lone surrogate") from None
    # The batch form releases the GIL.
    return list(tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids)
