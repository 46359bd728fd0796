"""Quantized matrices, expanded inside the kernels."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from draftwire.engine.backends.torch.torch_backend import TorchBackend
from draftwire.engine.backends.triton.triton_backend import TritonBackend
from draftwire.engine.models.layers.ops import Experts, Routing
from draftwire.engine.runner import Segment
from draftwire.engine.weights.quantized import Form, dense
from tests.draftwire.engine.backends.test_quantized import FORMS, assert_near, random_matrix
from tests.support.gguf_files import Type, make_original, write_gguf
from tests.support.models import SOME_TOKENS, prompt_logits, start_sequence
from tests.support.triton_device import DEVICE
from tests.support.triton_runners import triton_runner


@pytest.fixture
def backend():
    torch.manual_seed(0)
    return TritonBackend(torch.float32, DEVICE)


def product(backend, x, matrix):
    return backend.compile(lambda ops, x: [ops.linear(x, matrix)])(x.to(DEVICE))[0].cpu()


@pytest.mark.parametrize("name", FORMS)
def test_a_form_stays_packed_and_gives_its_stored_values(backend, name):
    weight, x = random_matrix(name, 37, 300), torch.randn(3, 300)
    matrix, expanded = backend.matrix(weight), dense(weight)
    assert matrix.parts[0].arrays.weights.nbytes <= 37 * 320
    assert torch.equal(matrix.rows([5, 36, 0]).cpu(), expanded[[5, 36, 0]])
    assert_near(product(backend, x, matrix), x @ expanded.T)


def test_parts_in_different_forms_are_stacked_with_their_biases(backend):
    parts = [random_matrix("Q4_K", 20, 256), random_matrix("Q6_K", 9, 256), torch.randn(4, 256)]
    x, bias = torch.randn(2, 256), torch.randn(33)
    assert_near(product(backend, x, backend.matrix(parts, bias)), x @ dense(parts).T + bias)


@pytest.mark.parametrize(
    ("name", "bits"),
    {"Q2_K": 2.625, "Q3_K": 3.4375, "IQ3_S": 3.4375, "IQ4_XS": 4.25, "IQ4_NL": 4.5, "NVFP4": 4.5}.items(),
)
def test_a_type_takes_little_more_than_its_bits_in_a_file(backend, name, bits):
    arrays = backend.matrix(random_matrix(name, 16, 1024)).parts[0].arrays
    assert sum(each.nbytes for each in arrays if each is not None) <= 1.04 * 16 * 1024 * bits / 8


@pytest.mark.parametrize(("up", "form"), [("Q8_0", None), ("Q4_0", Form(4, 48, zero=8))])
def test_a_gate_is_expanded_only_if_no_kernel_reads_it(backend, caplog, up, form):
    parts, x = [random_matrix("Q4_0", 10, 96, form), random_matrix(up, 10, 96, form)], torch.randn(2, 96)
    bias = torch.randn(20)
    gate, other = (x @ dense(parts).T + bias).chunk(2, dim=1)
    assert_near(product(backend, x, backend.matrix(parts, bias, gated=True)), functional.silu(gate) * other)
    assert ("are expanded to" in caplog.text) == bool(form)


def test_experts_and_their_halves_may_differ_in_form(backend):
    names = "MXFP4", "Q8_0", "shuffled, with zero points"
    weights = [(random_matrix(name, 64, 96), random_matrix(name, 96, 32)) for name in names[:2]]
    weights.append(([random_matrix(names[2], 32, 96), random_matrix("IQ3_S", 32, 96)], random_matrix(names[2], 96, 32)))
    x, logits = torch.randn(5, 96) / 10, torch.randn(5, 3)

    def run(each):
        gate_ups, downs = zip(*((each.matrix(up, gated=True), each.matrix(down)) for up, down in weights), strict=True)
        experts = Experts(gate_ups, downs, Routing(2))
        program = each.compile(lambda ops, x, logits: [ops.experts(x, logits, experts)])
        return program(x.to(each.device), logits.to(each.device))[0].cpu()

    assert_near(run(backend), run(TorchBackend(torch.float32)))


def test_a_gguf_file_gives_the_logits_of_its_expansion(tmp_path):
    original, architecture = make_original("llama", tmp_path / "original")
    model = str(write_gguf(original, tmp_path / "model.gguf", architecture, Type.Q4_1))
    runner = triton_runner(model)
    output = runner.run([Segment(start_sequence(runner), SOME_TOKENS, outputs=len(SOME_TOKENS))])
    np.testing.assert_allclose(output.logits.cpu(), prompt_logits(model), atol=3e-4)
