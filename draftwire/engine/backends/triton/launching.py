"""The one place where a kernel is launched."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import numpy as np
import triton

INTERPRETED: bool = triton.knobs.runtime.interpret

if INTERPRETED:
    from draftwire.engine.backends.triton.interpreter import repair_interpreter

    repair_interpreter()

_interpreter_lock = threading.Lock()  # it keeps the running program's number in a global


@dataclass(slots=True)
class Launch:
    kernel: Any
    grid: tuple[int, ...]
    arguments: tuple[Any, ...]
    constants: dict[str, Any]

    def run(self) -> None:
        if INTERPRETED:
            with _interpreter_lock, np.errstate(all="ignore"):
                self.kernel[self.grid](*self.arguments, **self.constants)
        else:
            self.kernel[self.grid](*self.arguments, **self.constants)


_handler: ContextVar[Callable[[Launch], None]] = ContextVar("handler", default=Launch.run)


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
    # Otherwise the compiler decides, place by place, whether x * y + z rounds once or twice.
    constants["enable_fp_fusion"] = False
    _handler.get()(Launch(kernel, grid, arguments, constants))


@contextmanager
def handing_launches_to(handler: Callable[[Launch], None]) -> Iterator[None]:
    """In place of running them: to compile them ahead of time, or to time them."""
    token = _handler.set(handler)
    try:
        yield
    finally:
        _handler.reset(token)


def blocks(count: int, size: int) -> int:
    return -(-count // size)


def padded(count: int, least: int = 1) -> int:
    """Each side of a tile is a power of two."""
    return max(1 << (count - 1).bit_length(), least)
