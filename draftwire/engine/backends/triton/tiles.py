"""How the kernels cut up their work. That decides the order of every sum, and so is part of a replica's identity."""

from dataclasses import dataclass, replace
from pathlib import Path

import torch
import triton
import xxhash

from draftwire.engine.backends.triton.launching import INTERPRETED

INTERPRETER = "interpreter"


@dataclass(frozen=True)
class Tiles:
    """Chosen to fit registers and shared memory. None has been timed."""

    rows: int = 32  # of a matrix product
    columns: int = 32  # twice as many in a matrix that is wide enough to fill the GPU with those
    depth: int = 128
    stages: int = 4  # tiles that are being loaded at once
    lanes: int = 64  # of attention: rows times the query heads that share a KV head
    keys: int = 32
    partitions: int = 16  # tile t of a sequence's keys is summed in partition t % partitions
    state_columns: int = 32  # of linear attention
    elements: int = 1024  # for a program of a kernel that multiplies no matrices
    programs: int = 16  # that share out a pass's sequences
    registers: int | None = 255  # for a thread. Left to itself, NVIDIA's assembler spills a few to fit more programs.

    @property
    def limits(self) -> dict[str, int]:
        """Options for the kernels that multiply."""
        return {"maxnreg": self.registers} if self.registers else {}


def architecture_of(device: torch.device) -> str:
    if INTERPRETED:
        return INTERPRETER
    properties = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return str(properties.gcnArchName).partition(":")[0]
    return f"sm_{properties.major}{properties.minor}"


def choose_tiles(architecture: str, dtype: torch.dtype) -> Tiles:
    if architecture == INTERPRETER:
        # It pays by the program. Its attention tiles are small, so that short sequences cross them.
        return Tiles(32, 256, 64, lanes=64, keys=16, partitions=2, state_columns=64, elements=1 << 14, programs=1)
    tiles = Tiles(rows=64, keys=64) if architecture == "sm_90" else Tiles()
    if architecture.startswith("gfx"):
        tiles = Tiles(depth=64, stages=2, keys=64, state_columns=16, registers=None)
    if dtype == torch.float32:  # which no tensor core multiplies exactly
        return replace(tiles, rows=16, depth=32, stages=2, lanes=16, keys=16)
    return tiles


def describe_arithmetic(architecture: str, tiles: Tiles) -> str:
    folder = Path(__file__).parent
    sources = [*sorted(folder.glob("kernels/*.py")), folder / "columns.py", folder / "triton_ops.py"]
    digest = xxhash.xxh3_64_hexdigest(b"".join([repr(tiles).encode(), *map(Path.read_bytes, sources)]))
    return f"{architecture}, Triton {triton.__version__}, kernels and tiles {digest[:8]}"
