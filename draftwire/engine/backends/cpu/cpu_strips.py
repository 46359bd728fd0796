"""Quantized weights in the order that the kernels read them. Each function takes `Blocks` of [strips, 64, width].

A matrix of integers is a `struct form` and then its strips of 64 outputs. A strip is a run of spans, and a span is

    64 scales, and 64 offsets if it has any, laid out as one input of a float matrix is
    for each block of 32 inputs:
        64 minimums, if it has any
        levels: [4 columns, bits lines, 16 outputs, 4 inputs]
        multipliers, if it has any: [groups, 64]

A K-quant's span has 8 blocks, and is

    64 scales in float16
    except in Q3_K and Q6_K, 64 offsets in float16, and minimums: [pairs of groups, 64, 2]
    multipliers: [groups, 64], except that each of Q2_K's is in the low half of its minimum's byte
    levels: [4 columns, 8 blocks, bits lines, 16 outputs, 4 inputs]

Line q of 8-bit levels holds inputs 4q to 4q + 3, which are quad q. With 4 bits, line i holds quads 2i and 2i + 1; a
fifth bit is in a fifth line, the first quad's lowest. With 6 bits, three lines hold three quads, and in their highest
bits a fourth. Two quads of 3 bits are stored as one of 6, and four quads of 2 bits share a line.

IQ3_S's levels are slow to read as rows of its grid, and a fifth larger in 4 bits, so half are kept each way. A block's
first two lines are those of 4-bit levels, and a third has the row numbers of quads 4, 6, 5 and 7, halved. Their
lowest bits are in the high half of the multiplier's byte, and their signs follow as [64, 2].

An FP8 strip has, for each block of 128 inputs, [128, 64] bytes and then 64 scales in float32.
"""

from collections.abc import Sequence
from functools import cache

import torch
from torch.nn import functional

from draftwire.engine.backends.cpu.cpu_matrix import FORMATS, as_bytes, pack_floats
from draftwire.engine.backends.cpu.kernels._native import BLOCK, SPAN
from draftwire.engine.weights.iq3_grid import grid, grid_rows
from draftwire.engine.weights.quantized import Q2_K, Blocks, Form

FP8_BLOCK = 128
FP8_STEP = 256  # the kernels move an E4M3's bits into a float16, whose exponent's bias is 8 more

_COLUMN = 16


def stored_bits(form: Form) -> int:
    return next(bits for bits in (4, 5, 6, 8) if bits >= form.bits)


