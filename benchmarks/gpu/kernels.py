"""Each kernel's time at an 8B model's shapes, against the memory's bandwidth."""

import time
from collections.abc import Callable, Iterator
from functools import partial

import torch
from triton.testing import do_bench

from draftwire.engine.backends.shapes import Shapes
from draftwire.engine.backends.triton.checks.cases import Case, Cases
from draftwire.engine.backends.triton.checks.passes import Passes
from draftwire.engine.backends.triton.launching import INTERPRETED, Launch, handing_launches_to
from draftwire.engine.backends.triton.triton_backend import TritonBackend
from draftwire.engine.sampling.draws import Draws
from draftwire.sampling import SamplingParams

TREE = (-1, -1, -1, 0, 0, 1, 3, 3, 4, 6, 6, 9, 11, 12, 13)
HEADINGS = "Operation", "Kernel", "1 row, µs", f"Tree of {1 + len(TREE)} rows, µs", "Bandwidth, 1 row"


def seconds(work: Callable[[], object]) -> float:
    """The median, with the GPU's cache cleared before each run."""
    if INTERPRETED:
        started = time.perf_counter()
        work()
        return time.perf_counter() - started
    return do_bench(work, return_mode="median") / 1e3


def measure_bandwidth(device: str) -> float:
    """Bytes a second, of a sum over far more memory than any cache holds."""
    values = torch.ones(1 << (20 if INTERPRETED else 29), device=device)
    return values.nbytes / seconds(values.sum)


@torch.no_grad()
def kernel_rows(shapes: Shapes, device: str, context: int, bandwidth: float) -> Iterator[list[str]]:
    backend, cases = (
        TritonBackend(torch.bfloat16, device),
        Cases(shapes, torch.bfloat16, torch.device(device), brief=False),
    )
    for case in cases:
        steps = _steps(backend, cases, case, context)
        cached = context * backend.slot_bytes(cases.cache_shape) if case.name == "attention" else 0
        yield from _rows(case.name, steps, (case.weight_bytes or cached) / bandwidth)
    steps = []
    for rows in (1, 1 + len(TREE)):
        draws = Draws(range(rows), [SamplingParams(top_k=20, top_p=0.9)] * rows, range(rows))
        logits = cases.random(rows, shapes.vocabulary, spread=3.0)
        steps.append(_launches(partial(backend.sampler.sample, logits, draws)))
    yield from _rows("the sampler, top-k and top-p", steps, 0)


def _steps(backend: TritonBackend, cases: Cases, case: Case, context: int) -> list[list[Launch]]:
    """The launches of a plain step and of a tree, after a prompt."""
    passes = Passes(backend, case.build(backend), cases.cache_shape, 1, context + 2 + len(TREE))

    def run(rows: int, parents: tuple[int, ...] = ()) -> None:
        passes.run([cases.random(rows + len(parents), width) for width in case.widths], (0, rows, parents))

    run(context)
    return [_launches(partial(run, 1, parents)) for parents in ((), TREE)]


def _rows(name: str, steps: list[list[Launch]], least_seconds: float) -> Iterator[list[str]]:
    """The share of the bandwidth is the whole operation's, and stands beside its first kernel."""
    plain, tree = ([seconds(launch.run) for launch in step] for step in steps)
    share = f"{least_seconds / sum(plain):.0%}" if least_seconds else ""
    for launch, alone, together in zip(steps[0], plain, tree, strict=True):
        yield [name, launch.kernel.__name__.strip("_"), f"{1e6 * alone:.1f}", f"{1e6 * together:.1f}", share]
        name = share = ""


def _launches(work: Callable[[], object]) -> list[Launch]:
    launches = []

    def keep(launch: Launch) -> None:
        launch.run()
        launches.append(launch)

    with handing_launches_to(keep):
        work()
    return launches
