"""Between text and token ids."""

import json
import re
import secrets
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

from tokenizers import AddedToken, Tokenizer

from draftwire.errors import InvalidRequestError, require
from draftwire.generation import Chat, Prompt
from draftwire.info import TokenizerBundle
from draftwire.limits import MAX_CHARACTERS_PER_TOKEN
from orchestrator.text.chat_template import ChatTemplates

# Byte-level vocabularies spell the printable bytes as themselves, and the others as the characters from U+0100 up.
_PRINTABLE = [byte for byte in range(256) if chr(byte).isprintable() and byte != 32]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + index): byte for index, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}


class Vocabulary:
    def __init__(self, bundle: TokenizerBundle, chat_template: str | None = None) -> None:
        self.bundle = bundle
        self.tokenizer = _load(bundle)
        sources = bundle.chat_templates if chat_template is None else {"default": chat_template}
        self.templates = ChatTemplates(sources, bundle.special_tokens)
        self._added = self.tokenizer.get_added_tokens_decoder()
        self._special_ids = {token.content: index for index, token in self._added.items() if token.special}
        longest_first = sorted(self._special_ids, key=len, reverse=True)
        self._special = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        self._secret = secrets.token_hex(12)
        self._byte_level = "ByteLevel" in json.dumps(json.loads(bundle.tokenizer_json).get("decoder"))

    def encode(self, prompt: Prompt, context: int) -> list[int]:
        """`context` is the most tokens that could be of use."""
        if isinstance(prompt, Chat):
            return self._encode_chat(prompt, context)
        if isinstance(prompt, str):
            _require_plausible_length(prompt, context)
            return _encode(self.tokenizer, prompt, add_special_tokens=True) if prompt else []
        return list(prompt)

    def token_bytes(self, token: int) -> bytes:
        """One token's text, which may be part of a character."""
        piece: str = self.tokenizer.id_to_token(token) or ""
        if token in self._added:
            return piece.encode()
        if self._byte_level and all(character in _BYTE_OF for character in piece):
            return bytes(_BYTE_OF[character] for character in piece)
        if byte := re.fullmatch("<0x([0-9A-F]{2})>", piece):
            return bytes.fromhex(byte[1])
        return piece.replace("▁", " ").encode()

    def _encode_chat(self, chat: Chat, context: int) -> list[int]:
        """Only the template may write special tokens. Their spelling in a message stays text."""

        def hide(text: str) -> str:
            return self._special.sub(lambda match: f"{self._secret}t{self._special_ids[match[0]]}_", text)

        rendered = self.templates.render(Chat(_map_strings(chat.messages, hide), chat.template_kwargs))
        _require_plausible_length(rendered, context)
        if self._secret not in rendered:
            return _encode(self.tokenizer, rendered)
        rendered = self._special.sub(lambda match: self._alias(self._special_ids[match[0]]), rendered)
        rendered = re.sub(rf"{self._secret}t(\d+)_", lambda match: self._added[int(match[1])].content, rendered)
        tokenizer, real_ids = self._aliased
        return [real_ids.get(token, token) for token in _encode(tokenizer, rendered)]

    def _alias(self, token: int) -> str:
        return f"{self._secret}s{token}_"

    @cached_property
    def _aliased(self) -> tuple[Tokenizer, dict[int, int]]:
        """A tokenizer that knows the special tokens only by names that no client can guess, and their real ids."""
        tokenizer = _load(self.bundle)
        tokenizer.encode_special_tokens = True
        specials = {index: self._added[index] for index in self._special_ids.values()}
        tokenizer.add_tokens([
            AddedToken(self._alias(index), lstrip=token.lstrip, rstrip=token.rstrip, normalized=False)
            for index, token in specials.items()
        ])  # fmt: skip
        return tokenizer, {_encode(tokenizer, self._alias(index))[0]: index for index in specials}


def _load(bundle: TokenizerBundle) -> Tokenizer:
    tokenizer = Tokenizer.from_str(bundle.tokenizer_json)
    # Its cache would grow to 10,000 words, and to a tokenizer that does not split at spaces a word is a whole prompt.
    if resize_cache := getattr(tokenizer.model, "_resize_cache", None):
        resize_cache(512)
    return tokenizer


def _require_plausible_length(text: str, context: int) -> None:
    """Tokenizing takes a hundred times the text's memory, so what cannot fit is refused before that."""
    require(
        len(text) <= MAX_CHARACTERS_PER_TOKEN * context,
        f"the prompt has {len(text)} characters, far more than fit the context of {context} tokens",
    )


def _encode(tokenizer: Tokenizer, text: str, add_special_tokens: bool = False) -> list[int]:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InvalidRequestError("the prompt is not valid Unicode: it has a lone surrogate") from None
    # The batch form releases the GIL.
    return list(tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids)


def _map_strings(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return change(value)
    if isinstance(value, Mapping):
        return {_map_strings(key, change): _map_strings(item, change) for key, item in value.items()}
    return [_map_strings(item, change) for item in value] if isinstance(value, list | tuple) else value
