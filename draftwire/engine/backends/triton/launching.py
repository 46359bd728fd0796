"""The one place where a kernel is launched."""

import threading
from typing import Any

import numpy as np
import triton

INTERPRETED: bool = triton.knobs.runtime.interpret

if INTERPRETED:
    from draftwire.engine.backends.triton.interpreter import repair_interpreter

    repair_interpreter()

_interpreter_lock = threading.Lock()  # it keeps the running program's number in a global


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
    # Otherwise the compiler decides, place by place, whether x * y + z rounds once or twice.
    run_kernel(kernel, grid, *arguments, **constants, enable_fp_fusion=False)


def run_kernel(kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
    """Apart from `launch`, so that a test can record or compile what would run."""
    if INTERPRETED:
        with _interpreter_lock, np.errstate(all="ignore"):
            kernel[grid](*arguments, **constants)
    else:
        kernel[grid](*arguments, **constants)


def blocks(count: int, size: int) -> int:
    return -(-count // size)


def padded(count: int, least: int = 1) -> int:
    """Each side of a tile is a power of two."""
    return max(1 << (count - 1).bit_length(), least)
