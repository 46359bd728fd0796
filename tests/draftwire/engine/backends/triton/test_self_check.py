"""The check at start-up passes on the kernels as they are, and names each fault that is planted in them."""

from dataclasses import replace

import torch

from draftwire.engine.backends.shapes import Shapes
from draftwire.engine.backends.torch import device_sampler
from draftwire.engine.backends.triton import tables, triton_ops, triton_program
from draftwire.engine.backends.triton.checks.cases import Cases
from draftwire.engine.backends.triton.checks.self_check import find_failure
from draftwire.engine.backends.triton.tiles import INTERPRETER, TILES
from draftwire.engine.backends.triton_choice import run_self_check
from draftwire.engine.models.layers.ops import AttentionShape, DeltaShape, IndexerShape, Routing
from draftwire.engine.weights.checkpoint import Checkpoint
from draftwire.engine.weights.hub import ModelFiles
from tests.support.gguf_files import Type, make_original, write_gguf
from tests.support.triton_device import DEVICE
from tests.support.triton_runners import new_recorder
from tests.support.triton_tiles import HOPPER_IN_BRIEF

DENSE = Shapes(hidden=40, inner=50, heads=2, kv_heads=1, head_size=12, vocabulary=300)
FURTHER = (
    DeltaShape(1, 1, 10, 40, 4),
    AttentionShape(2, 1, 20, has_values=False),
    DeltaShape(1, 1, 10, 40, 4, is_mamba=True),
    IndexerShape(3, 10, block=4, chosen=2, most_blocks=40),
)
# IQ3_S has its inputs in fours.
WHOLE = replace(DENSE, inner=52, experts=4, expert_inner=20, routing=Routing(2), further=FURTHER, quantized=True)


def failure():
    return find_failure(DENSE, torch.float32, DEVICE, new_recorder())


def test_every_kernel_passes_with_graphs_and_its_work_shared_out_as_on_a_gpu(monkeypatch):
    monkeypatch.setitem(TILES, INTERPRETER, replace(HOPPER_IN_BRIEF, keys=16, run=16, programs=2, elements=1024))
    assert find_failure(WHOLE, torch.bfloat16, DEVICE, new_recorder()) is None


def test_a_checkpoint_is_checked_in_its_own_forms_with_and_without_a_gate(tmp_path):
    original, architecture = make_original("llama", tmp_path / "original")
    model = write_gguf(original, tmp_path / "model.gguf", architecture, Type.Q8_0)
    shapes = replace(DENSE, quantized=True, forms=Checkpoint(ModelFiles(str(model))).forms())
    names = [case.name for case in Cases(shapes, torch.float32, torch.device(DEVICE)) if "-bit" in case.name]
    assert names == ["the product, 8-bit", "the gated product, 8-bit"]


def test_it_passes_in_a_process_of_its_own():
    assert run_self_check(DENSE, torch.float16, DEVICE, with_graphs=DEVICE == "cuda") is None


def test_a_wrong_result(monkeypatch):
    normalize = triton_ops.normalize
    monkeypatch.setattr(triton_ops, "normalize", lambda *arguments: normalize(*arguments) * 1.01)
    assert failure().startswith("the norm: it differs from torch by 0.01")


def test_a_rounding_that_depends_on_the_number_of_rows(monkeypatch):
    linear = triton_ops.TritonOps.linear
    monkeypatch.setattr(
        triton_ops.TritonOps, "linear", lambda ops, x, *rest: linear(ops, x, *rest) * (1 + 2e-7 * (len(x) < 8))
    )
    assert failure() == "the product: a row has other bits alone in a graph than in a prompt"


def test_a_tile_that_rounds_otherwise_although_no_pass_of_the_check_would_choose_it(monkeypatch):
    monkeypatch.setitem(TILES, INTERPRETER, HOPPER_IN_BRIEF)
    multiply = triton_ops.multiply

    def rounding_otherwise(tiles, x, matrix, result, *rest):
        multiply(tiles, x, matrix, result, *rest)
        result *= 1 + 2e-7 * (tiles.dense[0].rows > 64)

    monkeypatch.setattr(triton_ops, "multiply", rounding_otherwise)
    assert find_failure(DENSE, torch.bfloat16, DEVICE) == "the product: a row's bits depend on the tile"


def test_a_graph_that_has_frozen_its_layout(monkeypatch):
    record, kept = triton_program.TritonProgram._record, []

    def with_other_tables(program, shared, like):
        kept.append(own := tables.Tables(shared.cache, shared.bucket, len(shared.lists)))
        own.place(shared.placement)
        return record(program, own, like)

    monkeypatch.setattr(triton_program.TritonProgram, "_record", with_other_tables)
    assert failure() == "attention: a row has other bits alone in a graph than in a prompt"


def test_other_noise(monkeypatch):
    monkeypatch.setattr(device_sampler, "noise_key", lambda seed, position: (seed, position))
    assert failure() == "the sampler: it draws another token than the host"


def test_a_kernel_that_cannot_be_launched(monkeypatch):
    def refuse(*arguments):
        raise RuntimeError("out of resource: shared memory\nand more")

    monkeypatch.setattr(triton_ops, "multiply", refuse)
    assert failure() == "the product: RuntimeError: out of resource: shared memory"
