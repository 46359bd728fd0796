"""A command line in our own flags, from one that may have vLLM's or llama.cpp's."""

import re
from collections import deque
from collections.abc import Iterable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from draftwire.process.commands.foreign.rules import Takes
from draftwire.process.commands.foreign.translation import SWITCH_VALUES, Flag, Translator

_FLAG = re.compile(r"--?[A-Za-z]")


@dataclass(frozen=True)
class CommandLine:
    words: list[str] = field(default_factory=list)  # for typer to read
    typed: dict[str, str] = field(default_factory=dict)  # the flags of ours that it sets, and how each was spelt
    ignored: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)


RUNNING = ContextVar[CommandLine]("command_line")  # that of the command that is running


def read_command_line(words: Sequence[str], parameters: Iterable[Any]) -> CommandLine:
    translator = Translator(parameters)
    flags, arguments = _split(deque(words), translator)
    ours, typed = [], {}
    for option, flag in translator.translate(flags):
        typed[option.opts[0]] = flag.origin
        if not option.is_flag:
            ours.append(f"{option.opts[0]}={flag.text}")
        elif flag.text == "true":
            ours.append(option.opts[0])
        else:
            ours += option.secondary_opts
    return CommandLine([*ours, "--", *arguments], typed, translator.ignored, translator.problems)


def _split(words: deque[str], translator: Translator) -> tuple[list[Flag], list[str]]:
    """Into flags, and the arguments that stand alone."""
    flags, arguments = [], []
    while words:
        word = words.popleft()
        if word == "--":
            break
        if not _FLAG.match(word):
            arguments.append(word)
            continue
        name, equals, text = word.partition("=")
        texts = [text] if equals else _values(words, translator.takes(name), own=translator.is_own(name))
        if not texts:
            translator.problems.append(f"{name}: it needs a value")
        flags += [Flag(name, text, name) for text in texts]
    return flags, [*arguments, *words]


def _values(words: deque[str], takes: Takes | None, *, own: bool) -> list[str]:
    """Takes those of one flag from the front of `words`."""
    if takes in ("nothing", None):
        # Some of llama.cpp's switches may be followed by on, off or auto.
        has_value = words and not own and words[0] in SWITCH_VALUES
        return [words.popleft() if has_value else "true"]
    values: list[str] = []
    # A value of ours may look like a flag, as a stop string can.
    if words and (own or not _FLAG.match(words[0])):
        values.append(words.popleft())
    while takes == "values" and words and not words[0].startswith("-"):
        values.append(words.popleft())
    return values
