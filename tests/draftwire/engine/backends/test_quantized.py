"""Quantized matrices on the native kernels, in every form that a format can map to."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from torch.nn import functional

from draftwire.engine.backends.cpu.cpu_backend import CpuBackend
from draftwire.engine.backends.cpu.kernels import _native
from draftwire.engine.backends.torch.torch_backend import TorchBackend
from draftwire.engine.models.layers.ops import SILU, Activation, Experts, Routing
from draftwire.engine.weights.iq3_grid import grid_levels
from draftwire.engine.weights.quantized import NVFP4, Q2_K, Blocks, Form, QuantizedMatrix, dense

HALF, BRAIN, SINGLE = torch.float16, torch.bfloat16, torch.float32
FORMS = {
    "Q4_0": (Form(4, 32, zero=8), HALF, ""),
    "Q4_1": (Form(4, 32), HALF, "offsets"),
    "Q5_0": (Form(5, 32, zero=16), HALF, ""),
    "Q8_0": (Form(8, 32, zero=128), HALF, ""),
    "Q2_K": (Q2_K, HALF, "multipliers offsets minimums"),
    "Q3_K": (Form(3, 256, zero=4, group=16), HALF, "multipliers"),
    "Q4_K": (Form(4, 256), HALF, "multipliers offsets minimums"),
    "Q5_K": (Form(5, 256), HALF, "multipliers offsets minimums"),
    "Q6_K": (Form(6, 256, zero=32, group=16), HALF, "multipliers"),
    "IQ3_S": (Form(4, 256, values="iq3"), HALF, "multipliers"),
    "IQ4_NL": (Form(4, 32, values="iq4"), HALF, ""),
    "IQ4_XS": (Form(4, 256, values="iq4"), HALF, "multipliers"),
    "NVFP4": (NVFP4, SINGLE, "multipliers"),
    "MXFP4": (Form(4, 32, values="fp4"), BRAIN, ""),
    "shuffled, with zero points": (Form(4, 128), BRAIN, "offsets minimums order"),
    "AWQ": (Form(4, 64), BRAIN, "zeros minimums"),
    "3 bits": (Form(3, 64, zero=4), HALF, ""),
    "6 bits": (Form(6, 64, zero=32), HALF, "offsets minimums"),
    "8 bits by channel": (Form(8, 10_000), SINGLE, "offsets minimums"),
    "FP8 by block": (Form(8, 128, values="fp8"), SINGLE, ""),
    "FP8 by channel": (Form(8, 10_000, values="fp8"), BRAIN, ""),
}
every_form = pytest.mark.parametrize("name", FORMS)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def random_matrix(name, outputs, inputs, form=None):
    usual, dtype, has = FORMS[name]
    form = form or usual
    spans, groups = (outputs, -(-inputs // form.span)), (outputs, -(-inputs // form.group))
    levels = torch.randint(1 << form.bits, (outputs, inputs), dtype=torch.uint8)
    if form.values == "fp8":
        levels[levels & 127 == 127] = 0  # not a number
    optional = {
        "multipliers": torch.randint(-128, 128, groups, dtype=torch.int8),
        "offsets": (torch.randn(spans) / 100).to(dtype),
        "minimums": torch.randint(64 if "multipliers" in has else 256, groups, dtype=torch.uint8),
    }
    if form == Q2_K:
        optional["multipliers"] &= 15
        optional["minimums"] &= 15
    if form == NVFP4:
        optional["multipliers"][optional["multipliers"] & 127 == 127] = 0
    if form.values == "iq3":
        levels = levels & 8 | grid_levels(torch.randint(512, (outputs, inputs // 4)))
        optional["multipliers"] = optional["multipliers"] & 31 | 1
    whole = Blocks(levels, (torch.randn(spans) / 100).to(dtype), **{k: v for k, v in optional.items() if k in has})

    def read(rows):
        blocks = Blocks(*(None if each is None else each[rows] for each in whole))
        return blocks._replace(offsets=blocks.scales) if "zeros" in has else blocks

    order = torch.randperm(inputs) if "order" in has else None
    return QuantizedMatrix(name, form, torch.arange(outputs), inputs, read, order)


def whole_inputs(rows, weight):
    """Inputs that eight bits hold exactly: each block of 32, in the weight's order, reaches 127."""
    x = torch.randint(-127, 128, (rows, weight.inputs)).float()
    x[:, slice(None, None, 32) if weight.order is None else weight.order[::32]] = 127
    return x / 128


def product(x, weight, bias=None, *, gated=False, threads=1, kernels="auto"):
    backend = CpuBackend(SINGLE, threads=threads, kernels=kernels)
    matrix = backend.matrix(weight, bias, gated=gated)
    return backend.compile(lambda ops, x: [ops.linear(x, matrix)])(x)[0]


