"""The paged cache, in which each head's keys of a page lie together."""

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray

from draftwire.engine.backends.torch.device_cache import DeviceCache
from draftwire.engine.backends.torch.transfer import upload
from draftwire.engine.backends.triton.launching import launch, padded
from draftwire.engine.models.layers.cache.layout import Layout, Slots
from draftwire.engine.models.layers.cache.plan import PAGE, CachePlan

_MOVED_AT_ONCE = 4096  # elements
_ROTATIONS_AHEAD = 64  # positions


@triton.jit(do_not_specialize=["count", "slots"])  # type: ignore[untyped-decorator]
def _move_slots(
    items: tl.tensor,  # [planes, slots, SIZE]
    moves: tl.tensor,  # [2, count]: the sources, and the destinations
    count: tl.tensor,
    slots: tl.tensor,
    SIZE: tl.constexpr,
    MOVES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A commit only moves nodes back along their path, so no turn overwrites what a later one reads."""
    plane = items + tl.program_id(0).to(tl.int64) * slots * SIZE
    column = tl.arange(0, BLOCK)[None, :]
    for first in range(0, count, MOVES):
        move = first + tl.arange(0, MOVES)[:, None]
        inside = (move < count) & (column < SIZE)
        values = tl.load(plane + tl.load(moves + move, move < count, 0) * SIZE + column, inside)
        tl.debug_barrier()  # one move's destination may be another's source
        tl.store(plane + tl.load(moves + count + move, move < count, 0) * SIZE + column, values, inside)


class TritonCache(DeviceCache):
    """No kernel reads a slot before it is written."""

    def __init__(self, plan: CachePlan, frames: int, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__(plan, frames * PAGE, dtype, device)
        self._ropes = plan.spec.ropes
        self._rotations = np.empty((0, self._ropes.width), np.float32)  # by position, on the host
        self._known_positions = 0

    def copy(self, sources: Slots, destinations: Slots) -> None:
        planes, slots, size = self.items.shape
        if not planes:
            return
        moves = np.array([sources, destinations], np.int64).reshape(2, -1)
        block = padded(size)
        with torch.cuda.device_of(self.items):
            arguments = self.items, upload(torch.from_numpy(moves), self.items.device), moves.shape[1], slots
            launch(_move_slots, (planes,), *arguments, SIZE=size, MOVES=_MOVED_AT_ONCE // block, BLOCK=block)

    def write_rotations(self, layout: Layout, result: NDArray[np.float32]) -> None:
        """Each position's are worked out once, since that takes longer than all the rest of a pass's inputs."""
        if any(span.short_rope or span.coordinates is not None for span in layout.spans):
            result[:] = layout.rotations()
            return
        positions = np.array(layout.positions)
        if (last := int(positions.max())) >= self._known_positions:
            new = range(self._known_positions, last + _ROTATIONS_AHEAD)
            if new.stop > len(self._rotations):
                larger = np.empty((2 * new.stop, result.shape[1]), np.float32)
                larger[: new.start] = self._rotations[: new.start]
                self._rotations = larger
            self._rotations[new.start : new.stop] = self._ropes.rotations(new)
            self._known_positions = new.stop
        self._rotations.take(positions, axis=0, out=result, mode="clip")  # the default mode would copy twice
