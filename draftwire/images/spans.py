"""Where images lie among a prompt's tokens. common.proto and target.proto describe each field."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter

from draftwire.errors import require


@dataclass(frozen=True)
class ImageLayout:
    """What stands for an image in a prompt: a text, a span of so many placeholders, the next text, and so on."""

    texts: tuple[str, ...]
    lengths: tuple[int, ...]
    columns: int = 0


@dataclass(frozen=True)
class ImageSpan:
    start: int
    length: int
    digest: bytes
    offset: int = 0
    columns: int = 0

    @property
    def stop(self) -> int:
        return self.start + self.length


def spans_from(spans: Sequence[ImageSpan], position: int) -> Sequence[ImageSpan]:
    """Those that end after this position."""
    return spans[bisect_right(spans, position, key=attrgetter("stop")) :]


def spans_between(spans: Sequence[ImageSpan], start: int, stop: int) -> Sequence[ImageSpan]:
    """Those that overlap these positions."""
    first = bisect_right(spans, start, key=attrgetter("stop"))
    return spans[first : bisect_right(spans, stop - 1, key=attrgetter("start"))]


def text_around(tokens: Sequence[int], spans: Sequence[ImageSpan]) -> list[int]:
    """The tokens without the images, and without the marks between the tiles of one."""
    text: list[int] = []
    position = 0
    for span in spans:
        if not span.offset:
            text += tokens[position : span.start]
        position = span.stop
    return [*text, *tokens[position:]]


def validate_spans(spans: Sequence[ImageSpan], prompt_length: int) -> None:
    end = 0
    for span in spans:
        require(span.start >= end and span.length, "the spans of images must be in order, and must not overlap")
        require(not span.columns or span.length % span.columns == 0, "an image's span must have whole rows")
        require(bool(span.columns) == bool(spans[0].columns), "either all of a prompt's images have rows, or none")
        end = span.stop
    require(end < prompt_length, "a prompt must go on after its last image")