def assert_near(actual, expected, tolerance=1e-5):
    assert (actual - expected).abs().max() <= tolerance * expected.abs().max()


@every_form
@pytest.mark.parametrize("inputs", [512, 300])
def test_the_stored_values_are_used_exactly(name, inputs):
    weight = random_matrix(name, 100, inputs)
    x, bias, ids = whole_inputs(7, weight), torch.randn(100), [99, 0, 64, 37, 0]
    assert_near(product(x, weight, bias), x @ weight.expand().T + bias)
    for kernels in _native.instruction_sets():
        assert torch.equal(CpuBackend(SINGLE, kernels=kernels).embedding(weight)(ids), weight.expand()[ids])


@every_form
def test_a_row_has_the_same_bits_in_any_pass(name):
    weight, x = random_matrix(name, 70, 300), torch.randn(97, 300) * torch.randn(97, 1).mul(4).exp()
    alone = torch.cat([product(x[:1], weight), product(x[1:3], weight), product(x[3:], weight)])
    assert_near(alone, x @ weight.expand().T, 0.02)
    for threads, kernels in enumerate(_native.instruction_sets(), 1):
        assert torch.equal(product(x, weight, threads=threads, kernels=kernels), alone)


@pytest.mark.parametrize("bits", [4, 5, 6, 8])
@pytest.mark.parametrize("kernels", _native.instruction_sets())
def test_the_largest_products_do_not_overflow(bits, kernels):
    def read(rows):
        return Blocks(torch.full((len(rows), 64), (1 << bits) - 1, dtype=torch.uint8), torch.ones(len(rows), 1))

    weight = QuantizedMatrix("full", Form(bits, 64), torch.arange(1), 64, read)
    most = 64 * 127 * ((1 << bits) - 1)
    assert product(torch.tensor([[127.0], [-127.0]]).expand(2, 64), weight, kernels=kernels).tolist() == [
        [most],
        [-most],
    ]


@pytest.mark.parametrize("name", ["Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_XS", "NVFP4"])
@pytest.mark.parametrize("kernels", _native.instruction_sets())
def test_with_multipliers_the_largest_products_do_not_overflow(name, kernels):
    weight = random_matrix(name, 2, 256)
    blocks = weight.blocks()
    blocks.levels[0], blocks.levels[1], blocks.multipliers[:] = (
        0,
        (1 << weight.form.bits) - 1,
        -2 if name == "NVFP4" else -128,
    )
    weight = replace(weight, read=lambda rows: Blocks(*(None if each is None else each[rows] for each in blocks)))
    x = torch.tensor([[127.0], [-127.0]]).expand(2, 256)
    assert_near(product(x, weight, kernels=kernels), x @ weight.expand().T)


