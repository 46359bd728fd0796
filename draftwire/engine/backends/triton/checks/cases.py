"""Each kernel in a small function of the operations, with random weights, for any back end."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch

from draftwire.engine.backends.shapes import Shapes
from draftwire.engine.models.layers.cache.spec import CacheSpec, Paged
from draftwire.engine.models.layers.ops import (
    Attention,
    AttentionShape,
    Backend,
    Convolution,
    DeltaRule,
    DeltaShape,
    Experts,
    Function,
    Indexer,
    IndexerShape,
    MambaWeights,
    Mask,
    Norm,
    Ops,
)
from draftwire.engine.models.layers.rope import Rope, Ropes
from draftwire.engine.weights.iq3_grid import grid, grid_levels
from draftwire.engine.weights.quantized import NVFP4, Q2_K, Blocks, Form, QuantizedMatrix, Stack, Weight, parts_of
from draftwire.engine.weights.stored import stored_bytes

_DISTINCT_EXPERTS = 3  # the others repeat these, which saves memory
_WINDOW = 21
_CHOSEN_BLOCKS = 5
_BRIEF_SIDE = 512

# Between them they take every way through the expansion. Each lists the fields of `Blocks` that it has besides scales.
FORMS = {
    "4-bit": (Form(4, 128, zero=8), ()),
    "4-bit with zero points": (Form(4, 128), ("offsets", "minimums")),
    "2-bit with minimums": (Q2_K, ("multipliers", "offsets", "minimums")),
    "3-bit in groups of 16": (Form(3, 256, zero=4, group=16), ("multipliers",)),
    "4-bit with minimums": (Form(4, 256), ("multipliers", "offsets", "minimums")),
    "5-bit with minimums": (Form(5, 256), ("multipliers", "offsets", "minimums")),
    "6-bit in groups of 16": (Form(6, 256, zero=32, group=16), ("multipliers",)),
    "8-bit": (Form(8, 32, zero=128), ()),
    "FP4": (Form(4, 32, values="fp4"), ()),
    "NVFP4": (NVFP4, ("multipliers",)),
    "IQ4_XS": (Form(4, 256, values="iq4"), ("multipliers",)),
    "IQ3_S": (Form(4, 256, values="iq3"), ("multipliers",)),
    "FP8": (Form(8, 128, values="fp8"), ()),
}


@dataclass(frozen=True)
class Case:
    name: str
    widths: tuple[int, ...]  # of its inputs
    build: Callable[[Backend], Function]
    weight_bytes: int = 0  # that one row needs
    causal: bool = True  # a row sees only its ancestors, so a tree must not change it
    cache: CacheSpec = field(default_factory=CacheSpec)


class Cases:
    def __init__(self, shapes: Shapes, dtype: torch.dtype, device: torch.device, *, brief: bool = True) -> None:
        """`brief` leaves out the largest matrices, and cuts down the quantized ones, which are slow to make."""
        self.shapes = shapes
        self._brief = brief
        self._dtype = dtype
        self._device = device
        self._generator = None if device.type == "meta" else torch.Generator(device).manual_seed(0)

    def __iter__(self) -> Iterator[Case]:
        """One at a time, since each holds its weights."""
        shapes = self.shapes
        yield self.product("the product", self.matrix(shapes.hidden, shapes.inner))
        yield self.product("the gated product", self.matrix(2 * shapes.inner, shapes.hidden), gated=True)
        yield self._norm("the norm")
        yield self._norm("the layer norm", bias=self.random(shapes.hidden))
        yield Case("the elementwise operations", (shapes.hidden, shapes.hidden), lambda backend: _elementwise)
        yield self.attention("attention")
        norm = Norm(1 + self.random(shapes.head_size, spread=0.1), 1e-6)
        extras: dict[str, Any] = {"query_norm": norm, "key_norm": norm, "cap": 2.0, "sinks": self.random(shapes.heads)}
        yield self.attention("attention with a window, norms, a cap and sinks", window=_WINDOW, **extras)
        yield self.attention("attention that may see an image", window=_WINDOW, mask=Mask.IMAGE_FULL)
        yield self.attention("attention over a block", mask=Mask.BLOCK_FULL)
        if shapes.routing:
            yield self._experts("the experts", self.matrix)
        further: dict[type, Callable[[Any], Case]] = {
            AttentionShape: partial(self.attention, "attention of another shape"),
            DeltaShape: self._delta_rule,
            IndexerShape: self._indexed_attention,
        }
        for shape in shapes.further:
            yield further[type(shape)](shape)
        if not self._brief:
            yield self.product("the output head", self.matrix(shapes.vocabulary, shapes.hidden), adds=False)
        if shapes.quantized:
            yield from self._quantized_cases()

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
            dtype = torch.float16 if "multipliers" in further else self._dtype
            return integers(64, spans, torch.float32 if form == NVFP4 else dtype) * 2.0 ** (-12 - form.bits)

        levels, scales = integers(1 << form.bits, inputs, torch.uint8), factors()
        if form.values == "fp8":
            levels &= 0xFE  # its two NaNs end in a one
        if form.values == "iq3" and not levels.is_meta:
            levels = levels & 8 | grid_levels(integers(len(grid()), -(-inputs // 4), torch.int32))[:, :inputs]
        optional = {
            "multipliers": integers(80 if form == NVFP4 else 16, groups, torch.int8) | (form.values == "iq3"),
            "offsets": factors() if "multipliers" in further else scales,
            "minimums": integers(16, groups, torch.uint8),
        }
        whole = Blocks(levels, scales, **{name: optional[name] for name in further})

        def read(rows: torch.Tensor) -> Blocks:
            blocks = Blocks._make(None if each is None else each[rows] for each in whole)
            return blocks._replace(offsets=blocks.scales) if whole.has_zero_points else blocks

        return QuantizedMatrix(name, form, torch.arange(outputs), inputs, read)

    def _quantized_cases(self) -> Iterator[Case]:
        shapes = self.shapes
        side = min(shapes.hidden, _BRIEF_SIDE) if self._brief else shapes.hidden
        names = _forms_like(shapes.forms)
        for name in names:
            yield self.product(f"the product, {name}", self.quantized(name, side, shapes.inner))
            yield self.product(f"the gated product, {name}", self.quantized(name, 2 * shapes.inner, side), gated=True)
        halves: list[Weight] = [self.quantized(name, side, shapes.inner) for name in ("4-bit", "8-bit")]
        yield self.product("the gated product, in two forms", halves, gated=True)
        if shapes.routing:
            name = "FP4" if "FP4" in names else names[0]
            yield self._experts(f"the experts, {name}", partial(self.quantized, name))

    def matrix(self, outputs: int, inputs: int) -> torch.Tensor:
        return self.random(outputs, inputs, spread=inputs**-0.5).to(self._dtype)

    def product(self, name: str, weight: Stack, *, gated: bool = False, adds: bool = True) -> Case:
        """With `adds`, one that is not gated is added to a residual."""
        parts = parts_of(weight)
        outputs, inputs = parts[0].shape

        def build(backend: Backend) -> Function:
            matrix = backend.matrix(weight, gated=gated)
            return lambda ops, x, *residual: [ops.linear(x, matrix, *residual)]

        return Case(name, (inputs, outputs) if adds and not gated else (inputs,), build, sum(map(stored_bytes, parts)))

    def _norm(self, name: str, bias: torch.Tensor | None = None) -> Case:
        norm = Norm(1 + self.random(self.shapes.hidden, spread=0.1), 1e-6, bias=bias)
        return Case(name, (self.shapes.hidden,), lambda backend: lambda ops, x: [ops.norm(x, norm)])

    def attention(self, name: str, shape: AttentionShape | None = None, **options: Any) -> Case:
        shape = shape or AttentionShape(self.shapes.heads, self.shapes.kv_heads, self.shapes.head_size)
        pairs = shape.head_size // 2
        cache = CacheSpec(Ropes((Rope(tuple(1e4 ** (-pair / pairs) for pair in range(pairs))),)))
        entry = cache.add(Paged(name, shape.kv_heads, shape.head_size, has_values=shape.has_values))
        attention = Attention(entry, shape.heads, **options)
        width = (shape.heads + entry.vectors) * shape.head_size

        def attend(ops: Ops[torch.Tensor], x: torch.Tensor) -> list[torch.Tensor]:
            return [ops.attend(ops.store(x, attention), attention)]

        return Case(name, (width,), lambda backend: attend, causal=attention.mask is not Mask.BLOCK_FULL, cache=cache)

    def _indexed_attention(self, shape: IndexerShape) -> Case:
        """The indexer's inputs are rounded as the cache would round them, or the choice would differ from torch's."""
        shapes, cache = self.shapes, CacheSpec()
        entry = cache.add(Paged("indexed attention", shapes.kv_heads, shapes.head_size))
        attention = Attention(entry, shapes.heads, block=shape.block)
        index = Attention(cache.add(Paged("indexer", 1, shape.size, has_values=False)), shape.heads)
        indexer = Indexer(index.cache, replace(shape, chosen=min(shape.chosen, _CHOSEN_BLOCKS)))
        widths = (shapes.heads + entry.vectors) * shapes.head_size, (shape.heads + 1) * shape.size
        convolution = Convolution.with_cache(cache, "convolution", self.random(3, widths[0], spread=0.5), dilation=2)

        def attend(ops: Ops[torch.Tensor], x: torch.Tensor, indexed: torch.Tensor) -> list[torch.Tensor]:
            hidden = ops.hide_blocks(ops.store(indexed.to(self._dtype).float(), index), indexer)
            return [ops.attend(ops.store(ops.convolve(x, convolution), attention), attention, hidden)]

        return Case(entry.name, widths, lambda backend: attend, cache=cache)

    def _experts(self, name: str, matrix: Callable[[int, int], Weight]) -> Case:
        shapes = self.shapes
        assert shapes.routing
        routing, hidden, inner = shapes.routing, shapes.hidden, shapes.expert_inner
        gate_ups = [matrix(2 * inner, hidden) for _ in range(_DISTINCT_EXPERTS)]
        downs = [matrix(hidden, inner) for _ in range(_DISTINCT_EXPERTS)]

        def build(backend: Backend) -> Function:
            def for_all(weights: list[Weight], **options: Any) -> list[Any]:
                matrices = list(map(partial(backend.matrix, **options), weights))
                return [matrices[expert % len(matrices)] for expert in range(shapes.experts)]

            experts = Experts(for_all(gate_ups, gated=True), for_all(downs), routing)
            return lambda ops, x, logits: [ops.experts(x, logits, experts)]

        distinct = min(routing.chosen, _DISTINCT_EXPERTS)
        return Case(
            name, (hidden, shapes.experts), build, distinct * (stored_bytes(gate_ups[0]) + stored_bytes(downs[0]))
        )

    def _delta_rule(self, shape: DeltaShape) -> Case:
        cache = CacheSpec()
        entry = cache.add(shape.cache("Mamba-2" if shape.is_mamba else "linear attention"))
        rates, offsets = self.random(shape.value_heads, spread=0.3).abs(), self.random(shape.value_heads)
        rule = DeltaRule(entry, shape, self.random(shape.taps, shape.channels, spread=0.5), rates, offsets)
        if shape.is_mamba:
            rule = replace(rule, mamba=MambaWeights(self.random(shape.channels), self.random(shape.value_heads)))
        return Case(entry.name, (entry.inputs,), lambda backend: lambda ops, x: [ops.delta_rule(x, rule)], cache=cache)


def _forms_like(own: Collection[Form]) -> list[str]:
    """Those of `FORMS` that have the same kind of levels as one of these. With none to go by, all of them."""
    kinds = {(form.bits, form.values) for form in own}
    return [name for name, (form, _) in FORMS.items() if (form.bits, form.values) in kinds] or list(FORMS)


def _elementwise(ops: Ops[torch.Tensor], x: torch.Tensor, other: torch.Tensor) -> list[torch.Tensor]:
    gated = ops.gate(ops.gate(x, other, "silu"), ops.columns(other, 1, 2), "sigmoid")
    both = ops.add(ops.scale(gated, 3.0, cap=2.0), ops.gate(x, other, "gelu_tanh"), 0.5)
    activated = ops.activate(ops.clamp(ops.activate(other, "gelu"), -0.1, 1.0), "gelu_tanh")
    return [ops.mean(ops.concat(both, activated), 2)]
