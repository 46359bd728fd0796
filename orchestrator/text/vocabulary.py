"""Between text and token ids."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from draftwire.chat.chat_template import ChatTemplates
from draftwire.chat.forms import Parsers
from draftwire.chat.habits import find_habits
from draftwire.chat.renderer import ChatRenderer
from draftwire.errors import ContextLengthError
from draftwire.generation import Chat, Infill, Prompt
from draftwire.images.spans import ImageSpan
from draftwire.info import TokenizerBundle
from draftwire.json_limits import require_bounded
from draftwire.limits import MAX_CHARACTERS_PER_TOKEN, MAX_CHAT_DEPTH, MAX_CHAT_VALUES, MAX_VOCABULARY
from draftwire.spelling import is_byte_level, piece_bytes
from draftwire.text_encoder import TextEncoder
from orchestrator.text.infill.encoder import InfillEncoder

_PIECE = 1 << 16  # characters
_CUT_TOKENS = 64  # the most that cutting a text in two can add


@dataclass(frozen=True)
class EncodedPrompt:
    tokens: list[int]
    images: tuple[ImageSpan, ...] = ()

    def __len__(self) -> int:
        return len(self.tokens)


class Vocabulary:
    def __init__(
        self,
        bundle: TokenizerBundle,
        chat_template: str | None = None,
        parsers: Parsers | None = None,
        template_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        self.bundle = bundle
        self._template_kwargs = template_kwargs or {}  # for a chat that does not set them
        self._encoder = TextEncoder(bundle.tokenizer_json)
        self.tokenizer, self.specials = self._encoder.tokenizer, self._encoder.specials
        sources = bundle.chat_templates if chat_template is None else {"default": chat_template}
        self.templates = ChatTemplates(sources, bundle.special_tokens)
        habits, parsers = find_habits(self.templates), parsers or Parsers()
        self.reasoning_forms = parsers.reasoning_forms(habits.evidence)
        self.call_forms = parsers.call_forms(habits.evidence)
        self._renderer = ChatRenderer(self.templates, habits, self.call_forms[0], self.specials, bundle.image_marker)
        self._added = self.tokenizer.get_added_tokens_decoder()
        # Some tokenizers add runs of whitespace too, which are text like any other.
        self.added_tokens = {token.content: index for index, token in self._added.items() if token.content.strip()}
        self._byte_level = is_byte_level(bundle.tokenizer_json)

    @cached_property
    def infill(self) -> InfillEncoder:
        """Built at first use, since it holds a second tokenizer. It refuses a model that cannot fill in."""
        return InfillEncoder(self._encoder)

    def require_plausible(self, prompt: Prompt, context: int) -> None:
        """The checks that cost nothing. `context` is the most tokens that could be of use."""
        if isinstance(prompt, Chat):
            given = [prompt.messages, prompt.template_kwargs, list(map(vars, prompt.tools))]
            require_bounded(given, "the chat", MAX_CHAT_DEPTH, MAX_CHAT_VALUES)
        elif isinstance(prompt, Infill):
            self.require_plausible(_all_text(prompt), context)
        elif isinstance(prompt, str) and len(prompt) > MAX_CHARACTERS_PER_TOKEN * context:
            raise ContextLengthError.of(context, f"the prompt has {len(prompt)} characters, far more than fit")

    def encode(self, prompt: Prompt, context: int, add_special_tokens: bool | None = None) -> list[int]:
        """By default the tokenizer adds its special tokens to text, and leaves those of a chat to the template."""
        if isinstance(prompt, Chat):
            return self.encode_chat(prompt, context, add_special_tokens).tokens
        self.require_plausible(prompt, context)
        if isinstance(prompt, Infill):
            return self.encode_infill(prompt, context, add_special_tokens)
        if isinstance(prompt, str):
            self._require_hope_of_fitting(prompt, context)
            return self._encoder.encode(prompt, add_special_tokens is not False) if prompt else []
        return list(prompt)

    def encode_chat(self, chat: Chat, context: int, add_special_tokens: bool | None = None) -> EncodedPrompt:
        """Its images must have been measured."""
        self.require_plausible(chat, context)
        chat = replace(chat, template_kwargs={**self._template_kwargs, **chat.template_kwargs})
        rendered = self._renderer.render(chat)
        text = self.specials.reveal("".join(rendered.texts))
        self.require_plausible(text, context)
        self._require_hope_of_fitting(text, context)
        if (placeholders := sum(span.length for span in rendered.spans)) > context:
            raise ContextLengthError.of(context, f"the images alone take {placeholders} tokens")
        tokens = self._encoder.encode_chat(rendered.texts[0], bool(add_special_tokens))
        tokens, spans = self._encoder.with_one_bos(tokens, self.bundle.chat_bos_token_id), []
        for span, following in zip(rendered.spans, rendered.texts[1:], strict=True):
            spans.append(replace(span, start=len(tokens)))
            tokens += [self.bundle.image_token_id] * span.length + self._encoder.encode_chat(following)
        return EncodedPrompt(tokens, tuple(spans))

    def encode_infill(
        self, infill: Infill, context: int, add_special_tokens: bool | None, most: int | None = None
    ) -> list[int]:
        """With `most`, it is cut to that many tokens."""
        self._require_hope_of_fitting(_all_text(infill), context)
        return self.infill.encode(infill, most, add_special_tokens is not False)

    def encode_prediction(self, text: str, context: int) -> list[int]:
        """As much of it as an output could repeat."""
        tokens: list[int] = []
        for start in range(0, len(text), _PIECE):
            if len(tokens) < context:
                tokens += self._encoder.encode(text[start : start + _PIECE])
        return tokens[:context]

    def encode_bad_words(self, words: Iterable[str]) -> tuple[tuple[int, ...], ...]:
        """Each as it begins a line, and as it follows a space. One that is all white space stays as it is."""
        spellings = []
        for word in words:
            bare = word.lstrip()
            spellings += [bare, f" {bare}"] if bare else [word]
        return tuple(sorted({tuple(self._encoder.encode(text)) for text in spellings}))

    def decode(self, tokens: Sequence[int]) -> str:
        """With special tokens. An id that the tokenizer lacks, such as one of a padded vocabulary, has no text."""
        known = [token for token in tokens if 0 <= token < MAX_VOCABULARY]
        return str(self.tokenizer.decode_batch([known], skip_special_tokens=False)[0])

    def token_bytes(self, token: int) -> bytes:
        """One token's text, which may be part of a character."""
        piece: str = self.tokenizer.id_to_token(token) or ""
        return piece.encode() if token in self._added else piece_bytes(piece, self._byte_level)

    def _require_hope_of_fitting(self, text: str, context: int) -> None:
        """Tokenizing takes a hundred times the text's memory, so a long one is first counted piece by piece."""
        if len(text) <= max(context, _PIECE):
            return
        tokens = 0
        for start in range(0, len(text), _PIECE):
            tokens += len(self._encoder.encode(text[start : start + _PIECE])) - _CUT_TOKENS
            if tokens > context:
                raise ContextLengthError.of(context, "the prompt has more tokens than fit")


def _all_text(infill: Infill) -> str:
    return "".join([infill.prefix, infill.suffix, *(file.name + file.text for file in infill.files)])
