"""Records a model's operations once, so that each later pass is a single call to the kernels."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import torch
from numpy.typing import NDArray

from draftwire.engine.backends.cpu.cpu_cache import CpuCache
from draftwire.engine.backends.cpu.cpu_matrix import PackedMatrix
from draftwire.engine.backends.cpu.kernels import _native
from draftwire.engine.models.layers.ops import Attention, CacheShape, Function, Layout, Norm


@dataclass(eq=False)
class Value:
    """Stands for [rows, width] while a function is recorded."""

    width: int


@dataclass(frozen=True)
class _Op:
    kind: int
    source: Value
    other: Value | None
    result: Value
    fields: dict[str, float]


class Recorder:
    """The kernels trust what they are given, so every width is checked here."""

    def __init__(self, cache: CacheShape | None) -> None:
        self.ops: list[_Op] = []
        self.tensors: list[torch.Tensor] = []  # those whose addresses the operations hold
        self._cache = cache

    def linear(self, x: Value, matrix: PackedMatrix, residual: Value | None = None) -> Value:
        _expect(x.width == matrix.inputs and (residual is None or residual.width == matrix.outputs))
        weights, bias = self._address(matrix.data), self._address(matrix.bias)
        fields = {"weights": weights, "bias": bias, "format": matrix.format, "gated": matrix.gated}
        return self._add(_native.LINEAR, x, matrix.outputs, residual, **fields)

    def norm(self, x: Value, norm: Norm) -> Value:
        return self._add(_native.NORM, x, x.width, None, weights=self._norm_weights(norm, x.width), eps=norm.eps)

    def concat(self, left: Value, right: Value) -> Value:
        return self._add(_native.CONCAT, left, left.width + right.width, right)

    def store(self, qkv: Value, attention: Attention) -> Value:
        cache = self._checked_cache(attention)
        _expect(qkv.width == (attention.heads + 2 * cache.kv_heads) * cache.head_size)
        norm = attention.query_norm or attention.key_norm
        return self._add(
            _native.STORE,
            qkv,
            attention.heads * cache.head_size,
            None,
            query_norm=self._norm_weights(attention.query_norm, cache.head_size),
            key_norm=self._norm_weights(attention.key_norm, cache.head_size),
            eps=norm.eps if norm else 0.0,
            layer=attention.layer,
            heads=attention.heads,
        )

    def attend(self, queries: Value, attention: Attention) -> Value:
        _expect(queries.width == attention.heads * self._checked_cache(attention).head_size)
        fields = {"layer": attention.layer, "heads": attention.heads, "window": attention.window}
        mask = getattr(_native, attention.mask.name)
        return self._add(_native.ATTEND, queries, queries.width, None, mask=mask, **fields)

    def _checked_cache(self, attention: Attention) -> CacheShape:
        assert self._cache
        _expect(attention.layer < self._cache.layers and attention.heads % self._cache.kv_heads == 0)
        return self._cache

    def _norm_weights(self, norm: Norm | None, width: int) -> int:
        _expect(norm is None or (norm.weight.shape == (width,) and norm.weight.dtype == torch.float32))
        return self._address(norm.weight if norm else None)

    def _address(self, tensor: torch.Tensor | None) -> int:
        if tensor is None:
            return 0
        self.tensors.append(tensor.contiguous())
        return self.tensors[-1].data_ptr()

    def _add(self, kind: int, source: Value, width: int, other: Value | None, **fields: float) -> Value:
        self.ops.append(_Op(kind, source, other, Value(width), fields))
        return self.ops[-1].result


class _Recording:
    """A function's operations, encoded. Buffers are numbered inputs first, and each is reused once it has been read."""

    def __init__(self, function: Function, input_widths: Sequence[int], cache: CacheShape | None) -> None:
        self._recorder = Recorder(cache)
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
        self.code = b"".join(code)
        self.outputs = [buffers[value] for value in outputs]


class CpuProgram:
    def __init__(self, function: Function, pool: object, instruction_set: int) -> None:
        self._function = function
        self._engine = pool, instruction_set
        self._recordings: dict[object, _Recording] = {}

    def __call__(self, *inputs: torch.Tensor, layout: Layout | None = None) -> Sequence[torch.Tensor]:
        arrays = [np.ascontiguousarray(tensor.numpy(), np.float32) for tensor in inputs]
        rows = len(arrays[0])
        _expect(all(array.ndim == 2 and len(array) == rows for array in arrays))
        cache = layout.cache if layout and isinstance(layout.cache, CpuCache) else None
        widths = tuple(array.shape[1] for array in arrays)
        key = widths, cache and (cache.shape.layers, cache.shape.kv_heads, cache.shape.head_size)
        if key not in self._recordings:
            self._recordings[key] = _Recording(self._function, widths, cache.shape if cache else None)
        recording = self._recordings[key]
        arrays += [np.empty((rows, width), np.float32) for width in recording.widths]
        buffers = np.array([_address(array) for array in arrays], np.uintp)
        if layout and cache:
            _expect(len(layout.positions) == rows)
            tables = _tables(layout)
            rotations = cache.shape.rope.rotations(layout.positions)
            segments, *others = map(_address, (*tables, rotations))
            placement = segments, len(layout.spans), *others
            _native.run(*self._engine, recording.code, rows, _address(buffers), cache.struct, placement)
        else:
            _native.run(*self._engine, recording.code, rows, _address(buffers))
        return [torch.from_numpy(arrays[index]) for index in recording.outputs]


def _tables(layout: Layout) -> list[NDArray[np.int32]]:
    """The `segments`, `tables` and `positions` of `struct pass`."""
    segments: list[int] = []
    tables: list[int] = []
    for span, end in zip(layout.spans, accumulate(span.rows for span in layout.spans), strict=True):
        segments += end - span.rows, span.rows, span.first_slot, span.trunk, len(tables), len(tables) + len(span.pages)
        tables += *span.pages, *span.parents
    return [np.array(values, np.int32) for values in (segments, tables, layout.positions)]


def _address(array: NDArray[np.generic]) -> int:
    return array.ctypes.data


def _expect(condition: bool) -> None:
    if not condition:
        raise ValueError("the operands of a kernel do not fit each other")
