"""Splitting an output into reasoning, content and calls, in time that is linear in its length."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby, pairwise
from typing import Literal

from draftwire.chat.patterns import CallForm, ReasoningForm, split
from draftwire.generation import Part, Tool
from orchestrator.text.parsing.calls import CallReader
from orchestrator.text.parsing.markers import Markers
from orchestrator.text.parsing.source import MismatchError, Reading, Source

Thinking = Literal["possible", "begun", "over"]  # at the end of the prompt


@dataclass(frozen=True)
class Syntax:
    """What one request's output may hold. The default is content alone."""

    reasoning: ReasoningForm | None = None
    thinking: Thinking = "possible"
    forms: Sequence[CallForm] = ()
    tools: Sequence[Tool] = ()
    forced: bool = False
    most_calls: float = float("inf")
    preface: str = ""  # dropped from the start of the output

    @property
    def patterns(self) -> list[str]:
        of_calls = [pattern for form in self.forms for pattern in form.patterns]
        return [*of_calls, *self.reasoning.patterns] if self.reasoning else of_calls


class Parser:
    """What only looked like a call or a thought is content. The whitespace around either is dropped."""

    def __init__(self, syntax: Syntax, markers: Markers) -> None:
        self.thinking = syntax.thinking == "begun"
        self._syntax = syntax
        self._source = Source(markers)
        self._parts: list[Part] = []
        self._calls = CallReader(self._source, syntax.tools, syntax.most_calls, self._parts.append)
        self._answering = False  # there has been content or a call
        self._trimming = False  # a thought or a header has just ended
        beginnings = [form.open + form.call for form in syntax.forms if not form.bare]
        if any(pattern.startswith("{name}") for pattern in beginnings):
            beginnings += [tool.name for tool in syntax.tools]
        if syntax.reasoning and syntax.reasoning.headers:
            beginnings += syntax.reasoning.patterns
        self._initials = {markers.mark(pattern).lstrip()[0] for pattern in beginnings}
        self._reading = self._read()

    def push(self, text: str, last: bool = False) -> list[Part]:
        self._source.characters += text
        self._source.ended = last
        next(self._reading, None)
        parts = joined(self._parts) if len(self._parts) > 1 else self._parts[:]
        self._parts.clear()
        return parts

    def _read(self) -> Reading[None]:
        source, syntax = self._source, self._syntax
        if syntax.preface:
            self._answering = yield from source.exact(syntax.preface)
        if syntax.reasoning and self.thinking:
            yield from self._pattern(syntax.reasoning.open)  # some models open it again
            yield from self._read_thought(syntax.reasoning)
        while syntax.forms or self._initials or (syntax.reasoning and not self._answering):
            space = yield from source.skip_space()
            character = yield from source.peek()
            if not character:
                self._content("" if self._calls.count or self._trimming else space)
                break
            text = (
                yield from self._read_markup() if character in self._initials or not self._answering else source.take()
            )
            if text:
                self._content((_indent(space) if self._trimming else space) + text)
                while (yield from source.exact(" ")):  # only a new line waits to see whether a call follows
                    self._content(" ")
        while (yield from source.peek()):
            start, source.position = source.position, len(source.characters)
            self._content(source.since(start))
        if syntax.forced and self._answering and not self._calls.count and len(syntax.tools) == 1:
            self._calls.begin(syntax.tools[0].name)  # cut off before its name, which is no secret

    def _read_markup(self) -> Reading[str]:
        """Whatever begins here. If it is nothing after all, its text, which is then not looked at again."""
        source, syntax, reasoning = self._source, self._syntax, self._syntax.reasoning
        start, furthest = source.position, source.position + 1
        for form in syntax.forms:
            if form.bare and self._answering:
                continue
            if (yield from self._calls.read(form)):
                self._answering, self._trimming = True, False
                return ""
            furthest, source.position = max(furthest, source.position), start
        if reasoning:
            may_think = reasoning.headers or (syntax.thinking == "possible" and not self._answering)
            if may_think and (yield from self._pattern(reasoning.open)):
                yield from self._read_thought(reasoning)
                return ""
            for header in reasoning.headers:
                if (yield from self._pattern(header)):
                    self._trimming = not self._answering
                    return ""
        source.position = furthest
        return source.since(start)

    def _read_thought(self, form: ReasoningForm) -> Reading[None]:
        source, self.thinking, space = self._source, True, ""
        yield from source.skip_space()
        while (yield from source.peek()) and not (yield from source.exact(source.mark(form.close))):
            self._parts.append(Part("reasoning", source.spell(space + (yield from source.take()))))
            space = yield from source.skip_space()
        self.thinking, self._trimming = False, not self._answering

    def _pattern(self, pattern: str) -> Reading[bool]:
        source, start, pieces = self._source, self._source.position, split(pattern)
        with suppress(MismatchError):
            for (literal, _), (following, _) in pairwise(pieces):
                yield from source.expect(literal)
                yield from source.up_to(following)
            yield from source.expect(pieces[-1][0])
            return True
        source.position = start
        return False

    def _content(self, text: str) -> None:
        if text:
            self._answering, self._trimming = True, False
        if text and not self._syntax.forced:  # what is not a call there is the stump of one
            self._parts.append(Part("content", self._source.spell(text)))


def joined(parts: Iterable[Part]) -> list[Part]:
    """With each run of one kind as one part."""
    runs = groupby(parts, lambda part: (part.kind, part.call_id))
    return [Part(kind, "".join(part.text for part in run), call_id) for (kind, call_id), run in runs]


def _indent(space: str) -> str:
    """That of a new line belongs to the answer, which may be code."""
    return space.rpartition("\n")[2] if "\n" in space else ""