def span_blocks(form: Form, inputs: int) -> int:
    return -(-min(form.span, inputs) // BLOCK)


def scale_dtype(blocks: Blocks) -> torch.dtype:
    dtype = blocks.scales.dtype
    return dtype if dtype in FORMATS and (blocks.offsets is None or blocks.offsets.dtype == dtype) else torch.float32


def _widened(tensor: torch.Tensor, width: int) -> torch.Tensor:
    missing = width - tensor.shape[-1]
    return functional.pad(tensor, (0, missing)) if missing else tensor.contiguous()


def pack_grouped(form: Form, strips: Blocks) -> torch.Tensor:
    (count, _, inputs), spans = strips.levels.shape, strips.scales.shape[2]
    blocks, dtype = spans * span_blocks(form, inputs), scale_dtype(strips)
    scales = strips.scales * FP8_STEP if form.values == "nvfp4" else strips.scales
    of_span = [pack_floats(each.to(dtype)) for each in (scales, strips.offsets) if each is not None]
    of_block = _iq3_blocks(strips, blocks) if form.values == "iq3" else _blocks(form, strips, blocks)
    return _interleave([*of_span, _interleave(of_block, count * blocks)], count * spans)


def _blocks(form: Form, strips: Blocks, blocks: int) -> list[torch.Tensor]:
    """The parts of a block, each for all strips and blocks."""
    parts = [_lines(strips.levels, blocks, stored_bits(form)).transpose(1, 2)]
    if strips.minimums is not None:
        parts.insert(0, _widened(strips.minimums, blocks).transpose(1, 2))
    if strips.multipliers is not None:
        parts.append(_widened(strips.multipliers, blocks * BLOCK // form.group).transpose(1, 2))
    return parts


def _iq3_blocks(strips: Blocks, blocks: int) -> list[torch.Tensor]:
    assert strips.multipliers is not None
    quads = _quads(strips.levels, blocks).transpose(1, 2)  # [strips, blocks, columns, quads, outputs]
    plain = _paired(quads[..., :4, :], 4)
    halved_rows = torch.zeros_like(plain[..., 0, :])
    lowest_bits, signs = halved_rows.clone(), halved_rows.clone()
    for place, (quad, sign_bit) in enumerate(((4, 3), (6, 1), (5, 7), (7, 5))):
        levels = quads[..., quad, :].contiguous()
        rows = grid_rows(levels.view(torch.uint8))
        halved_rows |= rows >> 1 << 8 * place
        lowest_bits |= (rows & 1) << 4 + place
        signs |= (levels >> 3 & 0x01010101) << sign_bit
    multipliers = _widened(strips.multipliers, blocks).transpose(1, 2) >> 1
    sign_bytes = signs.contiguous().view(torch.uint8)
    return [
        torch.cat([plain, halved_rows.unsqueeze(-2)], dim=-2),
        (lowest_bits.flatten(2) | multipliers).to(torch.uint8),
        sign_bytes[..., ::2] | sign_bytes[..., 1::2] >> 1,
    ]


@cache
def packed_grid() -> torch.Tensor:
    """For `look_up_grid`: the magnitudes of a row's inputs 0, 2, 1 and 3 in 16 bits."""
    halves = grid()[:, :2] | grid()[:, 2:] << 4
    return halves.flatten().view(torch.int16)


def pack_k_quant(form: Form, strips: Blocks) -> torch.Tensor:
    count, _, spans = strips.scales.shape
    blocks, groups = spans * SPAN // BLOCK, spans * SPAN // form.group
    assert strips.multipliers is not None
    multipliers = _widened(strips.multipliers, groups)
    parts = [strips.scales.transpose(1, 2)]
    if strips.offsets is not None and strips.minimums is not None:
        minimums = _widened(strips.minimums, groups)
        if form == Q2_K:
            minimums = minimums << 4 | multipliers.view(torch.uint8)
        parts += [strips.offsets.transpose(1, 2), minimums.view(torch.int16).transpose(1, 2)]
    if form != Q2_K:
        parts.append(multipliers.transpose(1, 2))
    parts.append(_lines(strips.levels, blocks, form.bits).unflatten(2, (spans, -1)).transpose(1, 2))
    return _interleave(parts, count * spans)


def _quads(levels: torch.Tensor, blocks: int) -> torch.Tensor:
    """From bytes [strips, 64, inputs] to words [strips, 4 columns, blocks, 8 quads, 16 outputs]."""
    words = _widened(levels, blocks * BLOCK).view(torch.int32).view(len(levels), -1, _COLUMN, blocks, BLOCK // 4)
    return words.permute(0, 1, 3, 4, 2).contiguous()


def _lines(levels: torch.Tensor, blocks: int, bits: int) -> torch.Tensor:
    """The same, with `bits` lines in place of the quads."""
    quads = _quads(levels, blocks)
    if bits == 8:
        return quads
    if bits == 6:
        return _six_bit_lines(quads)
    if bits == 3:
        return _six_bit_lines(_paired(quads, 3))
    if bits == 2:
        return _paired(_paired(quads, 2), 4)
    if bits == 4:
        return _paired(quads, 4)
    low = quads & 0x0F0F0F0F
    fifth = (quads ^ low) >> 4 << torch.arange(8, dtype=torch.int32)[:, None]
    return torch.cat([_paired(low, 4), fifth.sum(-2, keepdim=True, dtype=torch.int32)], dim=-2)


def _paired(quads: torch.Tensor, bits: int) -> torch.Tensor:
    """Each two quads as one of twice the bits."""
    return quads[..., ::2, :] | quads[..., 1::2, :] << bits


def _six_bit_lines(quads: torch.Tensor) -> torch.Tensor:
    three, fourth = torch.split(quads.unflatten(-2, (-1, 4)), 3, dim=-2)
    shifts = torch.tensor([[0], [2], [4]], dtype=torch.int32)
    return (three | (fourth >> shifts & 0x03030303) << 6).flatten(-3, -2)


def pack_fp8(form: Form, strips: Blocks) -> torch.Tensor:
    count, _, inputs = strips.levels.shape
    blocks = -(-inputs // FP8_BLOCK)
    levels = _widened(strips.levels, blocks * FP8_BLOCK)
    scales = strips.scales[..., torch.arange(blocks) * FP8_BLOCK // form.span].float() * FP8_STEP
    return _interleave([levels.transpose(1, 2), scales.transpose(1, 2)], count * blocks)


def _interleave(tensors: Sequence[torch.Tensor], pieces: int) -> torch.Tensor:
    """The bytes of each one's first piece, then of each one's second, and so on."""
    rows = [as_bytes(tensor, pieces) for tensor in tensors]
    return torch.cat(rows, dim=1) if len(rows) > 1 else rows[0]
