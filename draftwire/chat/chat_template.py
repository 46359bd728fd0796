"""Chat templates, rendered as transformers renders them but without importing it."""

import json
import secrets
from collections.abc import Iterator, Mapping
from datetime import datetime
from pathlib import Path
from typing import Any, ClassVar, NoReturn

import jinja2
from jinja2 import ext, nodes, parser, sandbox

from draftwire.errors import ConfigError, InvalidRequestError, first_line, require
from draftwire.generation import Chat


class _GenerationTag(ext.Extension):
    """{% generation %} marks the assistant's text for training, and means nothing here."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: parser.Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    # Jinja's `map` gives a generator, which llama.cpp's own templates take for a list.
    return json.dumps(list(value) if isinstance(value, Iterator) else value, ensure_ascii=ensure_ascii, **options)


def _compile(source: str) -> jinja2.Template:
    environment = sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[ext.loopcontrols, _GenerationTag]
    )
    environment.filters["tojson"] = _to_json
    environment.globals.update(raise_exception=_refuse, strftime_now=lambda pattern: datetime.now().strftime(pattern))
    try:
        return environment.from_string(source)
    except jinja2.TemplateSyntaxError as error:
        raise ConfigError(f"the chat template is not valid Jinja, at line {error.lineno}: {error.message}") from None


def _with_parts(message: Mapping[str, Any]) -> Mapping[str, Any]:
    content = message.get("content")
    return {**message, "content": [{"type": "text", "text": content}]} if isinstance(content, str) else message


def read_template(option: str) -> str:
    """The text that --chat-template stands for."""
    if "{{" not in option and "{%" not in option:
        try:
            data = Path(option).expanduser().read_bytes()
            option = data.decode(json.detect_encoding(data))
        except (OSError, UnicodeError) as error:
            raise ConfigError(f"cannot read --chat-template {option}: {getattr(error, 'strerror', error)}") from None
    _compile(option)
    return option


class ChatTemplates:
    def __init__(self, sources: Mapping[str, str], special_tokens: Mapping[str, str]) -> None:
        self.source = "\n".join(sources.values())
        self.show_tools = "tools" in self.source
        self._templates = {name: _compile(source) for name, source in sources.items()}
        self._special_tokens = special_tokens
        # A template that was written only for tool use fails without its variables, even on the simplest chat.
        self._needs_tools = self._needs_parts = False
        try:
            self.render(Chat([{"role": "user", "content": "Hello"}]))
        except InvalidRequestError:
            self._needs_tools = True
        # Some templates of models that take images read only lists of parts, and pass over a plain text.
        as_text = {"role": "user", "content": "probe_text"}
        self._needs_parts = not self._shows(as_text) and self._shows(_with_parts(as_text))

    def __bool__(self) -> bool:
        return "default" in self._templates

    def render(self, chat: Chat) -> str:
        require(self, "the model has no chat template: send text, or start the server with --chat-template")
        if chat.continue_final_message:
            return self._render_unfinished(chat)
        tools = chat.template_kwargs.get("tools")
        name = "tool_use" if tools and "tool_use" in self._templates else "default"
        defaults: dict[str, Any] = {"add_generation_prompt": True, "tools": None, "documents": None}
        defaults |= self._special_tokens
        if self._needs_tools:
            defaults |= {"tools": [], "functions": "[]", "datetime": f"{datetime.now():%b %d %Y}"}
        messages = list(map(_with_parts, chat.messages)) if self._needs_parts else chat.messages
        try:
            return self._templates[name].render({**defaults, **chat.template_kwargs, "messages": messages})
        except Exception as error:  # a template is a program, and its input is the client's
            raise InvalidRequestError(f"the chat template refused the messages: {first_line(error)}") from None

    def _shows(self, message: Mapping[str, Any]) -> bool:
        try:
            return "probe_text" in self.render(Chat([message]))
        except InvalidRequestError:
            return False

    def _render_unfinished(self, chat: Chat) -> str:
        """Up to the end of the last message's text, without whatever closes its turn."""
        *earlier, last = chat.messages
        require(isinstance(last.get("content"), str), "continue_final_message needs a last message that is only text")
        end = str(secrets.randbits(96))
        messages = [*earlier, {**last, "content": last["content"] + end}]
        text, found, _ = self.render(
            Chat(messages, {**chat.template_kwargs, "add_generation_prompt": False})
        ).partition(end)
        require(found, "continue_final_message cannot be used, since the chat template leaves out the last message")
        return text
