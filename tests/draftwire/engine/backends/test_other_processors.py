"""Instruction sets that this processor may lack: Arm's under emulation, and AVX-VNNI in AVX-512's encoding."""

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

needs_tools = pytest.mark.skipif(
    platform.machine() != "x86_64" or not (shutil.which(f"{ARM}gcc") and shutil.which("qemu-aarch64")),
    reason="this needs x86-64 with gcc-aarch64-linux-gnu and qemu-user",
)
pytestmark = [pytest.mark.compilers, needs_tools]


def build(folder, compiler, instruction_set, *flags):
    """-Og compiles several times faster than -O3, and the bits do not depend on it."""
    sources = Path(__file__).with_name("every_kernel.c"), SOURCES / "pool.c", SOURCES / f"isa_{instruction_set}.c"
    flags += "-ffp-contract=off", "-fno-math-errno", "-pthread", "-static", f"-DRUN=run_{instruction_set}"
    subprocess.run([compiler, *flags, f"-I{SOURCES}", *sources, "-lm", "-o", folder / "program"], check=True)
    return folder / "program"


@pytest.fixture(scope="module")
def arm_program(tmp_path_factory):
    return build(tmp_path_factory.mktemp("arm"), f"{ARM}gcc", "portable", "-O3")


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    output = subprocess.check_output([build(tmp_path_factory.mktemp("here"), "gcc", "avx2", "-Og")])
    values = np.frombuffer(output, np.float32)
    assert np.isfinite(values).all() and len(np.unique(values)) > 0.9 * len(values) > 10_000
    return output


def test_arm_gives_the_same_bits(arm_program, expected):
    assert subprocess.check_output(["qemu-aarch64", "-cpu", "cortex-a72", arm_program]) == expected


@pytest.mark.parametrize(("name", "cpu", "instruction"), [("dotprod", "neoverse-n1", "sdot"), ("i8mm", "max", "smmla")])
def test_arms_extensions_give_the_same_bits(name, cpu, instruction, expected, tmp_path):
    program = build(tmp_path, f"{ARM}gcc", name, "-Og")
    assert subprocess.check_output(["qemu-aarch64", "-cpu", cpu, program]) == expected
    for function in "grouped_4", "k_quant_4":
        assert instruction in subprocess.check_output(
            [f"{ARM}objdump", f"--disassemble={function}", program], text=True
        )


@pytest.mark.skipif("avx512" not in _native.instruction_sets(), reason="this needs AVX-512 with VNNI")
def test_avx_vnni_gives_the_same_bits(expected, tmp_path):
    program = build(tmp_path, "gcc", "avxvnni", "-Og", '-DVNNI_ENCODING="%{evex%} "')
    assert subprocess.check_output([program]) == expected


@pytest.mark.parametrize("function", ["strip_task", "score_tile", "mix_tile"])
def test_the_multiply_adds_are_neon_vectors(arm_program, function):
    code = subprocess.check_output([f"{ARM}objdump", f"--disassemble={function}", arm_program], text=True)
    assert len(re.findall(r"fmla\s+v\d+\.4s", code)) > 100
    assert "fmadd" not in code
