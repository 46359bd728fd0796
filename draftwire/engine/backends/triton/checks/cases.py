"""Each kernel in a small function of the operations, with random weights, for any back end."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from draftwire.engine.backends.shapes import Shapes
from draftwire.engine.models.layers.layout import CacheShape
from draftwire.engine.models.layers.ops import Attention, Backend, DeltaRule, Experts, Function, Norm, Ops
from draftwire.engine.models.layers.rope import Rope
from draftwire.engine.weights.quantized import Blocks, Form, QuantizedMatrix, Weight
from draftwire.engine.weights.stored import stored_bytes

_DISTINCT_EXPERTS = 3  # the others repeat these, which saves memory
_WINDOW = 21

# Between them they take every way through the expansion. Each lists the fields of `Blocks` that it has besides scales.
FORMS = {
    "4-bit": (Form(4, 128, zero=8), ()),
    "5-bit with minimums": (Form(5, 256), ("multipliers", "offsets", "minimums")),
    "6-bit in groups of 16": (Form(6, 256, zero=32, group=16), ("multipliers",)),
    "8-bit": (Form(8, 32, zero=128), ()),
    "FP4": (Form(4, 32, values="fp4"), ()),
    "FP8": (Form(8, 128, values="fp8"), ()),
}


@dataclass(frozen=True)
class Case:
    name: str
    widths: tuple[int, ...]  # of its inputs
    build: Callable[[Backend], Function]
    weight_bytes: int = 0  # that one row needs


class Cases:
    def __init__(self, shapes: Shapes, dtype: torch.dtype, device: torch.device) -> None:
        self.shapes = shapes
        self._dtype = dtype
        self._device = device
        self._generator = None if device.type == "meta" else torch.Generator(device).manual_seed(0)
        pairs = shapes.head_size // 2
        rope = Rope(tuple(1e4 ** (-pair / pairs) for pair in range(pairs)))
        self.cache_shape = CacheShape(1, shapes.kv_heads, shapes.head_size, rope, recurrent=shapes.recurrent)

    def __iter__(self) -> Iterator[Case]:
        """One at a time, since each holds its weights."""
        shapes = self.shapes
        yield self._product("the product", self._matrix(shapes.hidden, shapes.inner))
        yield self._product("the gated product", self._matrix(2 * shapes.inner, shapes.hidden), gated=True)
        yield self._norm()
        yield Case("the elementwise operations", (shapes.hidden, shapes.hidden), lambda backend: _elementwise)
        yield self._attention("attention", window=0)
        yield self._attention("attention in a window", window=_WINDOW)
        if shapes.routing:
            yield self._experts()
        if shapes.recurrent:
            yield self._delta_rule()
        for name in FORMS if shapes.quantized else ():
            yield self._product(f"the product, {name}", self.quantized(name, shapes.hidden, shapes.hidden))

    def random(self, *shape: int, spread: float = 1.0) -> torch.Tensor:
        """Float32 values that the weights' type holds exactly."""
        return (spread * torch.randn(shape, generator=self._generator, device=self._device)).to(self._dtype).float()

    def quantized(self, name: str, outputs: int, inputs: int) -> QuantizedMatrix:
        form, further = FORMS[name]
        home = self._device if self._device.type == "meta" else torch.device("cpu")  # as a checkpoint's are
        spans, groups = -(-inputs // form.span), -(-inputs // form.group)

        def integers(limit: int, columns: int, dtype: torch.dtype) -> torch.Tensor:
            values = torch.randint(limit, (outputs, columns), generator=self._generator, device=self._device)
            return values.to(home, dtype)

        def factors() -> torch.Tensor:
            return integers(64, spans, torch.float16) * 2.0 ** (-12 - form.bits)

        levels = integers(1 << form.bits, inputs, torch.uint8)
        if form.values == "fp8":
            levels &= 0xFE  # its two NaNs end in a one
        optional = {
            "multipliers": integers(16, groups, torch.int8),
            "offsets": factors(),
            "minimums": integers(64, groups, torch.uint8),
        }
        whole = Blocks(levels, factors(), **{field: optional[field] for field in further})

        def read(rows: torch.Tensor) -> Blocks:
            return Blocks._make(None if each is None else each[rows] for each in whole)

        return QuantizedMatrix(name, form, torch.arange(outputs), inputs, read)

    def _matrix(self, outputs: int, inputs: int) -> torch.Tensor:
        return self.random(outputs, inputs, spread=inputs**-0.5).to(self._dtype)

    def _product(self, name: str, weight: Weight, *, gated: bool = False) -> Case:
        outputs, inputs = weight.shape

        def build(backend: Backend) -> Function:
            matrix = backend.matrix(weight, gated=gated)
            return lambda ops, x, *residual: [ops.linear(x, matrix, *residual)]

        joins_residual = not gated and not isinstance(weight, QuantizedMatrix)
        return Case(name, (inputs, outputs) if joins_residual else (inputs,), build, stored_bytes(weight))

    def _norm(self) -> Case:
        norm = Norm(1 + self.random(self.shapes.hidden, spread=0.1), 1e-6)
        return Case("the norm", (self.shapes.hidden,), lambda backend: lambda ops, x: [ops.norm(x, norm)])

    def _attention(self, name: str, window: int) -> Case:
        shapes = self.shapes
        attention = Attention(0, shapes.heads, window, head_size=shapes.head_size)
        width = (shapes.heads + 2 * shapes.kv_heads) * shapes.head_size
        return Case(name, (width,), lambda backend: lambda ops, x: [ops.attend(ops.store(x, attention), attention)])

    def _experts(self) -> Case:
        shapes = self.shapes
        assert shapes.routing
        routing, hidden, inner = shapes.routing, shapes.hidden, shapes.expert_inner
        gate_ups = [self._matrix(2 * inner, hidden) for _ in range(_DISTINCT_EXPERTS)]
        downs = [self._matrix(hidden, inner) for _ in range(_DISTINCT_EXPERTS)]

        def build(backend: Backend) -> Function:
            def for_all(weights: list[torch.Tensor], **options: Any) -> list[Any]:
                matrices = list(map(partial(backend.matrix, **options), weights))
                return [matrices[expert % len(matrices)] for expert in range(shapes.experts)]

            experts = Experts(for_all(gate_ups, gated=True), for_all(downs), routing)
            return lambda ops, x, logits: [ops.experts(x, logits, experts)]

        distinct = min(routing.chosen, _DISTINCT_EXPERTS)
        return Case("the experts", (hidden, shapes.experts), build, distinct * (gate_ups[0].nbytes + downs[0].nbytes))

    def _delta_rule(self) -> Case:
        shape = self.shapes.recurrent
        assert shape
        rates, offsets = self.random(shape.value_heads, spread=0.3).abs(), self.random(shape.value_heads)
        rule = DeltaRule(0, shape, self.random(shape.taps, shape.channels, spread=0.5), rates, offsets)
        return Case("linear attention", (shape.inputs,), lambda backend: lambda ops, x: [ops.delta_rule(x, rule)])


def _elementwise(ops: Ops[torch.Tensor], x: torch.Tensor, other: torch.Tensor) -> list[torch.Tensor]:
    gated = ops.gate(ops.gate(x, other, "silu"), ops.columns(other, 1, 2), "sigmoid")
    return [ops.add(ops.scale(gated, 3.0, cap=2.0), x, 0.5)]
