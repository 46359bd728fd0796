"""An output that is still being written, for readers that wait for more of it.

A reader is a generator that yields when it has run out of text. It cannot tell how the text was cut into pieces, so
a streamed reply and a whole one are the same.
"""

from collections.abc import Callable, Generator
from typing import TypeVar

from orchestrator.text.parsing.markers import Markers

T = TypeVar("T")
Reading = Generator[None, None, T]

_LONGEST_SLOT = 256  # characters


class MismatchError(Exception):
    """The text is not what the reader took it for, or it ends too soon."""


class Source:
    """A method that says whether it found something moves on only if it did."""

    def __init__(self, markers: Markers) -> None:
        self.mark, self.spell = markers.mark, markers.spell
        self.characters: list[str] = []
        self.position = 0
        self.ended = False
        self.exhausted = False  # a reader has asked for more than there will ever be

    def peek(self, ahead: int = 0) -> Reading[str]:
        """The next character, or "" at the end."""
        while self.position + ahead >= len(self.characters):
            if self.ended:
                self.exhausted = True
                return ""
            yield
        return self.characters[self.position + ahead]

    def take(self) -> Reading[str]:
        character = yield from self.peek()
        if not character:
            raise MismatchError
        self.position += 1
        return character

    def take_while(self, wanted: Callable[[str], bool]) -> Reading[str]:
        start = self.position
        while (character := (yield from self.peek())) and wanted(character):
            self.position += 1
        return self.since(start)

    def skip_space(self) -> Reading[str]:
        return self.take_while(str.isspace)

    def since(self, start: int) -> str:
        return "".join(self.characters[start : self.position])

    def exact(self, text: str) -> Reading[bool]:
        for index, character in enumerate(text):
            if (yield from self.peek(index)) != character:
                return False
        self.position += len(text)
        return True

    def literal(self, text: str, *, may_stop_short: bool = False) -> Reading[bool]:
        """With `may_stop_short`, the output may end after any of its words."""
        start = self.position
        for index, word in enumerate(self.mark(text).split()):
            yield from self.skip_space()
            if may_stop_short and index and not (yield from self.peek()):
                break
            if not (yield from self.exact(word)):
                self.position = start
                return False
        return True

    def sees(self, text: str) -> Reading[bool]:
        start = self.position
        found = yield from self.literal(text, may_stop_short=True)
        self.position = start
        return found

    def expect(self, text: str) -> Reading[None]:
        if not (yield from self.literal(text)):
            raise MismatchError

    def up_to(self, literal: str) -> Reading[str]:
        """The short text in front of a literal."""
        start, word = self.position, self.mark(literal).split()[0]
        while self.position - start <= _LONGEST_SLOT and (yield from self.peek()):
            if (yield from self.exact(word)):
                self.position -= len(word)
                return self.since(start)
            self.position += 1
        self.position = start
        raise MismatchError
