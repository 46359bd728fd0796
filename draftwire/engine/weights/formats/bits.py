"""Numbers of a few bits, out of bytes."""

import numpy as np
import torch
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]


def planes(packed: Bytes, bits: int, run: int) -> Bytes:
    """[rows, bytes] to [rows, numbers], where each run of bytes holds its first numbers in its lowest bits."""
    whole, run_type = np.ascontiguousarray(packed).ravel(), np.dtype(f"V{run}")  # numpy moves a run as one item
    numbers = [(whole >> shift & (1 << bits) - 1).view(run_type) for shift in range(0, 8, bits)]
    return np.stack(numbers, axis=1).view(np.uint8).reshape(len(packed), -1)


def unpacked(words: torch.Tensor, bits: int) -> torch.Tensor:
    """[rows, words] to [rows, numbers] of uint8, where the numbers follow one another from the lowest bit up."""
    packed = np.ascontiguousarray(words.numpy()).view(np.uint8)
    if 8 % bits == 0:
        return torch.from_numpy(planes(packed, bits, 1))
    stream = np.unpackbits(packed, axis=1, count=packed.shape[1] * 8 // bits * bits, bitorder="little")
    return torch.from_numpy(stream.reshape(len(packed), -1, bits) @ (1 << np.arange(bits, dtype=np.uint8)))


def halved_powers(exponents: Bytes) -> torch.Tensor:
    """MXFP4's scales, 2 ** (exponent - 127), halved because FP4_VALUES are doubled. As bfloat16, by their bits."""
    wide = exponents.astype(np.int16)
    return torch.from_numpy(np.where(wide > 1, wide - 1 << 7, 32 << wide.clip(max=1))).view(torch.bfloat16)
