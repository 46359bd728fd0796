"""The RMS norm, and the layer norm."""

import torch
import triton
import triton.language as tl

from draftwire.engine.backends.triton.launching import blocks, launch, padded
from draftwire.engine.backends.triton.tiles import Tiles
from draftwire.engine.models.layers.ops import Norm

_WIDEST_BLOCK = 4096


@triton.jit(do_not_specialize=["count"])
def _norm(
    x: tl.tensor,  # [count, WIDTH]
    weights: tl.tensor,
    biases: tl.tensor,
    result: tl.tensor,
    count: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    GROUPS: tl.constexpr,  # that have weights of their own
    LANES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    lane = (tl.program_id(0).to(tl.int64) * LANES + tl.arange(0, LANES))[:, None]
    if biases is not None:
        sums = tl.full((LANES, BLOCK), 0, tl.float32)
        for start in range(0, WIDTH, BLOCK):
            column = start + tl.arange(0, BLOCK)[None, :]
            sums += tl.load(x + lane * WIDTH + column, (lane < count) & (column < WIDTH), 0).to(tl.float32)
        mean = (tl.sum(sums, 1) / WIDTH)[:, None]
    squares = tl.full((LANES, BLOCK), 0, tl.float32)
    for start in range(0, WIDTH, BLOCK):
        column = start + tl.arange(0, BLOCK)[None, :]
        values = tl.load(x + lane * WIDTH + column, (lane < count) & (column < WIDTH), 0).to(tl.float32)
        if biases is not None:
            values = tl.where(column < WIDTH, values - mean, 0)
        squares += values * values
    factor = tl.rsqrt(tl.sum(squares, 1) / WIDTH + eps)[:, None]
    for start in range(0, WIDTH, BLOCK):
        column = start + tl.arange(0, BLOCK)[None, :]
        inside = (lane < count) & (column < WIDTH)
        values = tl.load(x + lane * WIDTH + column, inside, 0).to(tl.float32)
        if biases is not None:
            values -= mean
        own = weights if GROUPS == 1 else weights + lane % GROUPS * WIDTH
        normed = values * factor * tl.load(own + column, column < WIDTH, 0)
        if biases is not None:
            normed += tl.load(biases + column, column < WIDTH, 0)
        tl.store(result + lane * WIDTH + column, normed.to(result.dtype.element_ty), inside)


def normalize(tiles: Tiles, x: torch.Tensor, norm: Norm, dtype: torch.dtype) -> torch.Tensor:
    width, groups = norm.width, len(norm.weight) // norm.width
    count, block = x.numel() // width, min(padded(width), _WIDEST_BLOCK)
    lanes = max(tiles.elements // block, 1)
    result = torch.empty_like(x, dtype=dtype)
    arguments = x, norm.weight, norm.bias, result, count, float(norm.eps)
    launch(_norm, (blocks(count, lanes),), *arguments, width, groups, lanes, block)
    return result
