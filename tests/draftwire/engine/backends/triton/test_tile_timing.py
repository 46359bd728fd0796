"""`benchmarks/gpu/tiles.py`, with times that are made up."""

import pytest
import torch

from benchmarks.gpu import tiles as script
from draftwire.engine.backends.triton import triton_ops
from draftwire.engine.backends.triton.tiles import INTERPRETER, TILES
from draftwire.engine.backends.triton.triton_backend import TritonBackend
from tests.support.triton_device import DEVICE


@pytest.mark.skipif(DEVICE != "cpu", reason="a GPU would compile every candidate")
def test_the_fastest_tile_that_keeps_the_bits_is_chosen(monkeypatch, capsys):
    multiply = triton_ops.multiply

    def rounding_otherwise_if_shallow(tiles, x, matrix, result, *rest):
        multiply(tiles, x, matrix, result, *rest)
        result *= 1 + 2e-7 * (tiles.dense[0].depth == 64)

    times = {64: 1.0, 128: 3.0, 256: 2.0}  # by depth
    monkeypatch.setattr(triton_ops, "multiply", rounding_otherwise_if_shallow)
    monkeypatch.setattr(script, "pass_seconds", lambda backend, *rest: times[backend.tiles.dense[0].depth])
    tuner = script.Tuner(TritonBackend(torch.bfloat16), script.new_cases())
    tuner.backend.tiles = TILES[INTERPRETER]
    tuner.tune_products("dense")
    assert tuner.backend.tiles.dense[0].depth == 256
    assert "64 deep, 4 warps, 2 stages | left out: it gives other bits" in capsys.readouterr().out
