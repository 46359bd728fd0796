"""From messages to the target's tokens, as serving would have them."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from transformers import PreTrainedTokenizerFast

from draft_service.training.tool_text import PROBE_TOOLS, ToolText
from draftwire.chat_turns import REASONING_KEYS, Message, TurnFitter, reasoning_of
from draftwire.errors import ConfigError, first_line
from draftwire.info import TokenizerBundle
from draftwire.text_encoder import TextEncoder


class ChatFormat:
    """Only the template may write a special token. One that is spelled in a message stays text."""

    def __init__(self, bundle: TokenizerBundle) -> None:
        self._encoder = TextEncoder(bundle.tokenizer_json)
        self.tokenizer = PreTrainedTokenizerFast(tokenizer_object=self._encoder.tokenizer, **bundle.special_tokens)
        self._templates = bundle.chat_templates
        self._bos = bundle.chat_bos_token_id
        self._tool_text = ToolText(self._apply)
        # A template may take other turns when it is given tools, or be another template altogether.
        self._fitters = TurnFitter(self._apply), TurnFitter(partial(self._apply, tools=PROBE_TOOLS))

    def render(
        self, messages: Sequence[Mapping[str, Any]], tools: list[Any] | None = None, *, to_answer: bool = True
    ) -> str:
        """For `encode`. Without a template, it is the messages' texts."""
        specials = self._encoder.specials
        turns = self._tool_text.written_out(list(map(_with_reasoning, messages)), tools)
        hidden = list(map(specials.hide_message, turns))
        return self._apply(self._fitters[bool(tools)].fit(hidden), specials.hide(tools), to_answer)

    def _apply(self, messages: list[Message], tools: list[Any] | None = None, to_answer: bool = True) -> str:
        template = (tools and self._templates.get("tool_use")) or self._templates.get("default")
        if not template:
            return "\n\n".join(message["content"] for message in messages)
        try:
            rendered = self.tokenizer.apply_chat_template(
                messages, tools, chat_template=template, add_generation_prompt=to_answer, tokenize=False
            )
        except Exception as error:  # a template is a program
            raise ConfigError(f"the target's chat template refused the messages: {first_line(error)}") from None
        return str(rendered)

    def encode(self, rendered: str, *, start: bool = True) -> tuple[int, ...]:
        needs_bos = start and not self._templates.get("default")  # a template writes its own
        tokens = self._encoder.encode_chat(rendered, needs_bos)
        return tuple(self._encoder.with_one_bos(tokens, self._bos) if start else tokens)


def _with_reasoning(message: Mapping[str, Any]) -> Message:
    turn = dict(message)
    if reasoning := reasoning_of(turn):
        turn |= dict.fromkeys(REASONING_KEYS, reasoning)
    return turn
