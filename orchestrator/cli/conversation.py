"""The generate and chat commands."""

import re
import sys
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from rich.console import Console

from draftwire.client import Chat, Chunk, Client, Image
from draftwire.errors import DraftwireError, InvalidRequestError, require
from draftwire.generation import Prompt, text_of
from draftwire.limits import MAX_TREE_NODES
from draftwire.process.escaping import as_prose, one_line
from orchestrator.cli.options import OutputFlags

_DRAFTED = "\x1b[36m{}\x1b[0m"
_THINKING = "\x1b[2m{}\x1b[0m"
_COMMANDS = {
    "/help": "Show this",
    "/clear": "Start the conversation over",
    "/system": "Set the system message, or remove it with none. Alone, show it",
    "/drafting": "Set it to off, to auto, or to a number of tokens a round",
    "/exit": "Leave, as do /quit and Ctrl-D",
}
_KEYS = {
    "Alt-Enter": "Break the line. A paste is one message, however many lines it has",
    "Up, Ctrl-R": "Recall or search earlier messages",
    "Ctrl-C": "Stop an answer, or drop what has been typed",
}


def read_images(paths: Iterable[Path]) -> list[Image]:
    """They are checked here, before a model is loaded for nothing."""
    images = []
    for path in paths:
        from draftwire.images.files import upright_size  # only images need Pillow

        images.append(Image.from_file(path))
        upright_size(images[-1].data, str(path))
    return images


def generate(
    client: Client, text: str, raw: bool, flags: OutputFlags, images: Sequence[Image] = (), **fields: Any
) -> None:
    """`fields` are further ones for the request."""
    info = client.info().for_model(fields.get("model"))
    # Until a target has answered there is no template to see; the request then gets the server's own explanation.
    as_chat = not raw and (info.has_chat_template or not info.model.name)
    require(as_chat or not flags.system, "--system needs a chat template, and cannot be used with --raw")
    require(as_chat or not images, "--image needs a chat template, and cannot be used with --raw")
    question = {"role": "user", "content": [*images, text] if images else text}
    _answer(client, Chat([*_system(flags.system), question]) if as_chat else text, flags, fields)


def chat(client: Client, flags: OutputFlags, history: str | None = "none", **fields: Any) -> None:
    info = client.info().for_model(fields.get("model"))
    require(
        info.has_chat_template or not info.model.name, f"{info.model.name} has no chat template; see --chat-template"
    )
    interactive, read = sys.stdin.isatty(), input
    if interactive:
        from orchestrator.cli.line_editor import line_editor

        read = line_editor(history, [*_COMMANDS, "/quit"])  # type: ignore[assignment]
        print(f"Chatting with {one_line(info.model.name)}. /help lists the commands, and Ctrl-D leaves.\n")
    conversation = _Conversation(client, flags, fields)
    with suppress(EOFError):
        while True:
            line = read().strip()
            try:
                conversation.take(line, interactive)
            except (DraftwireError, KeyboardInterrupt) as error:
                if not interactive:
                    raise
                problem = f"error: {one_line(str(error))}" if str(error) else "\n(stopped; that turn is forgotten)"
                print(problem, file=sys.stderr)
            if interactive and line:
                print()


class _Conversation:
    def __init__(self, client: Client, flags: OutputFlags, fields: dict[str, Any]) -> None:
        self._client = client
        self._flags = flags
        self._fields = fields
        self._system = flags.system
        self._turns: list[dict[str, str]] = []

    def take(self, line: str, interactive: bool) -> None:
        match line.split():
            case []:
                pass
            case ["/exit" | "/quit"]:
                raise EOFError
            case ["/help" | "/?"]:
                print("\n".join(f"{name:<12}{meaning}" for name, meaning in (_COMMANDS | _KEYS).items()))
            case ["/clear"]:
                self._turns = []
            case ["/system"]:
                print(as_prose(self._system or "There is no system message."))
            case ["/system", "none"]:
                self._system = None
            case ["/system", *_]:
                self._system = line.removeprefix("/system").strip()
            case ["/drafting", *words]:
                self._fields["num_speculative_tokens"] = _chain_length(" ".join(words))
            case [word] if interactive and re.fullmatch("/[a-z]+", word):
                raise InvalidRequestError(f"there is no command {word}; /help lists them")
            case _:
                asked = [*self._turns, {"role": "user", "content": line}]
                answer = _answer(self._client, Chat([*_system(self._system), *asked]), self._flags, self._fields)
                self._turns = [*asked, {"role": "assistant", "content": answer}]


def _chain_length(setting: str) -> int | None:
    if setting in ("auto", "on"):
        return None
    is_length = re.fullmatch("[0-9]{1,3}", setting) and int(setting) <= MAX_TREE_NODES
    require(setting == "off" or is_length, f"/drafting takes off, auto, or a number up to {MAX_TREE_NODES}")
    return int(setting) if is_length else 0


def _system(text: str | None) -> list[dict[str, str]]:
    return [{"role": "system", "content": text}] if text else []


def _answer(client: Client, prompt: Prompt, flags: OutputFlags, fields: dict[str, Any]) -> str:
    options: dict[str, Any] = {"max_tokens": flags.max_tokens, "stop": flags.stop, "ignore_eos": flags.ignore_eos}
    return _show(client.generate(prompt, **options, **flags.sampling.options(), **fields))


def _show(chunks: Iterable[Chunk]) -> str:
    """On a terminal, drafted text is in colour and the figures follow. A pipe gets the answer alone."""
    terminal = sys.stdout.isatty()
    coloured = terminal and not Console().no_color
    text, first_at, later_tokens, thinking = "", 0.0, 0, False
    for chunk in chunks:
        later_tokens += len(chunk.token_ids) if first_at else 0
        first_at = first_at or time.perf_counter()
        if thought := as_prose(text_of(chunk.parts, "reasoning")):
            print(
                _THINKING.format(thought) if coloured and sys.stderr.isatty() else thought,
                end="",
                file=sys.stderr,
                flush=True,
            )
        thinking = thinking or bool(thought)
        if thinking and (chunk.text or chunk.finish):
            print("\n", file=sys.stderr)
            thinking = False
        drafted, own = chunk.text[: chunk.drafted_characters], chunk.text[chunk.drafted_characters :]
        if terminal:
            drafted, own = as_prose(drafted), as_prose(own)
        print(_DRAFTED.format(drafted) if coloured and drafted else drafted, own, sep="", end="", flush=True)
        text += chunk.text
    print(flush=True)
    if terminal and (finish := chunk.finish):
        figures = [f"{finish.usage.completion_tokens} tokens"]
        if later_tokens:
            figures.append(f"{later_tokens / (time.perf_counter() - first_at):.1f} tokens a second")
            figures.append(f"{later_tokens / (finish.acceptance.rounds - 1):.2f} tokens a round")
        figures += [f"[cyan]{finish.acceptance.accepted_tokens} drafted[/]", f"seed {finish.seed}"]
        Console(highlight=False).print("\n" + ", ".join(figures), style="dim")
    return text
