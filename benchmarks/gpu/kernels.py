"""Each kernel's time at Qwen3-8B's shapes, beside cuBLAS and the memory's bandwidth, as Markdown.

    python -m benchmarks.gpu.kernels

The rows that bear on a goal come first, and each is printed as soon as it is measured.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial

import torch
from torch.nn import functional

from benchmarks.gpu.timing import DEVICE, PROMPT, SHAPES, STREAMS, layer_products, new_cases, pass_seconds, seconds
from benchmarks.harness import table
from draftwire.engine.backends.torch.device_sampler import RowSettings
from draftwire.engine.backends.triton.checks.cases import Cases
from draftwire.engine.backends.triton.kernels.sampling import largest, noisy_scores
from draftwire.engine.backends.triton.launching import INTERPRETED
from draftwire.engine.backends.triton.triton_backend import TritonBackend
from draftwire.engine.sampling.draws import NEGLIGIBLE

_PRODUCTS = "Product", "Rows", "cuBLAS, µs", "16 bits, µs", "Of cuBLAS's speed", "Of the bandwidth", "4 bits, µs"
_TREE_ROWS = 8


def measure_bandwidth(device: str) -> float:
    """Bytes a second, of a sum over far more memory than any cache holds."""
    values = torch.ones(1 << (20 if INTERPRETED else 29), device=device)
    return values.nbytes / seconds(values.sum)


def product_rows(backend: TritonBackend, cases: Cases, bandwidth: float) -> Iterator[list[str]]:
    """cuBLAS only multiplies, while our kernels also apply the gate or add the residual."""
    pairs = list(zip(layer_products(cases, None), layer_products(cases, "4-bit"), strict=True))
    functions = [[case.build(backend) for case in pair] for pair in pairs]

    def cells(name: str, rows: int, size: int, cublas: float, ours: float, quantized: float) -> list[str]:
        shares = f"{cublas / ours:.0%}", f"{size / ours / bandwidth:.0%}"
        return [name, str(rows), _micro(cublas), _micro(ours), *shares, _micro(quantized), f"{ours / quantized:.2f}"]

    for rows in (1, PROMPT, STREAMS, STREAMS * _TREE_ROWS):
        layer = []
        for pair, built in zip(pairs, functions, strict=True):
            inputs, size = pair[0].widths[0], pair[0].weight_bytes
            x, weight = cases.matrix(rows, inputs), cases.matrix(size // backend.dtype.itemsize // inputs, inputs)
            times = [pass_seconds(backend, cases, *each, rows) for each in zip(pair, built, strict=True)]
            layer.append((size, seconds(partial(functional.linear, x, weight)), *times))
            yield cells(pair[0].name, rows, *layer[-1])
        yield cells("**a layer**", rows, *map(sum, zip(*layer, strict=True)))


def attention_rows(backend: TritonBackend, cases: Cases, bandwidth: float) -> Iterator[list[str]]:
    """With the writing of the new keys and values."""
    case = cases.attention("attention")
    for streams, rows, context in ((1, 1, PROMPT), (STREAMS, 1, PROMPT), (1, 1, 8 * PROMPT), (1, PROMPT, 0)):
        taken = pass_seconds(backend, cases, case, case.build(backend), rows, streams, context)
        size = streams * (context + rows) * backend.plan(case.cache).pages.slot_bytes
        yield [str(streams), str(rows), str(context), _micro(taken), f"{size / taken / bandwidth:.0%}"]


def sampler_rows(cases: Cases, bandwidth: float) -> Iterator[list[str]]:
    size = SHAPES.vocabulary
    manners = {"greedy": (0, size, 1), "top-k 20, top-p 0.95": (0.6, 20, 0.95), "top-p 0.95": (1, size, 0.95)}
    for name, (temperature, top_k, top_p) in manners.items():
        for rows in (1, STREAMS * _TREE_ROWS):
            reals = torch.tensor([[temperature, NEGLIGIBLE, top_p]] * rows, device=DEVICE)
            integers = torch.tensor([[top_k, row, 0] for row in range(rows)], device=DEVICE)
            settings = RowSettings(reals, integers, any_noisy=temperature > 0, any_truncated=top_p < 1)
            logits = cases.random(rows, size, spread=3.0)
            taken = seconds(partial(_sample, logits, settings, logits.new_ones(rows)))
            yield [name, str(rows), _micro(taken), f"{taken * bandwidth / logits.nbytes:.1f}"]


def other_rows(backend: TritonBackend, cases: Cases, bandwidth: float) -> Iterator[list[str]]:
    """The bytes are those of the weights that one row needs, and of the inputs in float32."""
    for case in cases:
        function, cells = case.build(backend), [case.name]
        for rows in (1, PROMPT):
            taken = pass_seconds(backend, cases, case, function, rows)
            size = case.weight_bytes + 4 * rows * sum(case.widths)
            cells += [_micro(taken), f"{size / taken / bandwidth:.0%}"]
        yield cells


def _sample(logits: torch.Tensor, settings: RowSettings, sharpness: torch.Tensor) -> None:
    largest(noisy_scores(logits, settings), sharpness, 1)


def _micro(taken: float) -> str:
    return f"{1e6 * taken:.1f}"


def _show(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    print(f"\n{table(headings, [])}")
    for cells in rows:
        print(f"| {' | '.join(cells)} |", flush=True)


@torch.no_grad()
def main() -> None:
    cases, backend = new_cases(), TritonBackend(torch.bfloat16, DEVICE)
    bandwidth = measure_bandwidth(DEVICE)
    print(f"{backend.arithmetic}. A large sum reads {bandwidth / 1e9:.0f} GB/s.")
    _show((*_PRODUCTS, "Times as fast as 16 bits"), product_rows(backend, cases, bandwidth))
    headings = "Attention: streams", "New rows", "Context", "µs", "Of the bandwidth"
    _show(headings, attention_rows(backend, cases, bandwidth))
    _show(("Sampling", "Rows", "µs", "Times one reading of the logits"), sampler_rows(cases, bandwidth))
    headings = "Operation", "1 row, µs", "Of the bandwidth", f"{PROMPT} rows, µs", "Of the bandwidth"
    _show(headings, other_rows(backend, cases, bandwidth))


if __name__ == "__main__":
    main()