@pytest.mark.parametrize("name", ["Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "Q4_0", "NVFP4"])
@pytest.mark.parametrize("kernels", _native.instruction_sets())
def test_every_height_of_tile_and_band_gives_the_same_bits(name, kernels):
    weight, x = random_matrix(name, 64, 512), torch.randn(17, 512)
    expected = product(x, weight, kernels="portable")
    for threads in 1, 3:
        backend = CpuBackend(SINGLE, threads=threads, kernels=kernels)
        multiply = backend.compile(partial(lambda matrix, ops, x: [ops.linear(x, matrix)], backend.matrix(weight)))
        assert all(torch.equal(multiply(x[-rows:])[0], expected[-rows:]) for rows in range(1, 18))


@pytest.mark.parametrize("name", ["Q4_K", "shuffled, with zero points", "FP8 by block"])
def test_a_long_row_is_prepared_in_pieces(name):
    weight = random_matrix(name, 3, 12_500)
    x = whole_inputs(2, weight)
    assert_near(product(x, weight), x @ weight.expand().T)


def test_an_outlier_costs_only_its_own_block():
    weight = random_matrix("Q8_0", 64, 256)
    x = torch.randn(1, 256)
    x[0, :32] = 0
    spike = torch.zeros(1, 256)
    spike[0, 3] = 127 * 32
    assert_near(product(x + spike, weight) - product(spike, weight), product(x, weight), 1e-3)


def test_a_row_with_nan_gives_nan_and_harms_no_other():
    weight, x = random_matrix("Q4_K", 8, 256), torch.randn(3, 256)
    x[0], x[1, 200] = 0, torch.nan
    result = product(x, weight)
    assert not result[0].any() and result[1].isnan().all() and torch.equal(result[2:], product(x[2:], weight))


@pytest.mark.parametrize("names", [("Q4_K", "Q4_K", "Q4_K"), ("Q4_K", "Q4_K", "Q6_K"), ("Q8_0", None, "Q4_1")])
def test_stacked_matrices_may_differ_in_form(names, own_log):
    parts = [random_matrix(name, 40, 256) if name else torch.randn(40, 256) for name in names]
    x, bias = whole_inputs(3, parts[0]), torch.randn(120)
    assert_near(product(x, parts, bias), x @ dense(parts).T + bias)
    assert not own_log.records


@pytest.mark.parametrize(
    "names", [("Q4_K", "Q4_K"), ("FP8 by block", "FP8 by block"), ("NVFP4", "NVFP4"), ("Q4_0", "Q5_K"), (None, "IQ3_S")]
)
def test_gated_matrices_stay_quantized(names, caplog):
    gate, up = (random_matrix(name, 50, 256) if name else torch.randn(50, 256) for name in names)
    x, bias = whole_inputs(3, up), torch.randn(100)
    gates, ups = (x @ dense([gate, up]).T + bias).chunk(2, dim=1)
    assert_near(product(x, [gate, up], bias, gated=True), functional.silu(gates) * ups)
    assert not caplog.records


@pytest.mark.parametrize("activation", [SILU, Activation("gelu_tanh"), Activation("clamped_silu", 1.7, 3.0)])
def test_a_gate_may_differ_in_form_from_its_other_half_in_experts_too(activation):
    halves = [[random_matrix("Q3_K", 40, 256), random_matrix("IQ4_XS", 40, 256)] for _ in range(3)]
    downs, bias = torch.randn(3, 256, 40), torch.randn(80)
    x, logits = whole_inputs(9, halves[0][0]), torch.randn(9, 3)

    def run(backend):
        gate_ups = [backend.matrix(each, bias, gated=activation) for each in halves]
        experts = Experts(gate_ups, list(map(backend.matrix, downs)), Routing(2))
        return backend.compile(lambda ops, x, logits: [ops.linear(x, gate_ups[0]), ops.experts(x, logits, experts)])

    program = run(CpuBackend(SINGLE, threads=2))
    results = program(x, logits)
    for result, expected in zip(results, run(TorchBackend(SINGLE))(x, logits), strict=True):
        assert_near(result, expected)
    assert torch.equal(program(x[4:5], logits[4:5])[1], results[1][4:5])


@pytest.mark.parametrize(
    ("name", "bits"),
    {"Q2_K": 2.625, "Q3_K": 3.4375, "IQ3_S": 3.4375, "IQ4_XS": 4.25, "IQ4_NL": 4.5, "NVFP4": 4.5}.items(),
)
def test_a_type_takes_little_more_than_its_bits_in_a_file(name, bits):
    assert CpuBackend(SINGLE).matrix(random_matrix(name, 64, 1024)).data.nbytes <= 1.12 * 64 * 1024 * bits / 8


@pytest.mark.parametrize(("name", "form"), [("Q8_0", Form(8, 16, zero=128)), ("Q6_K", Form(4, 256))])
def test_a_form_without_a_kernel_is_expanded_and_says_so(name, form, caplog):
    weight, x = random_matrix(name, 10, 64, form), torch.randn(2, 64)
    assert_near(product(x, weight), x @ weight.expand().T)
    assert "32 bits a weight" in caplog.text


def test_each_expert_has_its_own_form_and_order():
    backend, names = CpuBackend(SINGLE, threads=2), ["shuffled, with zero points", "Q5_0", "shuffled, with zero points"]
    gate_ups = [backend.matrix(random_matrix(name, 128, 160), gated=True) for name in names]
    downs = [backend.matrix(random_matrix("FP8 by block", 160, 64)) for _ in names]
    x, logits = torch.randn(20, 160), torch.randn(20, 3)
    experts = Experts(gate_ups, downs, Routing(1))
    (mixed,) = backend.compile(lambda ops, x, logits: [ops.experts(x, logits, experts)])(x, logits)
    each = backend.compile(
        lambda ops, x: [ops.linear(ops.linear(x, a), b) for a, b in zip(gate_ups, downs, strict=True)]
    )
    assert torch.equal(mixed, torch.stack(each(x))[logits.argmax(1), range(20)])


@pytest.mark.parametrize("quantization", ["int8", "int4"])
def test_8_bit_activations_multiply_the_same_rounded_weights(quantization):
    weight = torch.randn(70, 200)
    narrow, wide = (CpuBackend(SINGLE, quantization, activations=each) for each in ("int8", "int16"))
    matrices = narrow.matrix(weight), wide.matrix(weight)
    assert_near(*wide.compile(lambda ops, x: [ops.linear(x, matrix) for matrix in matrices])(torch.eye(200)))
    assert narrow.quantization != wide.quantization == quantization


def test_an_id_outside_the_embedding_is_refused():
    with pytest.raises(ValueError, match="do not fit"):
        CpuBackend(SINGLE).embedding(random_matrix("Q4_0", 10, 32))([10])
