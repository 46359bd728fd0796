"""A function of the operations, recorded as a graph for each bucket of rows.

Nothing else about a pass is frozen in a graph: its lengths, pages, paths and states are read from `Tables`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from draftwire.engine.backends.torch.torch_steps import Recorder, Replay
from draftwire.engine.backends.triton.placement import Placement
from draftwire.engine.backends.triton.tables import TablePool, Tables
from draftwire.engine.backends.triton.triton_ops import TritonOps
from draftwire.engine.models.layers.cache.layout import Layout
from draftwire.engine.models.layers.ops import Function


@dataclass(frozen=True)
class _Recording:
    inputs: Sequence[torch.Tensor]
    replay: Replay


class TritonProgram:
    """It takes and gives float32."""

    def __init__(
        self, function: Function, ops: Callable[[Tables | None], TritonOps], recorder: Recorder | None, pool: TablePool
    ) -> None:
        self._function = function
        self._ops = ops
        self._recorder = recorder
        self._pool = pool
        self._recordings: dict[Tables, _Recording] = {}

    def __call__(self, *inputs: torch.Tensor, layout: Layout | None = None) -> Sequence[torch.Tensor]:
        with torch.cuda.device_of(inputs[0]):  # Triton launches on the thread's current device
            # What needs no cache is a few launches, which the host makes while the device is still in the graph.
            tables = self._pool.holding(layout) if layout else None
            if not (tables and tables.for_graphs):
                return self._step(tables, _copies(inputs))
            if tables not in self._recordings:
                self._recordings[tables] = self._record(tables, inputs)
            recording, rows = self._recordings[tables], inputs[0].shape[0]
            for buffer, values in zip(recording.inputs, inputs, strict=True):
                buffer[:rows].copy_(values)
            # The next replay overwrites the outputs, and a drafter keeps its states for longer than that.
            return [output[:rows].clone() for output in recording.replay()]

    def _record(self, tables: Tables, like: Sequence[torch.Tensor]) -> _Recording:
        """On a pass that is all padding, which may run any number of times without moving a state on."""
        assert self._recorder
        real = tables.placement
        tables.place(Placement(Layout(tables.cache, (), ())))
        inputs = [each.new_zeros(tables.bucket, each.shape[1], dtype=torch.float32) for each in like]
        self._step(tables, inputs)  # compiles and uploads, which a recording must not hold
        recording = _Recording(inputs, self._recorder(lambda: self._step(tables, inputs)))
        tables.place(real)
        return recording

    def _step(self, tables: Tables | None, inputs: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        return [output.float() for output in self._function(self._ops(tables), *inputs)]


def _copies(inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """A view might be aligned otherwise, and so get a kernel that sums in another order."""
    return [each.to(torch.float32, copy=True, memory_format=torch.contiguous_format) for each in inputs]
