"""Activations, and the operations that take each element by itself."""

import torch
import triton
import triton.language as tl

from draftwire.engine.backends.triton.launching import blocks, launch
from draftwire.engine.backends.triton.tiles import Tiles
from draftwire.engine.models.layers.ops import Activation


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    return 1 / (1 + tl.exp(-x))


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """Near 0, where the quotient would cancel, by its series."""
    square = x * x
    series = x * (1 + square * (square * (2 / 15) - 1 / 3))
    return tl.where(square < 0.005, series, 2 * sigmoid(2 * x) - 1)


@triton.jit
def activate(gate: tl.tensor, up: tl.tensor, KIND: tl.constexpr, ALPHA: tl.constexpr, LIMIT: tl.constexpr) -> tl.tensor:
    if KIND == "silu":
        joined = gate * sigmoid(gate) * up
    elif KIND == "gelu_tanh":
        joined = gate * sigmoid(1.5957691216057308 * (gate + 0.044715 * gate * gate * gate)) * up  # 2 * sqrt(2 / pi)
    else:
        limited = tl.minimum(gate, LIMIT)
        joined = limited * sigmoid(ALPHA * limited) * (tl.minimum(tl.maximum(up, -LIMIT), LIMIT) + 1)
    return joined


@triton.jit(do_not_specialize=["count"])
def _elementwise(
    x: tl.tensor,
    other: tl.tensor,
    result: tl.tensor,
    count: tl.tensor,
    factor: tl.tensor,
    cap: tl.tensor,
    KIND: tl.constexpr,
    SPREAD: tl.constexpr,  # how many of x's elements share one of the other's
    ELEMENTS: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64) * ELEMENTS + tl.arange(0, ELEMENTS)
    inside = index < count
    values = tl.load(x + index, inside).to(tl.float32)
    if KIND == "scale":
        values = values * factor
        if cap != 0:
            values = cap * tanh(values / cap)
    elif KIND == "clamp":
        values = tl.minimum(tl.maximum(values, factor), cap)
    elif KIND == "alone_gelu":
        values = values * 0.5 * (1 + tl.erf(values * 0.7071067811865476))
    elif KIND == "alone_gelu_tanh":
        values = activate(values, 1.0, "gelu_tanh", 1.0, 0.0)
    else:
        others = tl.load(other + index // SPREAD, inside).to(tl.float32)
        if KIND == "add":
            values = values + factor * others
        elif KIND == "identity":
            values = values * others
        elif KIND == "relu":
            values = values * tl.maximum(others, 0)
        elif KIND == "sigmoid_of_root":
            root = tl.sqrt(tl.maximum(tl.abs(others), 1e-6))
            values = values * sigmoid(tl.where(others < 0, -root, tl.where(others > 0, root, others)))
        elif KIND == "sigmoid":
            values = values * sigmoid(others)
        else:
            values = activate(others, values, KIND, 1.0, 0.0)
    tl.store(result + index, values, inside)


@triton.jit(do_not_specialize=["count"])
def _join_halves(
    gates: tl.tensor,
    ups: tl.tensor,
    result: tl.tensor,
    count: tl.tensor,
    ACTIVATION: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
    ELEMENTS: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64) * ELEMENTS + tl.arange(0, ELEMENTS)
    inside = index < count
    joined = activate(tl.load(gates + index, inside), tl.load(ups + index, inside), ACTIVATION, ALPHA, LIMIT)
    tl.store(result + index, joined.to(result.dtype.element_ty), inside)


def join_halves(
    tiles: Tiles, gates: torch.Tensor, ups: torch.Tensor, activation: Activation, dtype: torch.dtype
) -> torch.Tensor:
    """The end of a gated product whose halves were multiplied apart, in float32."""
    result, count = torch.empty_like(gates, dtype=dtype), gates.numel()
    settings = activation.kind, float(activation.alpha), float(activation.limit), tiles.elements
    launch(_join_halves, (blocks(count, tiles.elements),), gates, ups, result, count, *settings)
    return result


def elementwise(
    tiles: Tiles, kind: str, x: torch.Tensor, other: torch.Tensor | None, factor: float = 1.0, cap: float = 0.0
) -> torch.Tensor:
    """`kind` is add, scale, clamp (from `factor` to `cap`), a gate's, or an activation's after "alone_".

    The result is float32.
    """
    result = torch.empty_like(x, dtype=torch.float32)
    spread = 1 if other is None else x.shape[1] // other.shape[1]
    grid = (blocks(x.numel(), tiles.elements),)
    launch(_elementwise, grid, x, other, result, x.numel(), float(factor), float(cap), kind, spread, tiles.elements)
    return result


@triton.jit(do_not_specialize=["count"])
def _mean_of_parts(
    x: tl.tensor, result: tl.tensor, count: tl.tensor, PARTS: tl.constexpr, WIDTH: tl.constexpr, ELEMENTS: tl.constexpr
) -> None:
    index = tl.program_id(0).to(tl.int64) * ELEMENTS + tl.arange(0, ELEMENTS)
    total = tl.full((ELEMENTS,), 0, tl.float32)
    for part in tl.static_range(PARTS):
        total += tl.load(x + (index // WIDTH * PARTS + part) * WIDTH + index % WIDTH, index < count, 0).to(tl.float32)
    tl.store(result + index, total / PARTS, index < count)


def mean_of_parts(tiles: Tiles, x: torch.Tensor, parts: int) -> torch.Tensor:
    result = x.new_empty(len(x), x.shape[1] // parts, dtype=torch.float32)
    grid = (blocks(result.numel(), tiles.elements),)
    launch(_mean_of_parts, grid, x, result, result.numel(), parts, result.shape[1], tiles.elements)
    return result
