"""Compiles every Triton kernel for a GPU that need not be present, and fails if one would not run well on it.

    python scripts/compile_kernels.py sm_90 [--variants]

The kernels are those that the operations really launch at an 8B model's shapes, on tensors that have no memory.
Without --variants, the experts and the rarer quantized forms are compiled with their first tile alone, and no gate.
"""

import argparse
import inspect
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path
from pkgutil import iter_modules
from types import SimpleNamespace
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget

from draftwire.engine.backends.shapes import Shapes
from draftwire.engine.backends.torch.device_sampler import RowSettings
from draftwire.engine.backends.triton import kernels
from draftwire.engine.backends.triton.checks.cases import FORMS, Cases
from draftwire.engine.backends.triton.checks.large_model import EIGHT_B
from draftwire.engine.backends.triton.checks.passes import Passes
from draftwire.engine.backends.triton.kernels.sampling import largest, noisy_scores
from draftwire.engine.backends.triton.launching import INTERPRETED, Launch, handing_launches_to
from draftwire.engine.backends.triton.tiles import LEAST_DEPTH
from draftwire.engine.backends.triton.triton_backend import TritonBackend
from draftwire.engine.models.layers.ops import AttentionShape, Routing

# Each with the most shared memory that one program may have, in KiB.
ARCHITECTURES = {
    "sm_80": (GPUTarget("cuda", 80, 32), 163),
    "sm_86": (GPUTarget("cuda", 86, 32), 99),
    "sm_90": (GPUTarget("cuda", 90, 32), 227),
    "gfx942": (GPUTarget("hip", "gfx942", 64), 64),
}
_DENSE = replace(EIGHT_B, routing=None, further=(), quantized=False)
_GROUPED = Routing(8, sigmoid=True, groups=8, kept_groups=4)
VARIANTS = {
    "float16": (replace(EIGHT_B, further=()), torch.float16),
    "float32": (_DENSE, torch.float32),
    "heads of 64": (replace(_DENSE, head_size=64, kv_heads=32, routing=_GROUPED), torch.bfloat16),
    "a latent": (replace(_DENSE, further=(AttentionShape(128, 1, 576, has_values=False),)), torch.bfloat16),
    "heads of 256": (replace(_DENSE, head_size=256, heads=16, vocabulary=262144), torch.bfloat16),
    "heads of 512": (replace(_DENSE, further=(AttentionShape(16, 1, 512),)), torch.bfloat16),
}
_META = torch.device("meta")
_COMMON = {"the product", "the gated product", "the product, 4-bit", "the gated product, 4-bit"}
_RAREST = {f"the gated product, {name}" for name in FORMS} - _COMMON


@dataclass(frozen=True)
class Usage:
    registers: int
    spilled: int  # bytes for each thread
    shared: int
    multiplies: bool
    instruction: str  # of the tensor cores, if it has any
    held: int  # consecutive inputs that a thread gives that instruction, which decides the ones that it adds together
    loop: str  # NVIDIA's machine code of the innermost loop that has the instruction

    @classmethod
    def of(cls, built: Any) -> "Usage":
        multiplies, loop = "tt.dot" in built.asm["ttir"], ""
        if "ptx" in built.asm:
            listing = _dump(built.asm["cubin"], "-res-usage", *["-sass"] * multiplies)
            assembly, fields, loop = built.asm["ptx"], ("REG:", "STACK:"), _multiplying_loop(listing)
        else:
            listing = assembly = built.asm["amdgcn"]
            fields = r"\.vgpr_count:", r"\.private_segment_fixed_size:"
        registers, spilled = (int(re.findall(rf"{field}\s*(\d+)", listing)[0]) for field in fields)
        instructions = set(re.findall(r"wgmma(?=\.mma_async)|mma\.sync|v_mfma\w*", assembly))
        return cls(
            registers=registers,
            spilled=spilled,
            shared=built.metadata.shared,
            multiplies=multiplies,
            instruction=" ".join(sorted(instructions)),
            held=max(map(int, re.findall(r"kWidth = (\d+)", built.asm["ttgir"])), default=0),
            loop=loop,
        )

    def faults(self, launch: Launch, shared_kib: int, dtype: torch.dtype) -> Iterator[str]:
        if self.spilled:
            yield f"spills {self.spilled} bytes"
        if self.shared > shared_kib << 10:
            yield f"needs more than the {shared_kib} KiB of shared memory"
        if dtype == torch.float32:
            return
        if self.multiplies and not self.instruction:
            yield "multiplies without tensor cores"
        if self.loop and ("LDGSTS" not in self.loop or "DEPBAR.LE SB0, 0x0" in self.loop):
            yield "has no loads under way while it multiplies"
        depth = launch.constants.get("DEPTH", 0)
        if self.loop and 0 < depth < 8 * self.held:
            yield "is too shallow to add its inputs in the usual order"
        # The shallowest tiles have so few factors that Triton may load them through registers.
        # IQ3_S cannot look its grid up before it has loaded the rows' numbers.
        if (
            depth > LEAST_DEPTH
            and launch.constants.get("VALUES") != "iq3"
            and re.search(r"\b(STS|STSM|LDG)\b", self.loop)
        ):
            yield "loads an operand late, or passes one through shared memory after expanding it"


