"""Between text and token ids."""

import json
import re
from functools import cached_property

from tokenizers import AddedToken, Tokenizer

from draftwire.errors import InvalidRequestError, require
from draftwire.generation import Chat, Prompt
from draftwire.info import TokenizerBundle
from draftwire.json_limits import require_bounded
from draftwire.limits import MAX_CHARACTERS_PER_TOKEN, MAX_CHAT_DEPTH, MAX_CHAT_VALUES
from orchestrator.text.chat_template import ChatTemplates
from orchestrator.text.special_tokens import SpecialTokens

_PIECE = 1 << 16  # characters
_CUT_TOKENS = 64  # the most that cutting a text in two can add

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
        self._specials = SpecialTokens({index: token for index, token in self._added.items() if token.special})
        self._byte_level = "ByteLevel" in json.dumps(json.loads(bundle.tokenizer_json).get("decoder"))

    def require_plausible(self, prompt: Prompt, context: int) -> None:
        """The checks that cost nothing. `context` is the most tokens that could be of use."""
        if isinstance(prompt, Chat):
            given = [prompt.messages, prompt.template_kwargs]
            require_bounded(given, "the chat", MAX_CHAT_DEPTH, MAX_CHAT_VALUES)
        elif isinstance(prompt, str):
            require(
                len(prompt) <= MAX_CHARACTERS_PER_TOKEN * context,
                f"the prompt has {len(prompt)} characters, far more than fit the context of {context} tokens",
            )

    def encode(self, prompt: Prompt, context: int) -> list[int]:
        self.require_plausible(prompt, context)
        if isinstance(prompt, Chat):
            return self._encode_chat(prompt, context)
        if isinstance(prompt, str):
            self._require_hope_of_fitting(prompt, context)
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
        specials = self._specials
        messages = [specials.hide_message(message) for message in chat.messages]
        rendered = self.templates.render(Chat(messages, specials.hide(chat.template_kwargs)))
        text = specials.reveal(rendered)
        self.require_plausible(text, context)
        self._require_hope_of_fitting(text, context)
        if not specials.hides_any(rendered) and not self._normalizes_into_special(text):
            return _encode(self.tokenizer, text)
        tokenizer, real_ids = self._aliased
        return [real_ids.get(token, token) for token in _encode(tokenizer, specials.with_aliases(rendered))]

    def _normalizes_into_special(self, text: str) -> bool:
        """Some tokenizers look for a special token only after folding case or width."""
        normalizer, specials = self.tokenizer.normalizer, self._specials
        if not normalizer or not any(token.normalized for token in specials.tokens.values()):
            return False
        return specials.count(normalizer.normalize_str(text.encode(errors="replace").decode())) > specials.count(text)

    def _require_hope_of_fitting(self, text: str, context: int) -> None:
        """Tokenizing takes a hundred times the text's memory, so a long one is first counted piece by piece."""
        if len(text) <= max(context, _PIECE):
            return
        tokens = 0
        for start in range(0, len(text), _PIECE):
            tokens += len(_encode(self.tokenizer, text[start : start + _PIECE])) - _CUT_TOKENS
            require(tokens <= context, f"the prompt has more tokens than fit the context of {context}")

    @cached_property
    def _aliased(self) -> tuple[Tokenizer, dict[int, int]]:
        """A tokenizer that knows the special tokens only by names that no client can guess, and their real ids."""
        tokenizer, specials = _load(self.bundle), self._specials
        tokenizer.encode_special_tokens = True
        tokenizer.add_tokens([
            AddedToken(specials.alias(index), lstrip=token.lstrip, rstrip=token.rstrip, normalized=False)
            for index, token in specials.tokens.items()
        ])  # fmt: skip
        return tokenizer, {_encode(tokenizer, specials.alias(index))[0]: index for index in specials.tokens}


def _load(bundle: TokenizerBundle) -> Tokenizer:
    tokenizer = Tokenizer.from_str(bundle.tokenizer_json)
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
