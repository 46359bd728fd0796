"""The generate and chat commands."""

import sys
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from rich.console import Console

from draftwire.client import Chat, Chunk, Client
from draftwire.errors import InvalidRequestError, require
from draftwire.generation import Prompt, text_of
from draftwire.process.escaping import as_prose, one_line
from orchestrator.cli.options import OutputFlags

_DRAFTED = "\x1b[36m{}\x1b[0m"
_THINKING = "\x1b[2m{}\x1b[0m"


def generate(client: Client, text: str, raw: bool, flags: OutputFlags) -> None:
    info = client.info()
    # Until a target has answered there is no template to see; the request then gets the server's own explanation.
    as_chat = not raw and (info.has_chat_template or not info.model.name)
    require(as_chat or not flags.system, "--system needs a chat template, and cannot be used with --raw")
    _answer(client, Chat([*_system(flags), {"role": "user", "content": text}]) if as_chat else text, flags)


def chat(client: Client, flags: OutputFlags) -> None:
    info = client.info()
    require(
        info.has_chat_template or not info.model.name, f"{info.model.name} has no chat template; see --chat-template"
    )
    if interactive := sys.stdin.isatty():
        with suppress(ImportError):
            import readline  # noqa: F401  (gives input() its line editing)
        print(f"Chatting with {one_line(info.model.name)}. /clear starts over, and /exit or Ctrl-D leaves.")
    messages = _system(flags)
    while True:
        try:
            line = input("\n> " if interactive else "").strip()
        except EOFError:
            return
        if line in ("/exit", "/quit"):
            return
        if line == "/clear":
            messages = _system(flags)
        elif line:
            asked = [*messages, {"role": "user", "content": line}]
            try:
                messages = [*asked, {"role": "assistant", "content": _answer(client, Chat(asked), flags)}]
            except (InvalidRequestError, KeyboardInterrupt) as error:
                if not interactive:
                    raise
                print(
                    f"error: {one_line(str(error))}" if str(error) else "\n(stopped; that turn is forgotten)",
                    file=sys.stderr,
                )


def _system(flags: OutputFlags) -> list[dict[str, str]]:
    return [{"role": "system", "content": flags.system}] if flags.system else []


def _answer(client: Client, prompt: Prompt, flags: OutputFlags) -> str:
    options: dict[str, Any] = {"max_tokens": flags.max_tokens, "stop": flags.stop, "ignore_eos": flags.ignore_eos}
    return _show(client.generate(prompt, **options, **flags.sampling.options()))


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