def _dump(cubin: bytes, *options: str) -> str:
    tools = triton.knobs.nvidia
    variables = {**os.environ, "NVDISASM_PATH": str(Path(tools.nvdisasm.path).parent)}
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [tools.cuobjdump.path, *options, file.name]
        return subprocess.run(command, env=variables, capture_output=True, text=True, check=True).stdout


def _multiplying_loop(listing: str) -> str:
    code = {int(address, 16): text for address, text in re.findall(r"/\*([0-9a-f]{4,})\*/ +(.*?);", listing)}
    loops = []
    for end, text in code.items():
        if branch := re.search(r"BRA.* 0x([0-9a-f]+)", text):
            loops.append("\n".join(code[address] for address in range(int(branch[1], 16), end, 16)))
    # One that stores results is an outer loop, whose inner one has been unrolled.
    return min((loop for loop in loops if "MMA" in loop and "STG" not in loop), key=len, default="")


def launches(
    architecture: str, shapes: Shapes, dtype: torch.dtype, rows: int, *, every_tile: bool
) -> list[tuple[str, Launch]]:
    """Each with the name of its case."""
    backend, cases = TritonBackend(dtype, "meta", architecture=architecture), Cases(shapes, dtype, _META, brief=False)
    tiles = backend.tiles
    found: list[tuple[str, Launch]] = []

    def collecting(name: str) -> Any:
        return handing_launches_to(lambda launch: found.append((name, launch)))

    for case in cases:
        if case.name in _RAREST and not every_tile:
            continue
        function = case.build(backend)
        for rung in tiles.rungs if case.weight_bytes and (every_tile or case.name in _COMMON) else [0]:
            backend.tiles = tiles.only(rung)
            with collecting(case.name):
                passes = Passes(backend, function, case.cache, 1, rows)
                passes.run([cases.random(rows, width) for width in case.widths], (0, rows, ()))
    if shapes.quantized:
        with collecting("the embedding, 4-bit"):
            backend.embedding(cases.quantized("4-bit", shapes.inner, shapes.hidden))(range(rows))
    with collecting("a commit"):
        backend.cache(backend.plan(cases.attention("attention").cache), rows).copy([range(1, rows + 1)], [range(rows)])
    with collecting("the sampler"):
        reals, integers = torch.empty(rows, 3, device=_META), torch.empty(rows, 3, dtype=torch.int64, device=_META)
        settings = RowSettings(reals, integers, any_noisy=True, any_truncated=True)
        largest(noisy_scores(cases.random(rows, shapes.vocabulary), settings), torch.empty(rows, device=_META), rows)
    return found


def build(launch: Launch) -> Any:
    return launch.kernel.warmup(*launch.arguments, grid=launch.grid, **launch.constants)


def check(
    architecture: str, title: str, shapes: Shapes, dtype: torch.dtype, seen: dict[str, str], *, every_tile: bool
) -> int:
    """Print a line for each kernel that is not yet in `seen`, and return the number of faults."""
    count = 0
    orders: dict[str, tuple[str, int]] = {}  # of each case's first product
    one, many = (launches(architecture, shapes, dtype, rows, every_tile=every_tile) for rows in (1, 48))
    for (name, launch), (_, in_a_batch) in zip(one, many, strict=True):
        built = build(launch)
        if built.hash in seen:
            continue
        seen[built.hash], usage = built.name, Usage.of(built)
        faults = list(usage.faults(launch, ARCHITECTURES[architecture][1], dtype))
        if build(in_a_batch).hash != built.hash:
            faults.append("is compiled anew for another number of rows")
        if built.name == "_product":
            order = usage.instruction, usage.held
            if orders.setdefault(name, order) != order:
                faults.append("adds in another way than with the first tile")
            name += " ({ROWS} rows by {COLUMNS} outputs)".format(**launch.constants)
        figures = f"{usage.registers:3} registers {usage.shared / 1024:4.0f} KiB shared {usage.instruction:8}"
        print(f"{architecture} {title:12} {built.name:13} {figures} {name}", *(f"FAULT: {each}" for each in faults))
        count += len(faults)
    return count


def launchable_kernels() -> set[str]:
    """Those that some function launches, as opposed to their helpers."""
    names = set()
    for module in iter_modules(kernels.__path__, f"{kernels.__name__}."):
        names |= set(re.findall(r"launch\(\s*(\w+)", inspect.getsource(import_module(module.name))))
    return names


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("architecture", choices=ARCHITECTURES)
    parser.add_argument("--variants", action="store_true", help=f"also {', '.join(VARIANTS)}")
    options = parser.parse_args()
    if INTERPRETED:
        parser.error("nothing is compiled while TRITON_INTERPRET is set")
    target = ARCHITECTURES[options.architecture][0]
    absent_gpu = SimpleNamespace(
        get_current_target=lambda: target, get_current_device=lambda: 0, get_current_stream=lambda device: 0
    )
    triton.runtime.driver.set_active(absent_gpu)

    seen: dict[str, str] = {}
    settings = {"bfloat16": (EIGHT_B, torch.bfloat16), **(VARIANTS if options.variants else {})}
    faults = 0
    for title, (shapes, dtype) in settings.items():
        faults += check(options.architecture, title, shapes, dtype, seen, every_tile=options.variants)
    for name in launchable_kernels() - set(seen.values()):
        print(f"FAULT: no case launches {name}")
        faults += 1
    print(f"{options.architecture}, Triton {triton.__version__}: {len(seen)} kernels, {faults} faults")
    sys.exit(bool(faults))


if __name__ == "__main__":
    main()
