"""The portable kernels on 64-bit Arm, under emulation."""

import platform
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from draftwire.engine.backends.cpu import kernels
from draftwire.engine.backends.cpu.kernels import _native

SOURCES = Path(kernels.__file__).parent
ARM = "aarch64-linux-gnu-"

pytestmark = pytest.mark.skipif(
    platform.machine() != "x86_64" or not (shutil.which(f"{ARM}gcc") and shutil.which("qemu-aarch64")),
    reason="this needs x86-64 with gcc-aarch64-linux-gnu and qemu-user",
)


def build(folder, compiler, instruction_set, optimization="-O3"):
    sources = Path(__file__).with_name("every_kernel.c"), SOURCES / "pool.c", SOURCES / f"isa_{instruction_set}.c"
    flags = optimization, "-ffp-contract=off", "-fno-math-errno", "-pthread", "-static", f"-DRUN=run_{instruction_set}"
    subprocess.run([compiler, *flags, f"-I{SOURCES}", *sources, "-lm", "-o", folder / "program"], check=True)
    return folder / "program"


@pytest.fixture(scope="module")
def arm_program(tmp_path_factory):
    return build(tmp_path_factory.mktemp("arm"), f"{ARM}gcc", "portable")


def test_arm_gives_the_same_bits(arm_program, tmp_path):
    here = subprocess.check_output([build(tmp_path, "gcc", _native.instruction_sets()[0], "-O1")])
    values = np.frombuffer(here, np.float32)
    assert np.isfinite(values).all() and len(np.unique(values)) > 0.9 * len(values) > 10_000
    assert subprocess.check_output(["qemu-aarch64", "-cpu", "cortex-a72", arm_program]) == here
    with_dot_product = build(tmp_path, f"{ARM}gcc", "dotprod")
    assert subprocess.check_output(["qemu-aarch64", "-cpu", "neoverse-n1", with_dot_product]) == here
    assert "sdot" in subprocess.check_output([f"{ARM}objdump", "--disassemble=grouped_4", with_dot_product], text=True)


@pytest.mark.parametrize("function", ["strip_task", "score_tile", "mix_tile"])
def test_the_multiply_adds_are_neon_vectors(arm_program, function):
    code = subprocess.check_output([f"{ARM}objdump", f"--disassemble={function}", arm_program], text=True)
    assert len(re.findall(r"fmla\s+v\d+\.4s", code)) > 100
    assert "fmadd" not in code
