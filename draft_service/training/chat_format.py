"""From messages to the target's tokens, as serving would have them."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from draftwire.chat.chat_template import ChatTemplates
from draftwire.chat.forms import Parsers
from draftwire.chat.habits import find_habits
from draftwire.chat.renderer import ChatRenderer
from draftwire.errors import ConfigError, InvalidRequestError
from draftwire.generation import Chat, Tool
from draftwire.info import TokenizerBundle
from draftwire.text_encoder import TextEncoder

_TEXTS_ALONE = {"default": r"{{ messages | map(attribute='content') | join('\n\n') }}"}


class ChatFormat:
    """Only the template may write a special token. One that is spelled in a message stays text."""

    def __init__(self, bundle: TokenizerBundle) -> None:
        self._encoder = TextEncoder(bundle.tokenizer_json)
        self.tokenizer = self._encoder.tokenizer
        self._has_template = bool(bundle.chat_templates.get("default"))
        self._bos = bundle.chat_bos_token_id
        templates = ChatTemplates(bundle.chat_templates if self._has_template else _TEXTS_ALONE, bundle.special_tokens)
        habits = find_habits(templates)
        form = Parsers().call_forms(habits.evidence)[0]
        self._renderer = ChatRenderer(templates, habits, form, self._encoder.specials)

    def render(
        self, messages: Sequence[Mapping[str, Any]], tools: list[Any] | None = None, *, to_answer: bool = True
    ) -> str:
        """For `encode`. Without a template, it is the messages' texts."""
        chat = Chat(messages, {"add_generation_prompt": to_answer}, tools=list(_functions(tools or ())))
        try:
            return self._renderer.render(chat).texts[0]
        except InvalidRequestError as error:
            raise ConfigError(str(error)) from None

    def encode(self, rendered: str, *, start: bool = True) -> tuple[int, ...]:
        needs_bos = start and not self._has_template  # a template writes its own
        tokens = self._encoder.encode_chat(rendered, needs_bos)
        return tuple(self._encoder.with_one_bos(tokens, self._bos) if start else tokens)


def _functions(tools: Sequence[Any]) -> Iterator[Tool]:
    """A tool with no name is a hosted one, which serving does not offer to the model either."""
    for tool in tools:
        fields = tool.get("function")
        if isinstance(fields, dict) and isinstance(fields.get("name"), str):
            yield Tool(fields["name"], fields.get("description"), fields.get("parameters"), fields.get("strict"))
