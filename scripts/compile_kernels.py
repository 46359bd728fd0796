"""Compiles every Triton kernel for a GPU that need not be present, and fails if one would not run well on it.

    python scripts/compile_kernels.py sm_90 [--variants]

The kernels are those that the operations really launch at an 8B model's shapes, on tensors that have no memory.
"""

import argparse
import inspect
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from importlib import import_module
from pkgutil import iter_modules
from types import SimpleNamespace
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget

from draftwire.engine.backends.shapes import Shapes
from draftwire.engine.backends.torch.device_sampler import RowSettings
from draftwire.engine.backends.triton import kernels
from draftwire.engine.backends.triton.checks.cases import Cases
from draftwire.engine.backends.triton.checks.large_model import EIGHT_B
from draftwire.engine.backends.triton.checks.passes import Passes
from draftwire.engine.backends.triton.kernels.sampling import largest, noisy_scores
from draftwire.engine.backends.triton.launching import INTERPRETED, Launch, handing_launches_to
from draftwire.engine.backends.triton.triton_backend import TritonBackend
from draftwire.engine.models.layers.ops import Routing

# Each with the most shared memory that one program may have, in KiB.
ARCHITECTURES = {
    "sm_80": (GPUTarget("cuda", 80, 32), 163),
    "sm_86": (GPUTarget("cuda", 86, 32), 99),
    "sm_90": (GPUTarget("cuda", 90, 32), 227),
    "gfx942": (GPUTarget("hip", "gfx942", 64), 64),
}
_DENSE = replace(EIGHT_B, routing=None, recurrent=None, quantized=False)
_GROUPED = Routing(8, sigmoid=True, groups=8, kept_groups=4)
VARIANTS = {
    "float16": (replace(EIGHT_B, recurrent=None), torch.float16),
    "float32": (_DENSE, torch.float32),
    "heads of 64": (replace(_DENSE, head_size=64, kv_heads=32, routing=_GROUPED), torch.bfloat16),
    "heads of 256": (replace(_DENSE, head_size=256, heads=16, vocabulary=262144), torch.bfloat16),
}
_META = torch.device("meta")


@dataclass(frozen=True)
class Usage:
    registers: int
    spilled: int  # bytes for each thread
    shared: int
    multiplies: bool
    instruction: str  # of the tensor cores, if it has any

    @classmethod
    def of(cls, built: Any) -> "Usage":
        if "ptx" in built.asm:
            with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
                file.write(built.asm["cubin"])
                file.flush()
                listing = subprocess.check_output(
                    [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True
                )
            assembly, fields = built.asm["ptx"], ("REG:", "STACK:")
        else:
            listing = assembly = built.asm["amdgcn"]
            fields = r"\.vgpr_count:", r"\.private_segment_fixed_size:"
        registers, spilled = (int(re.findall(rf"{field}\s*(\d+)", listing)[0]) for field in fields)
        instructions = re.findall(r"wgmma(?=\.mma_async)|mma\.sync|v_mfma", assembly)
        return cls(registers, spilled, built.metadata.shared, "tt.dot" in built.asm["ttir"], "".join(instructions[:1]))

    def faults(self, shared_kib: int, dtype: torch.dtype) -> Iterator[str]:
        if self.spilled:
            yield f"spills {self.spilled} bytes"
        if self.shared > shared_kib << 10:
            yield f"needs more than the {shared_kib} KiB of shared memory"
        if self.multiplies and not self.instruction and dtype != torch.float32:
            yield "multiplies without tensor cores"


def launches(architecture: str, shapes: Shapes, dtype: torch.dtype, rows: int) -> list[tuple[str, Launch]]:
    """Each with the name of its case."""
    backend, cases = TritonBackend(dtype, "meta", architecture=architecture), Cases(shapes, dtype, _META, brief=False)
    found: list[tuple[str, Launch]] = []

    def collecting(name: str) -> Any:
        return handing_launches_to(lambda launch: found.append((name, launch)))

    for case in cases:
        with collecting(case.name):
            passes = Passes(backend, case.build(backend), cases.cache_shape, 1, rows)
            passes.run([cases.random(rows, width) for width in case.widths], (0, rows, ()))
    if shapes.quantized:
        with collecting("the embedding, 4-bit"):
            backend.embedding(cases.quantized("4-bit", shapes.inner, shapes.hidden))(range(rows))
    with collecting("the sampler"):
        reals, integers = torch.empty(rows, 3, device=_META), torch.empty(rows, 4, dtype=torch.int64, device=_META)
        settings = RowSettings(reals, integers, any_noisy=True, any_truncated=True)
        largest(noisy_scores(cases.random(rows, shapes.vocabulary), settings), torch.empty(rows, device=_META), rows)
    return found


def build(launch: Launch) -> Any:
    return launch.kernel.warmup(*launch.arguments, grid=launch.grid, **launch.constants)


def check(architecture: str, title: str, shapes: Shapes, dtype: torch.dtype, seen: dict[str, str]) -> int:
    """Print a line for each kernel that is not yet in `seen`, and return the number of faults."""
    count = 0
    one, many = (launches(architecture, shapes, dtype, rows) for rows in (1, 48))
    for (name, launch), (_, in_a_batch) in zip(one, many, strict=True):
        built = build(launch)
        if built.hash in seen:
            continue
        seen[built.hash], usage = built.name, Usage.of(built)
        faults = list(usage.faults(ARCHITECTURES[architecture][1], dtype))
        if build(in_a_batch).hash != built.hash:
            faults.append("is compiled anew for another number of rows")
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
    faults = sum(check(options.architecture, title, *setting, seen) for title, setting in settings.items())
    for name in launchable_kernels() - set(seen.values()):
        print(f"FAULT: no case launches {name}")
        faults += 1
    print(f"{options.architecture}, Triton {triton.__version__}: {len(seen)} kernels, {faults} faults")
    sys.exit(bool(faults))


if __name__ == "__main__":
    main()
