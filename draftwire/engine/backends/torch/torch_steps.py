"""Passes padded to a few fixed shapes, so that each shape is recorded once and then replayed.

`CudaGraphs` has never run on a GPU. The rest is tested on the CPU, with a recorder that freezes what a graph does.
"""

import gc
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import torch
from torch.nn import functional

from draftwire.engine.backends.torch.torch_cache import PagedContext, TorchCache, slots_in_use
from draftwire.engine.models.layers.cache.layout import Layout

Tensors = Sequence[torch.Tensor]
Replay = Callable[[], Tensors]  # gives the same tensors each time, with new contents
Recorder = Callable[[Replay], Replay]

_RECORDED_ROWS = (1, 2, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256)
_ROW_STEP = 32  # of the passes larger than those
_LEAST_EXTENT = 256
_RECORDED_CELLS = 1 << 22  # of a mask; a larger pass has enough work to hide the cost of launching it

_capturing = threading.Lock()


def row_bucket(rows: int) -> int:
    return next((bucket for bucket in _RECORDED_ROWS if bucket >= rows), -(-rows // _ROW_STEP) * _ROW_STEP)


def extent_bucket(used: int, slots: int) -> int:
    return min(max(_LEAST_EXTENT, 1 << (used - 1).bit_length()), slots)


def recorded_shapes(slots: int) -> Iterator[tuple[int, int]]:
    """Rows and extents, the largest first, so that the smaller graphs fit in the memory of those before them."""
    extents = sorted({extent_bucket(1 << power, slots) for power in range(slots.bit_length() + 1)}, reverse=True)
    for rows in reversed(_RECORDED_ROWS):
        yield from ((rows, extent) for extent in extents if _is_recorded(rows, extent))


def _is_recorded(rows: int, extent: int) -> bool:
    return rows in _RECORDED_ROWS and rows * extent <= _RECORDED_CELLS


def padded(values: torch.Tensor) -> torch.Tensor:
    """A copy of [rows, width], with rows of zeros up to its bucket."""
    return functional.pad(values, (0, 0, 0, row_bucket(len(values)) - len(values)))


@dataclass(frozen=True)
class _Recording:
    context: PagedContext
    inputs: Tensors
    replay: Replay


class Steps:
    """One function of a cache's context and some [rows, width] inputs, in every shape that it has been run in."""

    def __init__(self, function: Callable[[PagedContext, Tensors], Tensors], recorder: Recorder | None) -> None:
        self._function = function
        self._recorder = recorder
        self._recordings: dict[tuple[TorchCache, int, int], _Recording] = {}

    def run(self, inputs: Tensors, layout: Layout) -> Tensors:
        cache, rows = layout.cache, len(layout.positions)
        assert isinstance(cache, TorchCache)
        key = cache, row_bucket(rows), extent_bucket(slots_in_use(layout.spans), cache.slots)
        if recording := self._recordings.get(key):
            recording.context.place(layout)
            for buffer, values in zip(recording.inputs, inputs, strict=True):
                buffer[:rows].copy_(values)
            # The next replay overwrites the outputs, and a drafter keeps its states for longer than that.
            return [output[:rows].clone() for output in recording.replay()]

        context, buffers = PagedContext(*key), [padded(values) for values in inputs]
        context.place(layout)
        step = partial(self._step, context, buffers)
        # A first run uploads the masks and lets libraries set themselves up, which a recording must not hold.
        outputs = [output[:rows].clone() for output in step()]
        if self._recorder and context.replayable and _is_recorded(*key[1:]) and not layout.has_image:
            self._recordings[key] = _Recording(context, buffers, self._recorder(step))
        return outputs

    def _step(self, context: PagedContext, inputs: Tensors) -> Tensors:
        try:
            return self._function(context, inputs)
        finally:
            context.end_pass()


@contextmanager
def _no_collection() -> Iterator[None]:
    """The collector might free another graph or an event, and the call to CUDA that does so ends a capture."""
    with _capturing:
        was_enabled = gc.isenabled()
        gc.disable()
        try:
            yield
        finally:
            if was_enabled:
                gc.enable()


class CudaGraphs:
    """A recorder. Its graphs share their working memory, since only one runs at a time."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream(device)

    def __call__(self, step: Replay) -> Replay:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.device(self._device):
            # cuBLAS allocates a workspace for each stream that it meets, which must happen outside a capture.
            self._stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self._stream):
                step()
            with _no_collection(), torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
                outputs = step()

        def replay() -> Tensors:
            with torch.cuda.device(self._device):
                graph.replay()
            return outputs

        return replay
