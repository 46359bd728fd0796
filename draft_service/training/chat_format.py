"""From messages to the target's tokens, as serving would have them."""

import re
import secrets
from collections.abc import Mapping, Sequence
from typing import Any

from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerFast

from draftwire.errors import ConfigError, first_line
from draftwire.info import TokenizerBundle


class ChatFormat:
    """Only the template may write a special token. One that is spelled in a message stays text."""

    def __init__(self, bundle: TokenizerBundle) -> None:
        self.tokenizer = PreTrainedTokenizerFast(
            tokenizer_object=Tokenizer.from_str(bundle.tokenizer_json), **bundle.special_tokens
        )
        self._templates = bundle.chat_templates
        added = self.tokenizer.backend_tokenizer.get_added_tokens_decoder().values()
        spellings = sorted((token.content for token in added if token.special), key=len, reverse=True)
        self._spelling = re.compile("|".join(map(re.escape, spellings)) or "(?!)")
        self._mark = str(secrets.randbits(96) | 1 << 96)  # digits, which survive a change of case

    def render(
        self, messages: Sequence[Mapping[str, Any]], tools: list[Any] | None = None, *, to_answer: bool = True
    ) -> str:
        """For `encode`. Without a template, it is the messages' texts."""
        hidden = self._hide(list(messages))
        template = (tools and self._templates.get("tool_use")) or self._templates.get("default")
        if not template:
            return "\n\n".join(message["content"] for message in hidden)
        try:
            rendered = self.tokenizer.apply_chat_template(
                hidden, self._hide(tools), chat_template=template, add_generation_prompt=to_answer, tokenize=False
            )
        except Exception as error:  # a template is a program
            raise ConfigError(f"the target's chat template refused the messages: {first_line(error)}") from None
        return str(rendered)

    def encode(self, rendered: str, *, start: bool = True) -> tuple[int, ...]:
        needs_bos = start and not self._templates.get("default")  # a template writes its own
        tokens: list[int] = []
        for index, piece in enumerate(re.split(f"{self._mark}_([0-9a-fA-F]+)_", rendered)):
            if index % 2:
                spelling = bytes.fromhex(piece).decode()
                tokens += self.tokenizer.encode(spelling, add_special_tokens=False, split_special_tokens=True)
            else:
                tokens += self.tokenizer.encode(piece, add_special_tokens=needs_bos and not index)
        return tuple(tokens)

    def _hide(self, value: Any) -> Any:
        """Any JSON value, keys included."""
        if isinstance(value, str):
            return self._spelling.sub(lambda match: f"{self._mark}_{match[0].encode().hex()}_", value)
        if isinstance(value, Mapping):
            return {self._hide(key): self._hide(item) for key, item in value.items()}
        return list(map(self._hide, value)) if isinstance(value, list) else value
