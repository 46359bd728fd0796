"""Records a model's operations once, so that each later pass is a single call to the kernels, or a few."""

from array import array
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch

from draftwire.engine.backends.cpu.cpu_cache import CpuCache
from draftwire.engine.backends.cpu.cpu_recorder import Recorder, Value, expect
from draftwire.engine.backends.cpu.kernels import _native
from draftwire.engine.models.layers.cache.layout import Layout, RecurrentState, Span
from draftwire.engine.models.layers.cache.plan import CachePlan, StatePlan
from draftwire.engine.models.layers.ops import Function
from draftwire.process.progress import count_step

_ROW_OPERATIONS = 8192  # rows times operations in one call: a few layers of a prompt's pass, or all of a round's


class _Recording:
    """A function's operations, encoded. Buffers are numbered inputs first, and each is reused once it has been read."""

    def __init__(self, function: Function, input_widths: Sequence[int], plan: CachePlan | None) -> None:
        self._recorder = Recorder(plan)
        inputs = [Value(width) for width in input_widths]
        outputs = function(self._recorder, *inputs)
        ops = self._recorder.ops
        last_use = {value: op for op in ops for value in (op.result, op.source, op.other)}
        buffers = {value: index for index, value in enumerate(inputs)}
        self.widths: list[int] = []
        spare: dict[int, list[int]] = defaultdict(list)
        code = []
        for op in ops:
            if not spare[width := op.result.width]:
                spare[width].append(len(inputs) + len(self.widths))
                self.widths.append(width)
            buffers[op.result] = spare[width].pop()
            source, result, other = buffers[op.source], buffers[op.result], buffers[op.other] if op.other else -1
            code.append(_native.encode(op.kind, source, result, other, op.source.width, width, **op.fields))
            for value in {op.result, op.source, op.other}.difference(inputs, outputs):
                if value and last_use[value] is op:
                    spare[value.width].append(buffers[value])
        self._code = code
        self._whole = b"".join(code)
        self.outputs = [buffers[value] for value in outputs]

    def pieces(self, rows: int) -> list[bytes]:
        """The code for a pass. A large pass runs in several calls, between which its progress can be seen."""
        size = max(_ROW_OPERATIONS // max(rows, 1), 1)
        if size >= len(self._code):
            return [self._whole]
        return [b"".join(self._code[start : start + size]) for start in range(0, len(self._code), size)]


class CpuProgram:
    def __init__(self, function: Function, pool: object, instruction_set: int) -> None:
        self._function = function
        self._pool = pool
        self._instruction_set = instruction_set
        self._recordings: dict[object, _Recording] = {}

    def __call__(self, *inputs: torch.Tensor, layout: Layout | None = None) -> Sequence[torch.Tensor]:
        # A pass leaves the processor's caches cold, which makes every further kind of call slow. Hence no numpy here.
        tensors = [tensor.float().contiguous() for tensor in inputs]
        rows = tensors[0].shape[0]
        expect(all(tensor.is_cpu and tensor.ndim == 2 and tensor.shape[0] == rows for tensor in tensors))
        cache = layout.cache if layout and isinstance(layout.cache, CpuCache) else None
        recording = self._recording(tuple(tensor.shape[1] for tensor in tensors), cache.plan if cache else None)
        tensors += [torch.empty(rows, width, dtype=torch.float32) for width in recording.widths]
        buffers = array("Q", [tensor.data_ptr() for tensor in tensors])
        cache_arguments: tuple[Any, ...] = ()
        if layout and cache:
            expect(len(layout.positions) == rows)
            tables, rotations = _tables(layout), layout.rotations()
            states, plan = array("q"), cache.plan.states
            if plan.places:
                for span in layout.spans:
                    states.extend(_recurrence(span, plan))
            segments, *others = map(_address, tables)
            placement = segments, len(layout.spans), *others, rotations.ctypes.data, rotations.shape[1]
            cache_arguments = cache.address, placement, (_address(states), plan.history, plan.columns)
        for code in recording.pieces(rows):
            _native.run(self._pool, self._instruction_set, code, rows, _address(buffers), *cache_arguments)
            count_step()
        return [tensors[index] for index in recording.outputs]

    def _recording(self, widths: tuple[int, ...], plan: CachePlan | None) -> _Recording:
        recording = self._recordings.get((widths, plan))
        if recording is None:
            recording = self._recordings[widths, plan] = _Recording(self._function, widths, plan)
        return recording


def _tables(layout: Layout) -> "list[array[int]]":
    """The `segments`, `tables` and `positions` of `struct pass`."""
    segments, tables, first_row = array("i"), array("i"), 0
    for span in layout.spans:
        starts = []
        for table in span.tables:
            starts.append(len(tables) - table.dropped)
            tables.extend(table.frames)
        segments.extend((first_row, span.rows, span.first_slot, span.trunk, len(tables), len(tables) + len(starts)))
        segments.append(span.is_image)
        tables.extend(starts)
        tables.extend(span.parents)
        first_row += span.rows
    return [segments, tables, array("i", layout.positions)]


def _recurrence(span: Span, plan: StatePlan) -> list[int]:
    """One `struct recurrence`."""

    def addresses(state: RecurrentState | None, rows: int) -> tuple[int, int]:
        if state is None:
            return 0, 0
        expect(state.items.shape == (plan.items,) and state.recent.shape == (rows, plan.columns))
        expect(all(each.is_contiguous() and each.dtype == torch.float32 for each in (state.items, state.recent)))
        return state.items.data_ptr(), state.recent.data_ptr()

    own, history, nodes = span.recurrence, plan.history, len(span.parents)
    assert own
    known = len(own.before.recent)
    chain_end = known + span.rows - nodes
    expect(history <= chain_end and (history < own.stored_at <= chain_end if own.stored else not own.stored_at))
    states = *addresses(own.before, known), *addresses(own.after, history + nodes), *addresses(own.stored, history)
    return [*states, known, own.stored_at]


def _address(values: "array[int]") -> int:
    return values.buffer_info()[0]
