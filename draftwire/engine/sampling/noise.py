"""Gumbel noise as a function of seed, position and token id, so that target and drafter draw the same."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

_MASK = (1 << 64) - 1
_GOLDEN = 0x9E3779B97F4A7C15
MULTIPLIERS = 0x85EBCA6B, 0xC2B2AE35
UNIFORM_BITS = 23  # with the added half, a uniform is exact in float32 and strictly inside (0, 1)

# The noise lies between -2.82 and 16.64, so a token that trails another by more than this can never be chosen.
NOISE_RANGE = 19.5


def _mix64(value: Any) -> Any:
    """SplitMix64's output function."""
    value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9 & _MASK
    value = (value ^ value >> 27) * 0x94D049BB133111EB & _MASK
    return value ^ value >> 31


def _mix32(values: NDArray[np.uint32]) -> NDArray[np.uint32]:
    """MurmurHash3's finalizer."""
    values = (values ^ values >> 16) * np.uint32(MULTIPLIERS[0])
    values = (values ^ values >> 13) * np.uint32(MULTIPLIERS[1])
    return values ^ values >> np.uint32(16)


def noise_key(seed: Any, position: Any) -> tuple[Any, Any]:
    """The two 32-bit words that are mixed with each id. It takes integers, or arrays of uint64."""
    key = _mix64(_mix64(seed + _GOLDEN & _MASK) + position * _GOLDEN & _MASK)
    return key & 0xFFFFFFFF, key >> 32


def gumbel(seed: int, position: int, ids: NDArray[np.intp]) -> NDArray[np.float64]:
    """Changing this function changes every seeded output."""
    low, high = noise_key(seed, position)
    bits = _mix32(_mix32(ids.astype(np.uint32) ^ np.uint32(low)) + np.uint32(high))
    uniforms = ((bits >> 32 - UNIFORM_BITS).astype(np.float64) + 0.5) / (1 << UNIFORM_BITS)
    return -np.log(-np.log(uniforms))
