"""Times the tiles next to this GPU's present ones, and prints the best as an entry for `TILES` in `tiles.py`.

    python -m benchmarks.gpu.tiles

A product's tile counts only if it gives the bits of the present ones. Attention's tiles and the split of quantized sums
are part of the arithmetic, so those count if they pass the self-check. Each run takes one step from the present tiles:
paste the entry, run `make compile-triton`, and repeat.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pprint import pformat
from statistics import geometric_mean
from typing import Literal

import torch
from triton.errors import TritonError

from benchmarks.gpu.timing import DEVICE, PROMPT, SHAPES, STREAMS, layer_products, new_cases, pass_seconds
from benchmarks.harness import table
from draftwire.engine.backends.triton.checks.cases import Case, Cases
from draftwire.engine.backends.triton.checks.self_check import MismatchError, check_case
from draftwire.engine.backends.triton.tiles import LEAST_DEPTH, Tile, Tiles, architecture_of
from draftwire.engine.backends.triton.triton_backend import TritonBackend
from draftwire.engine.models.layers.ops import Function
from draftwire.errors import first_line

Kind = Literal["dense", "quantized"]
Products = Sequence[tuple[Case, Function]]

_LEAST_GAIN = 0.02  # a smaller one may be noise


@dataclass(frozen=True)
class Tuner:
    backend: TritonBackend  # whose tiles are the best so far
    cases: Cases

    def choose(self, title: str, candidates: dict[str, Tiles], measure: Callable[[], float]) -> None:
        """`measure` checks and times the back end's tiles."""
        best, least, rows = self.backend.tiles, None, []
        for name, tiles in {"the present": best, **candidates}.items():
            self.backend.tiles = tiles
            try:
                taken = measure()
            except (MismatchError, TritonError) as error:  # such as a tile that needs too much shared memory
                rows.append([name, f"left out: {first_line(error)}"])
                continue
            rows.append([name, f"{1e6 * taken:.1f}"])
            if least is None or taken < least * (1 - _LEAST_GAIN):
                best, least = tiles, taken
        self.backend.tiles = best
        print(table([title, "µs"], rows), end="\n\n", flush=True)

    def tune_products(self, kind: Kind) -> None:
        layer = layer_products(self.cases, "4-bit" if kind == "quantized" else None)
        products = [(case, case.build(self.backend)) for case in layer[2:]]  # the widest, and the deepest
        for rung, tile in enumerate(getattr(self.backend.tiles, kind)):
            rows = min(max(tile.rows, 2 * tile.least // SHAPES.hidden), PROMPT)
            inputs = [[self.cases.random(rows, width) for width in case.widths] for case, _ in products]
            expected = self._results(products, inputs, rung=0)
            measure = partial(self._measure_products, products, inputs, expected, rung)
            self.choose(
                f"{kind.capitalize()}, {rows} rows", _product_candidates(self.backend.tiles, kind, rung), measure
            )
        if kind == "quantized":
            candidates = _scaled(self.backend.tiles, "split_outputs")
            self.choose("The split, 1 row", candidates, partial(self._measure_split, *products[-1]))

    def tune_attention(self) -> None:
        tiles = self.backend.tiles
        candidates = _scaled(tiles, "lanes", "keys", "run", "partitions", "programs")
        for stages in {max(tiles.key_stages - 2, 1), tiles.key_stages + 2} - {tiles.key_stages}:
            candidates[f"key_stages={stages}"] = replace(tiles, key_stages=stages)
        possible = {name: each for name, each in candidates.items() if each.run >= each.keys >= 16}
        self.choose("Attention: the geometric mean of decoding and a prompt", possible, self._measure_attention)

    def _with_only(self, rung: int) -> TritonBackend:
        backend = TritonBackend(self.backend.dtype, DEVICE)
        backend.tiles = self.backend.tiles.only(rung)
        return backend

    def _results(self, products: Products, inputs: list[list[torch.Tensor]], rung: int) -> list[torch.Tensor]:
        backend = self._with_only(rung)
        return [backend.compile(function)(*own)[0] for (_, function), own in zip(products, inputs, strict=True)]

    def _measure_products(
        self, products: Products, inputs: list[list[torch.Tensor]], expected: list[torch.Tensor], rung: int
    ) -> float:
        if not all(map(torch.equal, self._results(products, inputs, rung), expected)):
            raise MismatchError("it gives other bits")
        return sum(pass_seconds(self._with_only(rung), self.cases, *each, len(expected[0])) for each in products)

    def _measure_split(self, case: Case, function: Function) -> float:
        check_case(self.backend, self.cases, case)
        return pass_seconds(self.backend, self.cases, case, function, rows=1)

    def _measure_attention(self) -> float:
        case = self.cases.attention("attention")
        check_case(self.backend, self.cases, case)
        time = partial(pass_seconds, self.backend, self.cases, case, case.build(self.backend))
        return geometric_mean([time(1, context=PROMPT), time(1, STREAMS, context=PROMPT), time(PROMPT)])


def _scaled(tiles: Tiles, *fields: str) -> dict[str, Tiles]:
    """With one field halved or doubled."""
    values = [(field, getattr(tiles, field) * halves // 2) for field in fields for halves in (1, 4)]
    return {f"{field}={value}": replace(tiles, **{field: value}) for field, value in values if value}


def _product_candidates(tiles: Tiles, kind: Kind, rung: int) -> dict[str, Tiles]:
    ladder, candidates = getattr(tiles, kind), {}
    narrowest = min(tile.outputs for tile in ladder)  # below that, the instruction might change
    shallowest = LEAST_DEPTH if kind == "quantized" else 32
    for tile in _neighbours(ladder[rung]):
        if tile.outputs >= narrowest and shallowest <= tile.depth <= tiles.least_part and tile.stages > 1:
            name = f"{tile.outputs} outputs, {tile.depth} deep, {tile.warps} warps, {tile.stages} stages"
            candidates[name] = replace(tiles, **{kind: (*ladder[:rung], tile, *ladder[rung + 1 :])})
    return candidates


def _neighbours(tile: Tile) -> Iterator[Tile]:
    yield tile._replace(outputs=tile.outputs // 2, warps=4)
    yield tile._replace(outputs=tile.outputs * 2, warps=8)
    yield tile._replace(depth=tile.depth // 2, stages=tile.stages + 1)
    yield tile._replace(depth=tile.depth * 2, stages=max(tile.stages - 1, 2))
    yield tile._replace(warps=8 if tile.warps == 4 else 4)
    yield tile._replace(stages=tile.stages - 1)
    yield tile._replace(stages=tile.stages + 1)


@torch.no_grad()
def main() -> None:
    cases = new_cases()
    tuner = Tuner(TritonBackend(torch.bfloat16, DEVICE), cases)
    tuner.tune_products("dense")
    tuner.tune_products("quantized")
    tuner.tune_attention()
    print(f'```python\n"{architecture_of(torch.device(DEVICE))}": {pformat(tuner.backend.tiles, width=110)},\n```')


if __name__ == "__main__":
    main()
