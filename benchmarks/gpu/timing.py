"""Timing kernels on a GPU. Under TRITON_INTERPRET=1 the shapes are tiny, which tries a script and measures nothing."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial

import torch
from triton.testing import do_bench_cudagraph

from draftwire.engine.backends.shapes import Shapes
from draftwire.engine.backends.triton.checks.cases import Case, Cases
from draftwire.engine.backends.triton.checks.large_model import EIGHT_B
from draftwire.engine.backends.triton.checks.passes import Passes
from draftwire.engine.backends.triton.launching import INTERPRETED, Launch, handing_launches_to
from draftwire.engine.backends.triton.triton_backend import TritonBackend
from draftwire.engine.models.layers.ops import Function
from draftwire.engine.weights.quantized import Weight

DEVICE = "cuda"
SHAPES = replace(EIGHT_B, inner=12288, vocabulary=151936)  # Qwen3-8B's
STREAMS, PROMPT = 32, 2048
if INTERPRETED:
    DEVICE, SHAPES, STREAMS, PROMPT = "cpu", Shapes(64, 128, 2, 1, 16, 300), 2, 20

_CACHE_BYTES = 1 << 28  # no GPU's last cache is larger
_GRAPH_MILLISECONDS = 5


def new_cases() -> Cases:
    if not (INTERPRETED or torch.cuda.is_available()):
        raise SystemExit("there is no GPU that torch can use")
    return Cases(SHAPES, torch.bfloat16, torch.device(DEVICE), brief=False)


def seconds(work: Callable[[], object]) -> float:
    """In a graph, as a pass runs it, and with none of its operands in the GPU's cache."""
    if INTERPRETED:
        started = time.perf_counter()
        work()
        return time.perf_counter() - started
    evict, evicting = _eviction()
    torch.cuda.synchronize()  # the graph has a stream of its own
    return _seconds_in_a_graph(lambda: (evict(), work())) - evicting


@cache
def _eviction() -> tuple[Callable[[], object], float]:
    """By reading. Writing would leave lines that the timed kernel has to write back."""
    evict = torch.ones(_CACHE_BYTES // 4, device=DEVICE).sum
    torch.cuda.synchronize()
    return evict, _seconds_in_a_graph(evict)


def _seconds_in_a_graph(work: Callable[[], object]) -> float:
    return do_bench_cudagraph(work, rep=_GRAPH_MILLISECONDS, return_mode="median") / 1e3


def pass_seconds(
    backend: TritonBackend, cases: Cases, case: Case, function: Function, rows: int, streams: int = 1, context: int = 0
) -> float:
    """Of a case's kernels alone, for some new rows of each stream, which already has `context` tokens."""
    passes = Passes(backend, function, case.cache, streams, context + rows)
    launches: list[Launch] = []

    def run(count: int, sequences: Sequence[int]) -> None:
        inputs = [cases.random(count * len(sequences), width) for width in case.widths]
        passes.run(inputs, *((sequence, count, ()) for sequence in sequences))

    def keep(launch: Launch) -> None:
        launch.run()
        launches.append(launch)

    for sequence in range(streams if context else 0):
        run(context, [sequence])
    with handing_launches_to(keep):
        run(rows, range(streams))
    return seconds(lambda: [launch.run() for launch in launches])


def layer_products(cases: Cases, form: str | None) -> list[Case]:
    """A layer's four, in a quantized form or in 16 bits."""
    matrix: Callable[[int, int], Weight] = partial(cases.quantized, form) if form else cases.matrix
    queries, keys = SHAPES.heads * SHAPES.head_size, SHAPES.kv_heads * SHAPES.head_size
    return [
        cases.product("queries, keys and values", matrix(queries + 2 * keys, SHAPES.hidden), adds=False),
        cases.product("attention's output", matrix(SHAPES.hidden, queries)),
        cases.product("gate and up", matrix(2 * SHAPES.inner, SHAPES.hidden), gated=True),
        cases.product("down", matrix(SHAPES.hidden, SHAPES.inner)),
    ]
