"""The target's images: asking for their files, encoding them between passes, and keeping their embeddings."""

import logging
import time
from collections import Counter, OrderedDict
from dataclasses import dataclass

import torch

from draftwire.engine.backends.torch.transfer import wait_for
from draftwire.engine.models.towers.encoder import Steps
from draftwire.engine.models.towers.tower import Tile, Tower
from draftwire.errors import DraftwireError, InvalidRequestError, first_line
from draftwire.images import files
from draftwire.images.spans import ImageLayout, spans_from
from draftwire.limits import MAX_IMAGE_PIXELS
from draftwire.verification import VerifyReply
from target_service.caller import Caller
from target_service.sequence import TargetSequence
from target_service.table import SequenceTable

log = logging.getLogger(__name__)

_KEPT_BYTES = 256 << 20  # of embeddings
_ASKED_AT_ONCE = 2  # of one caller, so that one image is decoded while another is encoded

_Key = tuple[int, bytes]  # a scope's salt, and an image's digest


def layout_of(tower: Tower, width: int, height: int) -> ImageLayout:
    try:
        if not 0 < width * height <= MAX_IMAGE_PIXELS:
            raise ValueError(f"the limit is {MAX_IMAGE_PIXELS} pixels")
        return tower.layout(width, height)
    except ValueError as error:
        problem = f"this model cannot take an image of {width} by {height} pixels: {first_line(error)}"
        raise InvalidRequestError(problem) from None


def prepare(tower: Tower, data: bytes) -> tuple[bytes, list[Tile]]:
    """An image's digest and its tiles. This is slow, and not for the engine's thread."""
    return files.digest_of(data), tower.tiles(files.decode(data, "an image"))


@dataclass
class _Job:
    key: _Key
    is_asked_for: bool = False
    steps: Steps | None = None  # once its file has come


class ImageEncoder:
    """A sequence holds one image's embeddings at a time, and sits out the passes while it waits for the next.

    All the methods are for the engine's thread.
    """

    def __init__(self, tower: Tower, table: SequenceTable, *, keeps: bool) -> None:
        """With `keeps`, embeddings outlive their sequences, for a prompt whose cached prefix ends too early."""
        self._tower = tower
        self._table = table
        self._room = _KEPT_BYTES * keeps
        self._kept: OrderedDict[_Key, torch.Tensor] = OrderedDict()  # the least recently used first
        self._jobs: dict[TargetSequence, _Job] = {}  # the oldest first

    def supply(self, sequence: TargetSequence, start: int) -> bool:
        """Whether a sequence whose cache has `start` tokens can go on. If not, it is woken when it can."""
        ahead, images = spans_from(sequence.images, start), sequence.image_rows
        if not ahead:
            images.drop()
        elif ahead[0].digest != images.digest:
            key = sequence.salt, ahead[0].digest
            if key not in self._kept:
                images.drop()
                sequence.busy = sequence.awaits_image = True
                self._jobs[sequence] = _Job(key)
                return False
            self._kept.move_to_end(key)
            self._hand_over(sequence, key, self._kept[key])
        return not sequence.ended

    def receive(self, caller: Caller, id: int, digest: bytes, tiles: list[Tile]) -> None:
        for sequence, job in self._jobs.items():
            if (sequence.caller, sequence.id, job.key[1]) == (caller, id, digest) and not job.steps:
                job.steps = self._tower.encode(tiles)

    def has_work(self) -> bool:
        """It first forgets the sequences that have ended, and asks for the files whose turn has come."""
        if not self._jobs:
            return False
        self._jobs = {sequence: job for sequence, job in self._jobs.items() if not sequence.ended}
        asked = Counter(sequence.caller for sequence, job in self._jobs.items() if job.is_asked_for)
        for sequence, job in self._jobs.items():
            if not job.is_asked_for and asked[sequence.caller] < _ASKED_AT_ONCE:
                job.is_asked_for = True
                asked[sequence.caller] += 1
                sequence.caller.send(VerifyReply(wanted_images={sequence.id: job.key[1]}))
        return any(job.steps for job in self._jobs.values())

    @torch.no_grad()
    def work(self, seconds: float) -> int:
        """On the oldest image, for this long or else for one slice. Gives the rows that it has run."""
        sequence, steps = next((sequence, job.steps) for sequence, job in self._jobs.items() if job.steps)
        rows, deadline = 0, time.monotonic() + seconds
        try:
            while not rows or time.monotonic() < deadline:
                rows += next(steps)
                wait_for(self._tower.backend.device)
        except StopIteration as end:
            self._finish(self._jobs[sequence].key, end.value)
        except Exception as error:
            log.exception("an image could not be encoded")
            self._table.fail(sequence, DraftwireError(f"an image could not be encoded: {first_line(error)}"))
        return rows

    def _finish(self, key: _Key, embeddings: torch.Tensor) -> None:
        embeddings = self._kept[key] = embeddings.cpu()  # a device's memory has all been shared out
        excess = sum(each.nbytes for each in self._kept.values()) - self._room
        while excess > 0:
            excess -= self._kept.popitem(last=False)[1].nbytes
        for sequence in [sequence for sequence, job in self._jobs.items() if job.key == key]:
            del self._jobs[sequence]
            sequence.busy = sequence.awaits_image = False
            self._hand_over(sequence, key, embeddings)
        self._table.blocked_until = 0.0

    def _hand_over(self, sequence: TargetSequence, key: _Key, embeddings: torch.Tensor) -> None:
        _, digest = key
        sequence.image_rows.hold(digest, embeddings, is_bidirectional=self._tower.is_bidirectional)
        if max(span.offset + span.length for span in sequence.images if span.digest == digest) != len(embeddings):
            problem = f"an image takes {len(embeddings)} tokens, which is not what its prompt has left for it"
            self._table.fail(sequence, InvalidRequestError(problem))
