"""The GPUs' own tiles. The interpreter runs those of several architectures, and a GPU its own."""

from dataclasses import replace

import pytest
import torch

from draftwire.engine.backends.shapes import Shapes
from draftwire.engine.backends.torch.torch_backend import TorchBackend
from draftwire.engine.backends.triton.checks.cases import Cases
from draftwire.engine.backends.triton.checks.passes import Passes
from draftwire.engine.backends.triton.tiles import LEAST_DEPTH, TILES, Tiles, tile_for
from draftwire.engine.backends.triton.triton_backend import TritonBackend
from draftwire.engine.models.layers.ops import Attention
from draftwire.engine.weights.quantized import dense
from tests.draftwire.engine.backends.test_quantized import FORMS, assert_near, random_matrix
from tests.support.triton_device import DEVICE

OUTPUTS, INPUTS = 70, 600  # neither fills its tiles, and a quantized sum has two parts


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def backend_of(architecture, dtype=torch.bfloat16):
    return TritonBackend(dtype, DEVICE, architecture=architecture if DEVICE == "cpu" else "")


def product(backend, matrix, x, *residual):
    program = backend.compile(lambda ops, x, *residual: [ops.linear(x, matrix, *residual)])
    return program(*(each.to(DEVICE) for each in (x, *residual)))[0].cpu()


@pytest.mark.parametrize(
    ("architecture", "form", "gated", "rows"),
    [
        ("sm_90", None, False, 131),  # which reaches the second half of the largest tile
        ("sm_80", None, True, 17),
        ("sm_90", "Q4_0", False, 17),
        ("sm_86", "Q4_K", True, 3),
        ("sm_86", "Q5_0", False, 3),
        ("sm_90", "NVFP4", True, 3),
        ("gfx942", "MXFP4", False, 3),
    ],
)
def test_every_tile_gives_the_same_bits(architecture, form, gated, rows):
    backend = backend_of(architecture)
    weight = random_matrix(form, OUTPUTS, INPUTS) if form else torch.randn(OUTPUTS, INPUTS).bfloat16()
    x, bias = torch.randn(rows, INPUTS).bfloat16().float() / 16, torch.randn(OUTPUTS)
    expected = x @ dense(weight).float().T + bias
    if gated:
        gate, up = expected.chunk(2, dim=1)
        expected = torch.nn.functional.silu(gate) * up
    residual = torch.randn_like(expected)  # with which a gated result stays float32
    matrix, tiles, results = backend.matrix(weight, bias, gated=gated), backend.tiles, []
    for rung in range(len(tiles.quantized if form else tiles.dense)):
        backend.tiles = tiles.only(rung)
        results.append(product(backend, matrix, x, residual))
    assert_near(results[0], expected + residual, 0.02 if form else 1e-4)
    assert all(torch.equal(each, results[0]) for each in results[1:])


def test_the_control_without_a_split_is_close_and_differs():
    backend, x = backend_of("sm_90"), torch.randn(2, INPUTS)
    matrix = backend.matrix(random_matrix("Q4_0", 30, INPUTS))
    split = product(backend, matrix, x)
    backend.tiles = replace(backend.tiles, split_outputs=1)
    whole = product(backend, matrix, x)
    assert_near(whole, split, 1e-4)
    assert not torch.equal(whole, split)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [*((name, "bfloat16") for name in FORMS), *((name, "float16") for name in ("Q4_0", "Q4_K", "MXFP4", "NVFP4"))],
)
def test_a_weight_is_rounded_once_and_nvfp4s_not_at_all(name, dtype):
    backend, weight = backend_of("sm_90", getattr(torch, dtype)), random_matrix(name, 37, 300)
    columns = torch.randperm(300)[:16]
    weights = product(backend, backend.matrix(weight), torch.eye(300)[columns])
    stored = dense(weight).T[columns]
    if name == "NVFP4":
        torch.testing.assert_close(weights, stored, rtol=3e-7, atol=0)
    else:
        assert torch.equal(weights, stored.to(backend.dtype).float())


def test_a_tree_whose_path_crosses_from_the_last_partition_back_into_the_first():
    backend, cases = (
        backend_of("sm_90"),
        Cases(Shapes(heads=2, kv_heads=1, head_size=16), torch.bfloat16, torch.device(DEVICE)),
    )
    backend.tiles = replace(backend.tiles, programs=1, elements=1 << 16 if DEVICE == "cpu" else backend.tiles.elements)
    prefix, cache = backend.tiles.run * backend.tiles.partitions - 2, cases.attention("attention").cache
    attention = Attention(cache.paged["attention"], 2)
    prompt, nodes = cases.random(prefix, 64), cases.random(5, 64)
    parents, path = (-1, -1, 1, 1, 3), [1, 3, 4]

    def attend(ops, x):
        queries = ops.store(x, attention)
        return [queries if len(x) == prefix else ops.attend(queries, attention)]  # a prompt only fills the cache

    def after_the_prompt(each):
        passes = Passes(each, attend, cache, 1, prefix + len(nodes))
        passes.run([prompt], (0, prefix, ()))
        return passes

    expected = after_the_prompt(TorchBackend(torch.float32, DEVICE)).run([nodes], (0, 0, parents))
    passes = after_the_prompt(backend)
    tree = passes.run([nodes], (0, 0, parents))
    assert_near(tree, expected, 0.02)
    assert torch.equal(tree[path], passes.run([nodes[path]], (0, len(path), ())))


def test_a_larger_tile_waits_for_a_product_that_fills_the_gpu_with_it():
    ladder = TILES["sm_90"].dense
    chosen = [tile_for(ladder, rows, 4096).rows for rows in (1, 16, 17, 128, 256, 512, 2048)]
    assert chosen == [16, 16, 64, 64, 128, 128, 256]
    assert [tile_for(ladder, rows, 151936).rows for rows in (16, 64, 128, 129)] == [16, 64, 128, 256]


@pytest.mark.parametrize("tiles", [Tiles(), *TILES.values()])
def test_no_tile_straddles_a_part_or_a_run(tiles):
    assert all(tiles.least_part % tile.depth == 0 and tile.depth >= LEAST_DEPTH for tile in tiles.quantized)
    assert tiles.run % tiles.keys == 0
