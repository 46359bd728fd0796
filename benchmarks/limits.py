"""How near the native kernels come to the machine's memory bandwidth and arithmetic peak."""

import statistics
import time
import timeit
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch

from benchmarks.attention import FilledCache
from benchmarks.harness import table
from benchmarks.machine import Machine
from benchmarks.peers.gguf_files import GgufFiles
from draftwire.engine.backends.cpu.cpu_backend import CpuBackend
from draftwire.engine.backends.devices import usable_cores
from draftwire.engine.loading import load_decoder
from draftwire.engine.models.families import parse_config
from draftwire.engine.runner import Segment
from draftwire.engine.weights.checkpoint import Checkpoint
from draftwire.engine.weights.hub import ModelFiles
from draftwire.process.options import DEFAULT_DRAFT, DEFAULT_TARGET, PREFILL_ROWS, CapacityOptions, DeviceOptions
from draftwire.tree import TokenTree

LONG_CONTEXT = 8000
SECONDS_EACH = 2
WEIGHT_BYTES = {"none": 2, "int8": 1 + 2 / 64, "int4": 0.5 + 2 / 64}


@dataclass(frozen=True)
class Part:
    name: str
    work: Callable[[], object]
    bytes: float
    operations: float = 0.0  # none for integer arithmetic, which the float32 peak does not bound


def passes(name: str, model: str, quantization: str, sizes: tuple[int, ...], kernels: str = "auto") -> Iterator[Part]:
    """Whole passes on an empty cache. A prefill has logits for its last row alone."""
    files = ModelFiles(model)
    options = DeviceOptions(device="cpu", quantization=quantization, kernels=kernels)  # type: ignore[arg-type]
    runner = load_decoder(files, options, CapacityOptions(), drafter=model == DEFAULT_DRAFT).runner
    config = parse_config(files.config)
    widths = 2 * (config.heads + config.kv_heads) * config.head_size + 3 * config.intermediate_size
    body, head = config.layers * widths * config.hidden_size, config.vocab_size * config.hidden_size
    size = Checkpoint(files).bytes if files.gguf else (body + head) * WEIGHT_BYTES[quantization]
    runner.open(0)
    runner.reserve(0, max(sizes))

    def run(segment: Segment) -> None:
        runner.run([segment])
        runner.commit({0: ()})

    for rows in sizes:
        segment = Segment(0, branch=TokenTree.chain(range(rows)), outputs=1 if rows == PREFILL_ROWS else rows)
        operations = 2 * (rows * body + segment.outputs * head) if quantization == "none" and not files.gguf else 0
        yield Part(f"{name}, {_rows(rows)}", partial(run, segment), size, operations)


def pass_milliseconds(model: str, kernels: str, sizes: tuple[int, ...], turns: int) -> list[float]:
    """The median time of a pass of each size. The sizes take turns."""
    works = [part.work for part in passes("Target", model, "none", sizes, kernels)]
    seconds = [[timeit.timeit(work, number=1) for work in works] for _ in range(turns)]
    return [1e3 * statistics.median(each) for each in zip(*seconds, strict=True)]


def attention(sizes: tuple[int, ...]) -> Iterator[Part]:
    """The target's attention alone, in all its layers, over a cache of random keys and values."""
    config = parse_config(ModelFiles(DEFAULT_TARGET).config)
    backend = CpuBackend(torch.bfloat16, threads=usable_cores())
    cache = FilledCache(config, backend, config.layers, LONG_CONTEXT)
    for rows in sizes:
        operations = 4 * config.layers * rows * config.heads * config.head_size * (LONG_CONTEXT - rows / 2)
        name = f"Attention over {LONG_CONTEXT:,} tokens, {_rows(rows)}"
        yield Part(name, cache.attention(rows), LONG_CONTEXT * config.layers * cache.layer_bytes, operations)


def _rows(count: int) -> str:
    return f"{count} row{'s' * (count > 1)}"


def parts(files: GgufFiles) -> Iterator[Part]:
    yield from passes("Target", DEFAULT_TARGET, "none", (1, 6, 12, PREFILL_ROWS))
    yield from attention((1, 6, PREFILL_ROWS))
    for precision in ("q8_0", "q4_k_m", "q4_0"):
        file = str(files.get(DEFAULT_TARGET, precision))
        yield from passes(f"{precision.upper()} target", file, "none", (1, 6, 12, PREFILL_ROWS))
    yield from passes("int8 drafter", DEFAULT_DRAFT, "int8", (1, 6))
    yield from passes("int4 drafter", DEFAULT_DRAFT, "int4", (1,))


def report(files: GgufFiles) -> str:
    """Each timing is set against the limits measured just before it, and each figure is a median."""
    machine, rows, limits = Machine(), [], []
    for part in parts(files):
        part.work()
        timings, until = [], time.perf_counter() + SECONDS_EACH
        while len(timings) < 3 or time.perf_counter() < until:
            peak, bandwidth = machine.peak(), machine.bandwidth()
            limits.append((bandwidth / 1e9, peak / 1e9))
            seconds = min(timeit.repeat(part.work, number=1, repeat=1 if part.operations > 1e11 else 2))
            timings.append((1e3 * seconds, part.bytes / seconds / bandwidth, part.operations / seconds / peak))
        ms, memory, arithmetic = map(statistics.median, zip(*timings, strict=True))
        rows.append([part.name, f"{ms:.1f}", f"{memory:.0%}", f"{arithmetic:.0%}" if arithmetic else ""])
    (slow, *_, fast), (low, *_, high) = (statistics.quantiles(each, n=10) for each in zip(*limits, strict=True))
    return (
        f"In eight timings of ten, the machine read {slow:.0f} to {fast:.0f} GB/s, and computed {low:.0f} to "
        f"{high:.0f} GFLOPS in float32.\n\n"
    ) + table(["Work", "Milliseconds", "Of the bandwidth", "Of the FMA peak"], rows)
