"""A function of the operations, recorded as a graph for each bucket of rows.

Nothing else about a pass is frozen in a graph: its lengths, pages, paths and states are read from `Tables`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from draftwire.engine.backends.torch.torch_steps import Recorder, Replay
from draftwire.engine.backends.triton.tables import WAVE, Placement, Tables
from draftwire.engine.backends.triton.triton_cache import TritonCache
from draftwire.engine.backends.triton.triton_ops import TritonOps
from draftwire.engine.models.layers.layout import Layout
from draftwire.engine.models.layers.ops import Function

BUCKETS = (4, 16, 32, 64, 96, 128, 192, 256, 320, 384, WAVE)  # a longer pass hides the cost of launching it

_ROOM_FOR_A_ROW = 1 << 13  # entries of lists, which are the pages of 131,072 tokens


SharedTables = dict[tuple[TritonCache, int], Tables]  # by cache and bucket, for all the graphs of a back end


@dataclass(frozen=True)
class _Recording:
    tables: Tables
    inputs: Sequence[torch.Tensor]
    replay: Replay


class TritonProgram:
    """It takes and gives float32."""

    def __init__(
        self,
        function: Function,
        ops: Callable[[Tables | None], TritonOps],
        recorder: Recorder | None,
        tables: SharedTables,
    ) -> None:
        self._function = function
        self._ops = ops
        self._recorder = recorder
        self._tables = tables
        self._recordings: dict[tuple[TritonCache, int], _Recording] = {}

    def __call__(self, *inputs: torch.Tensor, layout: Layout | None = None) -> Sequence[torch.Tensor]:
        with torch.cuda.device_of(inputs[0]):  # Triton launches on the thread's current device
            if layout:
                return self._run(inputs, layout)
            # What needs no cache is a few launches, which the host makes while the device is still in the graph.
            return self._step(None, _copies(inputs))

    def _run(self, inputs: Sequence[torch.Tensor], layout: Layout) -> Sequence[torch.Tensor]:
        cache, placement = layout.cache, Placement(layout)
        assert isinstance(cache, TritonCache)
        rows, room = len(placement.rows), len(placement.lists)
        bucket = next((each for each in BUCKETS if rows <= each and room <= each * _ROOM_FOR_A_ROW), None)
        if not (self._recorder and bucket):
            tables = Tables(cache, rows, room)
            tables.place(placement)
            return self._step(tables, _copies(inputs))

        if (cache, bucket) not in self._recordings:
            self._recordings[cache, bucket] = self._record(self._recorder, cache, bucket, inputs)
        recording = self._recordings[cache, bucket]
        recording.tables.place(placement)
        for buffer, values in zip(recording.inputs, inputs, strict=True):
            buffer[:rows].copy_(values)
        # The next replay overwrites the outputs, and a drafter keeps its states for longer than that.
        return [output[:rows].clone() for output in recording.replay()]

    def _record(self, recorder: Recorder, cache: TritonCache, rows: int, like: Sequence[torch.Tensor]) -> _Recording:
        """On a pass that is all padding, which may run any number of times without moving a state on."""
        if (cache, rows) not in self._tables:
            self._tables[cache, rows] = Tables(cache, rows, rows * _ROOM_FOR_A_ROW)
        tables = self._tables[cache, rows]
        tables.clear()
        inputs = [each.new_zeros(rows, each.shape[1], dtype=torch.float32) for each in like]
        self._step(tables, inputs)  # compiles and uploads, which a recording must not hold
        return _Recording(tables, inputs, recorder(lambda: self._step(tables, inputs)))

    def _step(self, tables: Tables | None, inputs: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        return [output.float() for output in self._function(self._ops(tables), *inputs)]


def _copies(inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """A view might be aligned otherwise, and so get a kernel that sums in another order."""
    return [each.to(torch.float32, copy=True, memory_format=torch.contiguous_format) for each in inputs]
