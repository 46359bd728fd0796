"""The KV cache, in which each head's keys of a page lie together."""

from collections.abc import Sequence

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray

from draftwire.engine.backends.torch.transfer import upload
from draftwire.engine.backends.triton.launching import launch, padded
from draftwire.engine.models.layers.layout import PAGE, CacheShape, Layout
from draftwire.engine.models.layers.rope import LongRope

_MOVED_AT_ONCE = 4096  # elements
_ROTATIONS_AHEAD = 64  # positions


@triton.jit(do_not_specialize=["count", "slots"])  # type: ignore[untyped-decorator]
def _move_slots(
    items: tl.tensor,  # [heads, slots, SIZE]
    moves: tl.tensor,  # [2, count]: the sources, and the destinations
    count: tl.tensor,
    slots: tl.tensor,
    SIZE: tl.constexpr,
    MOVES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A commit only moves nodes back along their path, so no turn overwrites what a later one reads."""
    head = items + tl.program_id(0).to(tl.int64) * slots * SIZE
    column = tl.arange(0, BLOCK)[None, :]
    for first in range(0, count, MOVES):
        move = first + tl.arange(0, MOVES)[:, None]
        inside = (move < count) & (column < SIZE)
        values = tl.load(head + tl.load(moves + move, move < count, 0) * SIZE + column, inside)
        tl.debug_barrier()  # one move's destination may be another's source
        tl.store(head + tl.load(moves + count + move, move < count, 0) * SIZE + column, values, inside)


class TritonCache:
    def __init__(self, shape: CacheShape, pages: int, dtype: torch.dtype, device: torch.device) -> None:
        self.shape = shape
        size = shape.layers, 2 * shape.kv_heads, pages * PAGE, shape.head_size  # the keys' heads, then the values'
        self.items = torch.empty(size, dtype=dtype, device=device)  # no kernel reads a slot before it is written
        self._rotations = np.empty((0, shape.rotation_width), np.float32)  # by position, on the host
        self._known_positions = 0

    def copy(self, sources: Sequence[int], destinations: Sequence[int]) -> None:
        layers, heads, slots, size = self.items.shape
        if not layers:
            return
        moves = upload(torch.from_numpy(np.array([sources, destinations], np.int64)), self.items.device)
        block = padded(size)
        with torch.cuda.device_of(self.items):
            arguments = self.items, moves, len(sources), slots
            launch(_move_slots, (layers * heads,), *arguments, SIZE=size, MOVES=_MOVED_AT_ONCE // block, BLOCK=block)

    def write_rotations(self, layout: Layout, result: NDArray[np.float32]) -> None:
        """Each position's are worked out once, since that takes longer than all the rest of a pass's inputs."""
        if isinstance(self.shape.rope, LongRope) and any(span.short_rope for span in layout.spans):
            result[:] = self.shape.rotations(layout.positions, layout.spans)
            return
        positions = np.array(layout.positions)
        if (last := int(positions.max())) >= self._known_positions:
            new = range(self._known_positions, last + _ROTATIONS_AHEAD)
            if new.stop > len(self._rotations):
                larger = np.empty((2 * new.stop, result.shape[1]), np.float32)
                larger[: new.start] = self._rotations[: new.start]
                self._rotations = larger
            self._rotations[new.start : new.stop] = self.shape.rotations(new)
            self._known_positions = new.stop
        self._rotations.take(positions, axis=0, out=result, mode="clip")  # the default mode would copy twice
