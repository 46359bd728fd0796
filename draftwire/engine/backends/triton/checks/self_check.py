"""The kernels against torch within tolerance, and a row against itself to the bit.

As a program, it reads the pickled arguments of `find_failure`, and prints what failed.
"""

import pickle
import sys
from collections.abc import Sequence
from functools import partial
from itertools import chain

import torch

from draftwire.engine.backends.shapes import Shapes
from draftwire.engine.backends.torch.torch_backend import TorchBackend
from draftwire.engine.backends.torch.torch_steps import CudaGraphs, Recorder
from draftwire.engine.backends.triton.checks.cases import Case, Cases
from draftwire.engine.backends.triton.checks.passes import Passes
from draftwire.engine.backends.triton.triton_backend import TritonBackend
from draftwire.engine.sampling.draws import Draws
from draftwire.engine.sampling.host_sampler import HostSampler
from draftwire.engine.sampling.penalties import Penalties
from draftwire.errors import first_line
from draftwire.sampling import Opening, SamplingParams

_TOLERANCES = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 3e-2}  # of a row's error, as a share of it
_PARENTS = (-1, -1, 1, 0, 2, 2, 5)
_PATH = [1, 2, 5, 6]  # among those, with a sibling before most of its nodes
_NEIGHBOUR_ROWS = 3
_SAMPLINGS = (
    SamplingParams(temperature=0, logit_bias={1: 2.0}, logprobs=2),
    SamplingParams(seed=1, repetition_penalty=1.3, logprobs=2),
    SamplingParams(seed=3, top_p=0.9, logprobs=2),
    SamplingParams(seed=2, temperature=0.7, top_k=20, top_p=0.8, logprobs=2),
)


class MismatchError(Exception):
    pass


@torch.no_grad()
def find_failure(shapes: Shapes, dtype: torch.dtype, device: str, recorder: Recorder | None = None) -> str | None:
    backend, cases = TritonBackend(dtype, device, recorder), Cases(shapes, dtype, torch.device(device))
    operations = ((case.name, partial(check_case, backend, cases, case)) for case in cases)
    for name, check in chain(operations, [("the sampler", partial(_check_sampler, backend, cases))]):
        try:
            check()
        except MismatchError as error:
            return f"{name}: {error}"
        except Exception as error:  # a compiler or a driver may raise anything
            return f"{name}: {type(error).__name__}: {first_line(error)}"
    return None


def check_case(backend: TritonBackend, cases: Cases, case: Case) -> None:
    # The path crosses from one of attention's partitions into another.
    prefix = 2 * backend.tiles.run - len(_PATH) // 2
    length = prefix + len(_PATH)
    inputs = [cases.random(length, width) + cases.random(length, width, spread=1e-3) for width in case.widths]
    layout = case.cache, 3, length + len(_PARENTS)

    def rows(chosen: slice | list[int]) -> list[torch.Tensor]:
        return [each[chosen] for each in inputs]

    nodes = [prefix + _PATH.index(node) if node in _PATH else node for node in range(len(_PARENTS))]
    with_tree = rows([*range(length), *nodes]), (0, length, _PARENTS)
    reference, function = TorchBackend(torch.float32, str(backend.device)), case.build(backend)
    expected = Passes(reference, case.build(reference), *layout).run(*with_tree)
    eager = TritonBackend(backend.dtype, str(backend.device))
    eager.tiles = backend.tiles
    whole = Passes(eager, function, *layout).run(*with_tree)
    sizes = expected.norm(dim=1)
    error = float(((whole - expected).norm(dim=1) / sizes.clamp(min=sizes.mean())).max())
    if not error <= _TOLERANCES[backend.dtype]:
        raise MismatchError(f"it differs from torch by {error:.2g} of a row")
    if case.weight_bytes:
        for rung in backend.tiles.rungs:
            eager.tiles = backend.tiles.only(rung)
            _require_same(Passes(eager, function, *layout).run(*with_tree), whole, "a row's bits depend on the tile")
    if not case.causal:
        return

    passes = Passes(backend, function, *layout)
    passes.run(rows([*range(prefix)] * 2), (0, prefix, ()), (1, prefix, ()))
    alone = [passes.run(rows(slice(row, row + 1)), (0, 1, ())) for row in range(prefix, length)]
    manner = "alone in a graph" if backend.recorder else "alone"
    _require_same(torch.cat(alone), whole[prefix:length], f"a row has other bits {manner} than in a prompt")
    mixed = passes.run(rows([*range(_NEIGHBOUR_ROWS), *nodes]), (2, _NEIGHBOUR_ROWS, ()), (1, 0, _PARENTS))
    _require_same(mixed[:_NEIGHBOUR_ROWS], whole[:_NEIGHBOUR_ROWS], "a row has other bits in a batch")
    _require_same(mixed[_NEIGHBOUR_ROWS:][_PATH], whole[prefix:length], "a row has other bits in a tree")


def _check_sampler(backend: TritonBackend, cases: Cases) -> None:
    rows = range(3)
    for params in _SAMPLINGS:
        logits = cases.random(len(rows), cases.shapes.vocabulary, spread=3.0)
        together = backend.sampler.sample(logits, _chain_draws(params, rows))
        for row in rows:
            alone = backend.sampler.sample(logits, _chain_draws(params, [row]))
            if (alone.tokens[0], alone.logprobs[0]) != (together.tokens[row], together.logprobs[row]):
                raise MismatchError("a row gives another result in a batch")
        if (together.tokens != HostSampler().sample(logits, _chain_draws(params, rows)).tokens).any():
            raise MismatchError("it draws another token than the host")


def _chain_draws(params: SamplingParams, rows: Sequence[int]) -> Draws:
    """For some rows of a chain that repeats one token."""
    prompt = 1, 2
    penalties = Penalties(Opening(prompt, len(prompt), params, frozenset(), 9), prompt)
    edits = penalties.edits(range(len(rows)), [[3] * row for row in rows])
    return Draws(rows, [params] * len(rows), [len(prompt) + row for row in rows], [edits])


def _require_same(actual: torch.Tensor, expected: torch.Tensor, problem: str) -> None:
    if not torch.equal(actual.view(torch.int32), expected.view(torch.int32)):
        raise MismatchError(problem)


def main() -> None:
    shapes, dtype, device, with_graphs = pickle.load(sys.stdin.buffer)
    failure = find_failure(shapes, dtype, device, CudaGraphs(torch.device(device)) if with_graphs else None)
    if failure:
        print(failure)
        sys.exit(1)


if __name__ == "__main__":
    main()
