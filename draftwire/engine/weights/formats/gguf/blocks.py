"""The types that stay quantized in memory: how each one's block of bytes is laid out."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray

from draftwire.engine.weights.formats.bits import Bytes, halved_powers, planes
from draftwire.engine.weights.iq3_grid import grid_levels
from draftwire.engine.weights.quantized import Q2_K, Blocks, Form


class BlockType(NamedTuple):
    form: Form
    decode: Callable[[Bytes], Blocks]  # from [blocks, bytes], as if each block were a row


def _q8_0(block: Bytes) -> Blocks:
    return Blocks(_tensor(block[:, 2:] ^ 128), _half(block, 0))


def _q4_0(block: Bytes) -> Blocks:
    return Blocks(_tensor(planes(block[:, 2:], 4, 16)), _half(block, 0))


def _q4_1(block: Bytes) -> Blocks:
    return Blocks(_tensor(planes(block[:, 4:], 4, 16)), _half(block, 0), offsets=-_half(block, 2))


def _q5_0(block: Bytes) -> Blocks:
    return Blocks(_five_bits(block[:, 2:]), _half(block, 0))


def _q5_1(block: Bytes) -> Blocks:
    return Blocks(_five_bits(block[:, 4:]), _half(block, 0), offsets=-_half(block, 2))


def _q2_k(block: Bytes) -> Blocks:
    multipliers, minimums = _tensor(block[:, :16] & 15).view(torch.int8), _tensor(block[:, :16] >> 4)
    return Blocks(_tensor(planes(block[:, 16:80], 2, 32)), _half(block, 80), multipliers, _half(block, 82), minimums)


def _q3_k(block: Bytes) -> Blocks:
    levels = planes(block[:, 32:96], 2, 32) | planes(block[:, :32], 1, 32) << 2
    multipliers = _six_bits(planes(block[:, 96:104], 4, 8), planes(block[:, 104:108], 2, 4))
    return Blocks(_tensor(levels), _half(block, 108), multipliers)


def _q4_k(block: Bytes) -> Blocks:
    return _with_groups(block, planes(block[:, 16:], 4, 32))


def _q5_k(block: Bytes) -> Blocks:
    levels = planes(block[:, 48:], 4, 32)
    levels |= planes(block[:, 16:48], 1, 32) << 4
    return _with_groups(block, levels)


def _q6_k(block: Bytes) -> Blocks:
    levels = planes(block[:, :128], 4, 64) | planes(block[:, 128:192], 2, 32) << 4
    return Blocks(_tensor(levels), _half(block, 208), _tensor(block[:, 192:208]).view(torch.int8))


def _iq3_s(block: Bytes) -> Blocks:
    """Each four weights have a row of the grid, whose ninth bit is stored apart, and four signs."""
    rows = block[:, 2:66] | _bits(block[:, 66:74]).astype(np.int32) << 8
    levels = grid_levels(_tensor(rows)) | _tensor(_bits(block[:, 74:106])) << 3
    return Blocks(levels, _half(block, 0), _tensor(2 * planes(block[:, 106:], 4, 1) + 1).view(torch.int8))


def _iq4_xs(block: Bytes) -> Blocks:
    multipliers = _six_bits(planes(block[:, 4:8], 4, 1), planes(block[:, 2:4], 2, 1))
    return Blocks(_tensor(planes(block[:, 8:], 4, 16)), _half(block, 0), multipliers)


def _mxfp4(block: Bytes) -> Blocks:
    return Blocks(_tensor(planes(block[:, 1:], 4, 16)), halved_powers(block[:, :1]))


def _five_bits(packed: Bytes) -> torch.Tensor:
    """Four bytes of highest bits, then sixteen of nibbles."""
    return _tensor(planes(packed[:, 4:], 4, 16) | _bits(packed[:, :4]) << 4)


def _six_bits(low: Bytes, high: Bytes) -> torch.Tensor:
    """Signed multipliers, from four bits and two."""
    return _tensor(low | high << 4).view(torch.int8) - 32


def _bits(packed: Bytes) -> Bytes:
    return np.unpackbits(packed.ravel(), bitorder="little").reshape(len(packed), -1)


def _with_groups(block: Bytes, levels: Bytes) -> Blocks:
    """Twelve bytes hold eight multipliers and eight minimums of six bits. The later four of each are in two pieces."""
    first, nibbles = block[:, 4:12].reshape(-1, 2, 4), planes(block[:, 12:16], 4, 4).reshape(-1, 2, 4)
    both = np.concatenate([first & 63, first >> 6 << 4 | nibbles], axis=2)
    multipliers, minimums = _tensor(both[:, 0]).view(torch.int8), _tensor(both[:, 1])
    return Blocks(_tensor(levels), _half(block, 0), multipliers, _half(block, 2), minimums)


def _half(block: Bytes, offset: int) -> torch.Tensor:
    return _tensor(block[:, offset : offset + 2].view(np.float16))


def _tensor(array: NDArray[Any]) -> torch.Tensor:
    return torch.from_numpy(np.ascontiguousarray(array))


BLOCK_TYPES = {
    Type.Q8_0: BlockType(Form(8, 32, zero=128), _q8_0),
    Type.Q4_0: BlockType(Form(4, 32, zero=8), _q4_0),
    Type.Q4_1: BlockType(Form(4, 32), _q4_1),
    Type.Q5_0: BlockType(Form(5, 32, zero=16), _q5_0),
    Type.Q5_1: BlockType(Form(5, 32), _q5_1),
    Type.Q2_K: BlockType(Q2_K, _q2_k),
    Type.Q3_K: BlockType(Form(3, 256, zero=4, group=16), _q3_k),
    Type.Q4_K: BlockType(Form(4, 256), _q4_k),
    Type.Q5_K: BlockType(Form(5, 256), _q5_k),
    Type.Q6_K: BlockType(Form(6, 256, zero=32, group=16), _q6_k),
    Type.IQ3_S: BlockType(Form(4, 256, values="iq3"), _iq3_s),
    Type.IQ4_NL: BlockType(Form(4, 32, values="iq4"), _q4_0),
    Type.IQ4_XS: BlockType(Form(4, 256, values="iq4"), _iq4_xs),
    Type.MXFP4: BlockType(Form(4, 32, values="fp4"), _mxfp4),
}
