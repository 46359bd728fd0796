"""A reply of one choice that is a list of blocks: of thinking, of text, and one for each call."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field

from pydantic_core import from_json

from draftwire.generation import Chunk, Finish, Part, PartKind, Usage
from orchestrator.api.bodies import Json


@dataclass
class Block:
    index: int
    kind: PartKind
    name: str  # of a call's tool
    call_id: str
    id: str = field(default_factory=lambda: secrets.token_hex(12))
    pieces: list[str] = field(default_factory=list)  # of its text, or of a call's arguments

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    def arguments(self, partial_string: bool = False) -> Json:
        """Of a call that is not yet whole, those that are. With `partial_string`, also a text that has only begun."""
        try:
            value = from_json(
                self.text, allow_partial="trailing-strings" if partial_string else True, allow_inf_nan=False
            )
        except ValueError:
            return {}
        return value if isinstance(value, dict) else {}


class BlockReply:
    """A dialect says what each step's events are. The whole reply is made from the same blocks, so the two agree."""

    def __init__(self, reply_id: str) -> None:
        self.id = reply_id
        self.model = ""
        self.blocks: list[Block] = []
        self.usage = Usage()
        self.finish: Finish | None = None
        self._begun = False

    def set_model(self, name: str) -> None:
        self.model = name

    def events(self, chunk: Chunk) -> list[Json]:
        self.usage = chunk.usage
        events = [] if self._begun else self.begin()
        self._begun = True
        for part in chunk.parts:
            events += self._take(part)
        self.finish = chunk.finish
        return events

    def last_events(self) -> list[Json]:
        return self._close_last() + self.end()

    def whole(self, chunks: Sequence[Chunk]) -> Json:
        for chunk in chunks:
            self.events(chunk)
        return self.snapshot()

    def keep_alive(self) -> list[Json]:
        """The events to send while the stream is silent, which may be before its first chunk."""
        raise NotImplementedError

    def snapshot(self) -> Json:
        raise NotImplementedError

    def begin(self) -> list[Json]:
        raise NotImplementedError

    def open(self, block: Block) -> list[Json]:
        raise NotImplementedError

    def extend(self, block: Block, text: str) -> list[Json]:
        raise NotImplementedError

    def close(self, block: Block) -> list[Json]:
        raise NotImplementedError

    def end(self) -> list[Json]:
        raise NotImplementedError

    def _take(self, part: Part) -> list[Json]:
        events = []
        continues = part.kind == "arguments" or (self.blocks and self.blocks[-1].kind == part.kind != "call")
        if not continues:
            events += self._close_last()
            self.blocks.append(
                Block(len(self.blocks), part.kind, part.text if part.kind == "call" else "", part.call_id)
            )
            events += self.open(self.blocks[-1])
        if part.kind != "call":
            self.blocks[-1].pieces.append(part.text)
            events += self.extend(self.blocks[-1], part.text)
        return events

    def _close_last(self) -> list[Json]:
        return self.close(self.blocks[-1]) if self.blocks else []
