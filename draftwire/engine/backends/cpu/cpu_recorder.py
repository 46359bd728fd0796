"""The operations on placeholders, each written down as the fields of a `struct op`."""

from dataclasses import dataclass
from functools import reduce

import torch

from draftwire.engine.backends.cpu.cpu_matrix import AnyMatrix, CpuMatrix, GatedPair, JoinedMatrix
from draftwire.engine.backends.cpu.kernels import _native
from draftwire.engine.models.layers.cache.plan import CachePlan
from draftwire.engine.models.layers.cache.spec import Paged, Recurrent
from draftwire.engine.models.layers.ops import (
    Activation,
    Attention,
    Convolution,
    DeltaRule,
    Experts,
    GateKind,
    Gelu,
    HeadMatrices,
    Indexer,
    Norm,
)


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

    def __init__(self, plan: CachePlan | None) -> None:
        self.ops: list[_Op] = []
        self.tensors: list[torch.Tensor] = []  # those whose addresses the operations hold
        self._plan = plan

    def linear(self, x: Value, matrix: AnyMatrix, residual: Value | None = None) -> Value:
        if not isinstance(matrix, CpuMatrix):
            joined = self._in_parts(x, matrix)
            return joined if residual is None else self.add(joined, residual)
        expect(x.width == matrix.inputs and (residual is None or residual.width == matrix.outputs))
        weights, bias = self._address(matrix.data), self._address(matrix.bias)
        fields = {"weights": weights, "bias": bias, **_matrix_fields(matrix)}
        fields |= {"strips": matrix.strips, "strip_bytes": len(matrix.data) // matrix.strips}
        return self._add(_native.LINEAR, x, matrix.outputs, residual, **fields)

    def each_head(self, x: Value, heads: HeadMatrices) -> Value:
        first, count = heads.matrices[0], len(heads.matrices)
        expect(x.width == count * (heads.skipped + first.inputs))
        addresses: list[int] = []
        for each in heads.matrices:
            expect((each.inputs, each.outputs, each.format) == (first.inputs, first.outputs, first.format))
            addresses += self._address(each.data), self._address(each.bias)
        width = count * (heads.skipped * heads.keeps_skipped + first.outputs)
        fields = {"heads": count, "first": heads.skipped, "inner": first.outputs, "format": first.format}
        return self._add(_native.EACH_HEAD, x, width, None, weights=self._address(torch.tensor(addresses)), **fields)

    def embed(self, ids: Value, matrix: CpuMatrix) -> Value:
        """The rows of a matrix that stays quantized. The caller checks the ids."""
        expect(ids.width == 1 and matrix.format in (_native.GROUPED, _native.K_QUANT) and not matrix.gated)
        weights = self._address(matrix.data)
        return self._add(_native.EMBED, ids, matrix.inputs, None, weights=weights, format=matrix.format)

    def reduce(self, x: Value) -> Value:
        return x

    def norm(self, x: Value, norm: Norm) -> Value:
        count = len(norm.weight)
        expect(x.width % count == 0 and count % norm.width == 0)
        fields = {"weights": self._floats(norm.weight, count), "width": norm.width, "groups": count // norm.width}
        return self._add(
            _native.NORM, x, x.width, None, eps=norm.eps, bias=self._floats(norm.bias, norm.width), **fields
        )

    def concat(self, left: Value, right: Value) -> Value:
        return self._add(_native.CONCAT, left, left.width + right.width, right)

    def columns(self, x: Value, start: int, stop: int) -> Value:
        expect(0 <= start < stop <= x.width)
        return self._add(_native.COLUMNS, x, stop - start, None, first=start)

    def add(self, x: Value, other: Value, scale: float = 1.0) -> Value:
        expect(x.width == other.width)
        return self._add(_native.ADD, x, x.width, other, width=other.width, scale=scale)

    def scale(self, x: Value, factor: float, cap: float = 0.0) -> Value:
        return self._add(_native.SCALE, x, x.width, None, scale=factor, cap=cap)

    def gate(self, x: Value, gates: Value, kind: GateKind) -> Value:
        expect(x.width % gates.width == 0)
        return self._add(_native.GATE, x, x.width, gates, width=gates.width, gated=getattr(_native, kind.upper()))

    def activate(self, x: Value, kind: Gelu) -> Value:
        return self._add(_native.ACTIVATE, x, x.width, None, gated=getattr(_native, kind.upper()))

    def clamp(self, x: Value, low: float, high: float) -> Value:
        return self._add(_native.CLAMP, x, x.width, None, alpha=low, limit=high)

    def store(self, qkv: Value, attention: Attention) -> Value:
        assert self._plan
        cache, rotations = attention.cache, self._plan.spec.ropes.width
        expect(qkv.width == (attention.heads + attention.new_vectors) * cache.size)
        norm = attention.query_norm or attention.key_norm
        rotary = range(rotations) if attention.rotary is None else attention.rotary
        query_rotary = attention.query_rotary or rotary
        expect(len(rotary) == len(query_rotary) <= cache.size)
        expect(max(rotary.stop, query_rotary.stop) <= rotations)
        return self._add(
            _native.STORE,
            qkv,
            attention.heads * cache.size,
            None,
            query_norm=self._norm_weights(attention.query_norm, cache.size),
            key_norm=self._norm_weights(attention.key_norm, cache.size),
            eps=norm.eps if norm else 0.0,
            cache=self._paged(attention.cache),
            heads=attention.heads,
            query_rotary=query_rotary.start,
            key_rotary=rotary.start,
            unrotated=cache.size - len(rotary),
        )

    def mean(self, x: Value, parts: int) -> Value:
        expect(x.width % parts == 0)
        return self._add(_native.MEAN, x, x.width // parts, None)

    def convolve(self, x: Value, convolution: Convolution) -> Value:
        entry, dilation = convolution.cache, convolution.dilation
        weights = self._floats(convolution.weights, entry.history // dilation + 1, entry.inputs)
        fields = {"weights": weights, "dilation": dilation, **self._recurrent(x, entry)}
        return self._add(_native.CONVOLVE, x, x.width, None, **fields)

    def hide_blocks(self, queries: Value, indexer: Indexer) -> Value:
        shape = indexer.shape
        expect(queries.width == shape.heads * indexer.cache.size and not indexer.cache.window)
        fields = {"heads": shape.heads, "block": shape.block, "chosen": shape.chosen}
        return self._add(_native.HIDE_BLOCKS, queries, shape.words, None, cache=self._paged(indexer.cache), **fields)

    def attend(self, queries: Value, attention: Attention, hidden: Value | None = None) -> Value:
        expect(bool(hidden) == bool(attention.block))
        expect(queries.width == attention.heads * attention.cache.size)
        return self._add(
            _native.ATTEND,
            queries,
            queries.width,
            hidden,
            width=hidden.width if hidden else 0,
            block=attention.block,
            cache=self._paged(attention.cache),
            heads=attention.heads,
            window=attention.window,
            mask=getattr(_native, attention.mask.name),
            scale=attention.scale,
            cap=attention.cap,
            bias=self._floats(attention.sinks, attention.heads),
        )

    def experts(self, x: Value, logits: Value, experts: Experts) -> Value:
        first, routing, count = experts.gate_ups[0], experts.routing, len(experts.gate_ups)
        fields, inner = _gate_up_fields(first), experts.downs[0].inputs
        group_size = count // routing.groups
        expect(logits.width == count == group_size * routing.groups)
        expect(routing.chosen <= min(routing.kept_groups, routing.groups) * group_size)
        expect(routing.kept_groups >= routing.groups or group_size >= 2)
        addresses: list[int] = []
        for gate_up, down in zip(experts.gate_ups, experts.downs, strict=True):
            gate, up = (gate_up.gate, gate_up.up) if isinstance(gate_up, GatedPair) else (gate_up, None)
            expect(all(half.inputs == x.width and half.outputs == inner for half in (gate, up or gate)))
            expect(down.inputs == inner and down.outputs == x.width)
            expect(_gate_up_fields(gate_up) == fields and down.format == experts.downs[0].format)
            for part in gate, up, down:  # as in `struct expert`
                addresses += (self._address(part.data), self._address(part.bias)) if part else (0, 0)
        return self._add(
            _native.EXPERTS,
            x,
            x.width,
            logits,
            weights=self._address(torch.tensor(addresses)),
            bias=self._floats(experts.choice_bias, count),
            expert_scales=self._floats(experts.scales, count),
            experts=count,
            inner=inner,
            down_format=experts.downs[0].format,
            **fields,
            **vars(routing),
        )

    def delta_rule(self, x: Value, rule: DeltaRule) -> Value:
        shape = rule.shape
        bias, skips = rule.mamba or (None, None)
        expect(shape.is_mamba == bool(rule.mamba))
        expect(rule.cache == shape.cache(rule.cache.name) and shape.value_heads % shape.key_heads == 0)
        return self._add(
            _native.DELTA_RULE,
            x,
            shape.value_heads * shape.value_size,
            None,
            weights=self._floats(rule.convolution, shape.taps, shape.channels),
            channel_bias=self._floats(bias, shape.channels),
            skips=self._floats(skips, shape.value_heads),
            bias=self._floats(torch.stack([rule.rates, rule.offsets]), 2, shape.value_heads),
            heads=shape.value_heads,
            key_heads=shape.key_heads,
            key_size=shape.key_size,
            value_size=shape.value_size,
            **self._recurrent(x, rule.cache),
        )

    def _in_parts(self, x: Value, matrix: JoinedMatrix | GatedPair) -> Value:
        if isinstance(matrix, JoinedMatrix):
            return reduce(self.concat, [self.linear(x, part) for part in matrix.parts])
        gates, ups = self.linear(x, matrix.gate), self.linear(x, matrix.up)
        expect(gates.width == ups.width)
        return self._add(_native.GATE, ups, ups.width, gates, width=ups.width, **_activation_fields(matrix.activation))

    def _paged(self, entry: Paged) -> int:
        """Its index among the pass's `caches`."""
        assert self._plan
        return list(self._plan.spec.paged.values()).index(entry)

    def _recurrent(self, x: Value, entry: Recurrent) -> dict[str, float]:
        """The fields that recurrence.h reads."""
        assert self._plan
        expect(self._plan.spec.recurrent.get(entry.name) == entry and x.width == entry.inputs)
        return {**self._plan.states.places[entry.name]._asdict(), "history": entry.history}

    def _norm_weights(self, norm: Norm | None, width: int) -> int:
        return self._floats(norm.weight if norm else None, width)

    def _floats(self, tensor: torch.Tensor | None, *shape: int) -> int:
        expect(tensor is None or (tensor.shape == shape and tensor.dtype == torch.float32))
        return self._address(tensor)

    def _address(self, tensor: torch.Tensor | None) -> int:
        if tensor is None:
            return 0
        self.tensors.append(tensor.contiguous())
        return self.tensors[-1].data_ptr()

    def _add(self, kind: int, source: Value, width: int, other: Value | None, /, **fields: float) -> Value:
        self.ops.append(_Op(kind, source, other, Value(width), fields))
        return self.ops[-1].result


def expect(condition: bool) -> None:
    if not condition:
        raise ValueError("the operands of a kernel do not fit each other")


def _activation_fields(activation: Activation) -> dict[str, float]:
    return {"gated": getattr(_native, activation.kind.upper()), "alpha": activation.alpha, "limit": activation.limit}


def _matrix_fields(matrix: CpuMatrix) -> dict[str, float]:
    if not matrix.gated:
        return {"format": matrix.format, "gated": 0}
    return {"format": matrix.format, **_activation_fields(matrix.activation)}


def _gate_up_fields(matrix: CpuMatrix | GatedPair) -> dict[str, float]:
    if isinstance(matrix, CpuMatrix):
        return _matrix_fields(matrix)
    return {"format": matrix.gate.format, "up_format": matrix.up.format, **_activation_fields(matrix.activation)}
