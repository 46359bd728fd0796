"""Between text and token ids."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from tokenizers import AddedToken, Tokenizer

from draftwire.errors import ContextLengthError, InvalidRequestError
from draftwire.generation import Chat, Prompt
from draftwire.info import TokenizerBundle
from draftwire.json_limits import require_bounded
from draftwire.limits import MAX_CHARACTERS_PER_TOKEN, MAX_CHAT_DEPTH, MAX_CHAT_VALUES, MAX_VOCABULARY
from draftwire.spelling import is_byte_level, piece_bytes
from orchestrator.text.chat.chat_template import ChatTemplates
from orchestrator.text.chat.conversation import described, fitted, with_parsed_arguments
from orchestrator.text.chat.habits import find_habits
from orchestrator.text.chat.special_tokens import SpecialTokens
from orchestrator.text.parsing.forms import Parsers

_PIECE = 1 << 16  # characters
_CUT_TOKENS = 64  # the most that cutting a text in two can add


class Vocabulary:
    def __init__(
        self, bundle: TokenizerBundle, chat_template: str | None = None, parsers: Parsers | None = None
    ) -> None:
        self.bundle = bundle
        self.tokenizer = _load(bundle)
        sources = bundle.chat_templates if chat_template is None else {"default": chat_template}
        self.templates = ChatTemplates(sources, bundle.special_tokens)
        self._habits, parsers = find_habits(self.templates), parsers or Parsers()
        self.reasoning_form = parsers.reasoning_form(self._habits.evidence)
        self.call_forms = parsers.call_forms(self._habits.evidence)
        self._added = self.tokenizer.get_added_tokens_decoder()
        # Some tokenizers add runs of whitespace too, which are text like any other.
        self.added_tokens = {token.content: index for index, token in self._added.items() if token.content.strip()}
        self.specials = SpecialTokens({index: token for index, token in self._added.items() if token.special})
        self._byte_level = is_byte_level(bundle.tokenizer_json)

    def require_plausible(self, prompt: Prompt, context: int) -> None:
        """The checks that cost nothing. `context` is the most tokens that could be of use."""
        if isinstance(prompt, Chat):
            given = [prompt.messages, prompt.template_kwargs, list(map(vars, prompt.tools))]
            require_bounded(given, "the chat", MAX_CHAT_DEPTH, MAX_CHAT_VALUES)
        elif isinstance(prompt, str) and len(prompt) > MAX_CHARACTERS_PER_TOKEN * context:
            raise ContextLengthError.of(context, f"the prompt has {len(prompt)} characters, far more than fit")

    def encode(self, prompt: Prompt, context: int, add_special_tokens: bool | None = None) -> list[int]:
        """By default the tokenizer adds its special tokens to text, and leaves those of a chat to the template."""
        self.require_plausible(prompt, context)
        if isinstance(prompt, Chat):
            return self._encode_chat(prompt, context, bool(add_special_tokens))
        if isinstance(prompt, str):
            self._require_hope_of_fitting(prompt, context)
            return _encode(self.tokenizer, prompt, add_special_tokens is not False) if prompt else []
        return list(prompt)

    def encode_prediction(self, text: str, context: int) -> list[int]:
        """As much of it as an output could repeat."""
        tokens: list[int] = []
        for start in range(0, len(text), _PIECE):
            if len(tokens) < context:
                tokens += _encode(self.tokenizer, text[start : start + _PIECE])
        return tokens[:context]

    def decode(self, tokens: Sequence[int]) -> str:
        """With special tokens. An id that the tokenizer lacks, such as one of a padded vocabulary, has no text."""
        known = [token for token in tokens if 0 <= token < MAX_VOCABULARY]
        return str(self.tokenizer.decode_batch([known], skip_special_tokens=False)[0])

    def token_bytes(self, token: int) -> bytes:
        """One token's text, which may be part of a character."""
        piece: str = self.tokenizer.id_to_token(token) or ""
        return piece.encode() if token in self._added else piece_bytes(piece, self._byte_level)

    def _render(self, chat: Chat) -> str:
        """The prompt, with the client's spellings of special tokens hidden."""
        specials, habits = self.specials, self._habits
        messages = list(map(with_parsed_arguments, chat.messages))
        require_bounded(messages, "the chat", MAX_CHAT_DEPTH, MAX_CHAT_VALUES)
        hidden = replace(chat, messages=list(map(specials.hide_message, messages)))
        variables = specials.hide(chat.template_kwargs)
        if chat.tools:
            variables["tools"] = specials.hide([described(tool, habits) for tool in chat.tools])
        offered = (
            [] if habits.shows_tools else specials.hide([described(tool, habits) for tool in chat.callable_tools()])
        )
        turns = fitted(hidden, offered, habits, self.call_forms[0])
        return self.templates.render(Chat(turns, variables, continue_final_message=chat.continue_final_message))

    def _encode_chat(self, chat: Chat, context: int, add_special_tokens: bool) -> list[int]:
        specials, rendered = self.specials, self._render(chat)
        text = specials.reveal(rendered)
        self.require_plausible(text, context)
        self._require_hope_of_fitting(text, context)
        if not specials.hides_any(rendered) and not self._normalizes_into_special(text):
            return _encode(self.tokenizer, text, add_special_tokens)
        tokenizer, real_ids = self._aliased
        aliased = _encode(tokenizer, specials.with_aliases(rendered), add_special_tokens)
        return [real_ids.get(token, token) for token in aliased]

    def _normalizes_into_special(self, text: str) -> bool:
        """Some tokenizers look for a special token only after folding case or width."""
        normalizer, specials = self.tokenizer.normalizer, self.specials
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
            if tokens > context:
                raise ContextLengthError.of(context, "the prompt has more tokens than fit")

    @cached_property
    def _aliased(self) -> tuple[Tokenizer, dict[int, int]]:
        """A tokenizer that knows the special tokens only by names that no client can guess, and their real ids."""
        tokenizer, specials = _load(self.bundle), self.specials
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
