"""How the kernels cut up their work. That decides the order of every sum, and so is part of a replica's identity."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import torch
import triton
import xxhash

from draftwire.engine.backends.triton.launching import INTERPRETED

INTERPRETER = "interpreter"
LEAST_DEPTH = 64  # for 16-bit quantized products, since mma.sync may add the inputs of such a stretch out of order


class Tile(NamedTuple):
    """What one program of a matrix product computes. All tiles give the same bits: see `kernels/product.py`."""

    rows: int
    outputs: int
    depth: int  # inputs that are loaded at a time
    warps: int
    stages: int  # loads that are under way at once
    least: int = 0  # rows times outputs of a product. With fewer, this tile would leave most of the GPU idle.
    spread: bool = False  # whether each part of a split sum has a program of its own


Ladder = tuple[Tile, ...]  # by ascending rows


def tile_for(ladder: Ladder, rows: int, outputs: int) -> Tile:
    chosen = ladder[0]
    for tile in ladder[1:]:
        if rows > chosen.rows and rows * outputs >= tile.least:
            chosen = tile
    return chosen


@dataclass(frozen=True)
class Tiles:
    """Chosen to fit registers and shared memory. None has been timed: `benchmarks/gpu/tiles.py` does that.

    The defaults fit the 99 KiB of shared memory that every NVIDIA GPU has from Ampere on.
    """

    dense: Ladder = (
        Tile(rows=16, outputs=64, depth=128, warps=4, stages=4),
        Tile(rows=64, outputs=64, depth=64, warps=4, stages=4),
        Tile(rows=128, outputs=128, depth=32, warps=8, stages=4, least=1 << 20),
    )
    quantized: Ladder = (
        Tile(rows=16, outputs=64, depth=256, warps=4, stages=3, spread=True),
        Tile(rows=32, outputs=128, depth=128, warps=4, stages=3, spread=True),
        Tile(rows=64, outputs=128, depth=128, warps=8, stages=3, least=1 << 20),
    )
    split_outputs: int = 16384  # a quantized matrix with fewer outputs has its sums split, to make up for them
    least_part: int = 512  # inputs of a part of a split sum, which every depth must divide
    # `HELD` in `kernels/weights.py`, as Triton chooses it: for most matrices, and for those with an array of bytes.
    held: tuple[int, int] = (4, 8)
    lanes: int = 64  # of attention: rows times the query heads that share a KV head
    keys: int = 32  # in a tile
    key_stages: int = 5  # half of which go to the pages' numbers, so 5 has two tiles under way
    crowded_warps: int = 8  # of attention to a wide latent or with an indexer, whose registers would spill with 4
    run: int = 256  # keys, in whole tiles. A longer run has fewer sums to join, and a shorter one uses more programs.
    partitions: int = 16  # run r of a sequence's keys is summed in partition r % partitions
    state_columns: int = 32  # of linear attention
    elements: int = 1024  # for a program of a kernel that multiplies no matrices
    programs: int = 16  # that share out a pass's sequences
    # For the kernels that multiply. Left to itself, NVIDIA's assembler spills a few registers to fit more programs.
    options: Mapping[str, int] = field(default_factory=lambda: {"maxnreg": 255})

    def only(self, rung: int) -> "Tiles":
        """With the same tile for every product, whatever its size. A ladder that is too short gives its last."""
        return replace(self, dense=self.dense[: rung + 1][-1:], quantized=self.quantized[: rung + 1][-1:])

    @property
    def rungs(self) -> range:
        return range(max(len(self.dense), len(self.quantized)))


TILES = {
    "sm_80": Tiles(
        dense=(
            Tile(rows=16, outputs=32, depth=256, warps=4, stages=4),
            Tile(rows=64, outputs=64, depth=128, warps=4, stages=4),
            Tile(rows=128, outputs=128, depth=64, warps=8, stages=3, least=1 << 20),
            Tile(rows=256, outputs=128, depth=32, warps=8, stages=4, least=1 << 22),
        ),
        lanes=32,
        keys=64,
    ),
    # With 64 outputs or more, every tile multiplies with wgmma. With fewer, it would take mma.sync.
    "sm_90": Tiles(
        dense=(
            Tile(rows=16, outputs=64, depth=128, warps=4, stages=5),
            Tile(rows=64, outputs=64, depth=128, warps=4, stages=5),
            Tile(rows=128, outputs=128, depth=64, warps=8, stages=4, least=1 << 20),
            Tile(rows=256, outputs=128, depth=64, warps=8, stages=4, least=1 << 22),
        ),
        quantized=(
            Tile(rows=16, outputs=64, depth=256, warps=4, stages=3, spread=True),
            Tile(rows=64, outputs=128, depth=128, warps=8, stages=4, spread=True),
            Tile(rows=128, outputs=128, depth=64, warps=8, stages=4, least=1 << 20),
        ),
        held=(2, 2),
        keys=64,
    ),
    "gfx942": Tiles(
        dense=(
            Tile(rows=16, outputs=32, depth=256, warps=2, stages=2),
            Tile(rows=64, outputs=64, depth=128, warps=4, stages=2),
            Tile(rows=128, outputs=128, depth=64, warps=4, stages=2, least=1 << 21),
        ),
        quantized=(
            Tile(rows=16, outputs=64, depth=128, warps=4, stages=2, spread=True),
            Tile(rows=64, outputs=64, depth=64, warps=4, stages=2, spread=True),
            Tile(rows=64, outputs=128, depth=64, warps=4, stages=2, least=1 << 21),
        ),
        split_outputs=32768,
        held=(4, 4),
        keys=64,
        key_stages=1,
        crowded_warps=4,
        state_columns=16,
        options={"matrix_instr_nonkdim": 16},  # or else the tile's size picks the instruction
    ),
    # It pays by the program. Its attention tiles are small, so that short sequences cross them.
    INTERPRETER: Tiles(
        dense=(Tile(rows=32, outputs=256, depth=128, warps=4, stages=1),),
        quantized=(Tile(rows=32, outputs=256, depth=128, warps=4, stages=1),),
        keys=16,
        run=16,
        partitions=2,
        state_columns=64,
        elements=1 << 14,
        programs=1,
    ),
}


def architecture_of(device: torch.device) -> str:
    if INTERPRETED:
        return INTERPRETER
    properties = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return str(properties.gcnArchName).partition(":")[0]
    return f"sm_{properties.major}{properties.minor}"


def choose_tiles(architecture: str, dtype: torch.dtype) -> Tiles:
    if architecture == INTERPRETER:  # which can rehearse a GPU's tiles
        architecture = os.environ.get("INTERPRET_TILES_OF", INTERPRETER)
    tiles = TILES.get("gfx942" if architecture.startswith("gfx") else architecture, Tiles())
    if dtype == torch.float32 and architecture != INTERPRETER:  # no tensor core multiplies it exactly
        ladder = (Tile(rows=16, outputs=32, depth=32, warps=4, stages=2),)
        return replace(tiles, dense=ladder, quantized=ladder, lanes=16, keys=16, key_stages=1)
    return tiles


def describe_arithmetic(architecture: str, tiles: Tiles) -> str:
    folder = Path(__file__).parent
    sources = [*sorted(folder.glob("kernels/*.py")), folder / "columns.py", folder / "triton_ops.py"]
    digest = xxhash.xxh3_64_hexdigest(b"".join([repr(tiles).encode(), *map(Path.read_bytes, sources)]))
    return f"{architecture}, Triton {triton.__version__}, kernels and tiles {digest[:8]}"
