"""The check at start-up passes on the kernels as they are, and names each fault that is planted in them."""

from dataclasses import replace

import torch

from draftwire.engine.backends.shapes import Shapes
from draftwire.engine.backends.torch import device_sampler
from draftwire.engine.backends.triton import tables, triton_backend, triton_ops, triton_program
from draftwire.engine.backends.triton.checks.self_check import find_failure
from draftwire.engine.backends.triton.tiles import choose_tiles
from draftwire.engine.backends.triton_choice import run_self_check
from draftwire.engine.models.layers.layout import RecurrentShape
from draftwire.engine.models.layers.ops import Routing
from tests.support.triton_device import DEVICE
from tests.support.triton_runners import new_recorder

DENSE = Shapes(hidden=40, inner=50, heads=2, kv_heads=1, head_size=12, vocabulary=300)
WHOLE = replace(
    DENSE, experts=4, expert_inner=20, routing=Routing(2), recurrent=RecurrentShape(1, 1, 1, 10, 20, 4), quantized=True
)


def failure():
    return find_failure(DENSE, torch.float32, DEVICE, new_recorder())


def test_every_kernel_passes_with_graphs_and_its_work_shared_out_as_on_a_gpu(monkeypatch):
    if DEVICE == "cpu":  # with fewer keys and programs, which is what the interpreter can afford
        tiles = replace(choose_tiles("sm_90", torch.bfloat16), keys=16, partitions=2, programs=2, state_columns=16)
        monkeypatch.setattr(triton_backend, "choose_tiles", lambda architecture, dtype: tiles)
    assert find_failure(WHOLE, torch.bfloat16, DEVICE, new_recorder()) is None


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


def test_a_graph_that_has_frozen_its_layout(monkeypatch):
    record, kept = triton_program.TritonProgram._record, []

    def with_other_tables(program, shared, like):
        kept.append(own := tables.Tables(shared.cache, len(shared.rows), len(shared.lists)))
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
