"""The kernels give the same bits from either compiler, and the product runs without them."""

import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from draftwire.engine.backends.cpu import cpu_backend, cpu_program, kernels
from draftwire.engine.runner import Segment
from draftwire.errors import ConfigError
from tests.draftwire.engine.backends.test_quantized import product, random_matrix
from tests.support.models import TARGET, load_runner, start_sequence

ROOT = Path(__file__).parents[4]


def build(folder, compiler, flags=""):
    command = [sys.executable, "setup.py", "-q", "build_ext", f"--build-lib={folder}", f"--build-temp={folder}"]
    subprocess.run(command, cwd=ROOT, check=True, env={**os.environ, "CC": compiler, "CFLAGS": flags})
    return next(folder.rglob("_native*.so"), None)


def logits(dtype, quantization, activations, instruction_set):
    runner = load_runner(TARGET, cpu_backend.CpuBackend(dtype, quantization, 2, instruction_set, activations))
    return runner.run([Segment(start_sequence(runner), range(50), outputs=50)]).logits.numpy()


@pytest.mark.compilers
@pytest.mark.skipif(not shutil.which("clang"), reason="clang is not installed")
def test_clang_builds_kernels_with_the_same_bits(tmp_path, monkeypatch):
    formats = [(torch.float32, "none"), (torch.bfloat16, "none"), (torch.float16, "int8"), (torch.float16, "int4")]
    formats = [(*format, "int16") for format in formats] + [(*format, "int8") for format in formats[2:]]
    expected = [logits(*format, "auto") for format in formats]
    k_quants, x = [random_matrix(name, 64, 256) for name in ("Q4_K", "Q5_K", "Q6_K")], torch.randn(9, 256)
    products = product(x, k_quants)
    spec = importlib.util.spec_from_file_location("_native", build(tmp_path, "clang", "-Wall -Werror"))
    module = importlib.util.module_from_spec(spec)
    for user in (cpu_backend, cpu_program):
        monkeypatch.setattr(user, "_native", module)
    for instruction_set in module.instruction_sets():
        np.testing.assert_array_equal([logits(*format, instruction_set) for format in formats], expected)
        assert torch.equal(product(x, k_quants, kernels=instruction_set), products)


def test_the_build_succeeds_without_a_compiler(tmp_path):
    assert build(tmp_path, "false") is None


def test_without_the_kernels_it_runs_on_torch_only_when_told(cluster, monkeypatch):
    expected = cluster.client().complete("Hello", temperature=0, max_tokens=16).token_ids
    monkeypatch.delattr(kernels, "_native")
    monkeypatch.setitem(sys.modules, "draftwire.engine.backends.cpu.kernels._native", None)
    for service in (cluster.target, cluster.drafter):
        with pytest.raises(ConfigError, match=r"were not built.*--runner torch"):
            service(private=True)
    client = cluster.client(cluster.target(private=True, runner="torch"))
    assert client.complete("Hello", temperature=0, max_tokens=16).token_ids == expected
    with pytest.raises(ConfigError, match="int8 needs the native CPU runner"):
        cluster.target(private=True, quantization="int8")
