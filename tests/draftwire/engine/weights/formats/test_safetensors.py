"""A quantized checkpoint has exactly the weights of its twin, which holds them expanded."""

import json
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from compressed_tensors.compressors import BaseCompressor, pack_to_int32, unpack_from_int32
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme, dequantize, preset_name_to_scheme
from safetensors.torch import load_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from draft_service.drafters.base.borrowing import TargetParts
from draftwire.engine.backends.cpu.cpu_backend import CpuBackend
from draftwire.engine.weights.checkpoint import Checkpoint
from draftwire.engine.weights.hub import ModelFiles
from draftwire.engine.weights.quantized import NVFP4, Form, QuantizedMatrix
from draftwire.errors import ConfigError
from draftwire.process.progress import no_progress
from tests.support.gguf_files import SIZES, make_original
from tests.support.models import copy_model, load_network, make_model, prompt_logits, served_tokens
from tests.support.quantized_files import (
    awq,
    fp8,
    gptq,
    modelopt_fp8,
    modelopt_nvfp4,
    quantize_model,
    save_model,
    shard,
)

DOWN = "model.layers.0.mlp.down_proj"


def own(quantize, **options):
    return partial(quantize, **options), {"quant_method": quantize.__name__, **options}


def auto_round(packing, quantize, **options):
    return partial(quantize, **options), {"quant_method": "auto-round", "packing_format": packing, "group_size": 32}


def compressed(layout, shuffled=False, **options):
    """Through the format's own package, in both directions."""
    scheme = QuantizationScheme(targets=["Linear"], weights=QuantizationArgs(**options))
    compressor, args = BaseCompressor.get_value_from_registry(layout), scheme.weights

    def quantize(weight):
        (outputs, inputs), middle = weight.shape, 1 << args.num_bits - 1
        height, width = args.block_structure or (1, args.group_size or inputs)
        shape = (1,) if args.strategy == "tensor" else (-(-outputs // height), inputs // width)
        scales = ((1 + torch.rand(shape)) * weight.std() * 2 / middle).bfloat16().float()
        zeros = {} if args.symmetric else {"weight_zero_point": torch.randint(-middle, middle, shape, dtype=torch.int8)}
        parts = compressor.compress({"weight": weight, "weight_scale": scales, **zeros}, scheme)
        exact = compressor.decompress(parts, scheme)["weight"].float()
        if shuffled:  # the package no longer writes this
            order = torch.randperm(inputs)
            levels = pack_to_int32(
                unpack_from_int32(parts["weight_packed"], args.num_bits, weight.shape)[:, order], args.num_bits
            )
            return {**parts, "weight_packed": levels, "weight_g_idx": (order // width).int()}, exact[:, order]
        return {**parts, "input_scale": torch.ones(1)}, exact

    groups = {"group_0": json.loads(scheme.model_dump_json())}
    return quantize, {"quant_method": "compressed-tensors", "format": layout, "config_groups": groups}


def compressed_nvfp4():
    scheme, layout = preset_name_to_scheme("NVFP4", ["Linear"]), "nvfp4-pack-quantized"

    def quantize(weight):
        overall = 6 * 448 / weight.abs().max()[None]
        scales = (weight.unflatten(1, (-1, 16)).abs().amax(2) * overall / 6).to(torch.float8_e4m3fn).float()
        parts = {"weight": weight, "weight_scale": scales, "weight_global_scale": overall}
        parts = BaseCompressor.get_value_from_registry(layout).compress(parts, scheme)
        # These are the steps of its `decompress`, which would round the result to bfloat16.
        values = unpack_fp4_from_uint8(parts["weight_packed"], *weight.shape, dtype=torch.float32)
        theirs = dequantize(values, scales, args=scheme.weights, global_scale=overall)
        exact = values * (scales * (1 / overall)).repeat_interleave(16, 1)  # it divides, which rounds otherwise
        torch.testing.assert_close(exact, theirs, rtol=3e-7, atol=0)
        return parts | {"input_global_scale": torch.ones(1)}, exact

    groups = {"group_0": json.loads(scheme.model_dump_json())}
    return quantize, {"quant_method": "compressed-tensors", "format": layout, "config_groups": groups}


def modelopt(algorithm, quantize, **options):
    return partial(quantize, **options), {"quant_method": "modelopt", "quant_algo": algorithm}


# How to write each, and the form in which a matrix with 96 inputs should arrive.
CASES = {
    "gptq": (own(gptq, group_size=32), Form(4, 32, zero=8)),
    "gptq-desc_act-asymmetric": (own(gptq, group_size=32, sym=False, desc_act=True), Form(4, 32)),
    "gptq-short-last-group": (own(gptq, group_size=64, sym=False, desc_act=True), Form(4, 64)),
    "gptq-v2-3-bits": (own(gptq, bits=3, group_size=16, sym=False, checkpoint_format="gptq_v2"), Form(3, 16, group=16)),
    "gptq-2-bits": (own(gptq, bits=2, group_size=32), Form(2, 32, zero=2)),
    "gptq-8-bits-channels": (own(gptq, bits=8, group_size=-1, sym=False), Form(8, 96)),
    "awq": (own(awq, group_size=32), Form(4, 32)),
    "auto-round-gptq": (auto_round("auto_round:auto_gptq", gptq), Form(4, 32, zero=8)),
    "auto-round-own": (auto_round("auto_round", gptq, sym=False, checkpoint_format="gptq_v2"), Form(4, 32)),
    "auto-round-awq": (auto_round("auto_round:auto_awq", awq), Form(4, 32)),
    "fp8-blocks": (own(fp8, weight_block_size=[48, 64]), Form(8, 64, values="fp8")),
    "fp8-tensor": (own(fp8), Form(8, 96, values="fp8")),
    "w4a16": (compressed("pack-quantized", num_bits=4, group_size=32), Form(4, 32, zero=8)),
    "w4a16-asymmetric": (compressed("pack-quantized", num_bits=4, group_size=32, symmetric=False), Form(4, 32)),
    "w4a16-actorder": (compressed("pack-quantized", shuffled=True, num_bits=4, group_size=32), Form(4, 32, zero=8)),
    "w8a16": (compressed("pack-quantized", num_bits=8, strategy="channel"), Form(8, 96, zero=128)),
    "w8a8": (compressed("int-quantized", num_bits=8, strategy="channel"), Form(8, 96, zero=128)),
    "w8a8-asymmetric": (compressed("int-quantized", num_bits=8, strategy="channel", symmetric=False), Form(8, 96)),
    "compressed-fp8": (compressed("float-quantized", type="float", strategy="tensor"), Form(8, 96, values="fp8")),
    "compressed-fp8-blocks": (
        compressed("float-quantized", type="float", strategy="block", block_structure=[16, 32]),
        Form(8, 32, values="fp8"),
    ),
    "compressed-nvfp4": (compressed_nvfp4(), NVFP4),
    "modelopt-nvfp4": (modelopt("NVFP4", modelopt_nvfp4), NVFP4),
    "modelopt-fp8": (modelopt("FP8", fp8), Form(8, 96, values="fp8")),
    "modelopt-fp8-rows": (modelopt("FP8_PER_CHANNEL_PER_TOKEN", modelopt_fp8, block=None), Form(8, 96, values="fp8")),
}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("original"), **SIZES)


@pytest.mark.parametrize("case", CASES)
def test_every_weight_is_exact_and_arrives_in_a_narrow_form(original, case, tmp_path):
    (quantize, config), form = CASES[case]
    quantized, twin = quantize_model(original, tmp_path, quantize, config)
    shard(quantized)
    checkpoint, expected = Checkpoint(ModelFiles(quantized)), load_file(Path(twin, "model.safetensors"))
    assert all(torch.equal(checkpoint.peek(name), weight) for name, weight in expected.items())
    matrix, rows = checkpoint.take_matrix(f"{DOWN}.weight", 64, 96), torch.tensor([41, 3, 12])
    assert isinstance(matrix, QuantizedMatrix) and (matrix.form, checkpoint.quantization) == (
        form,
        config["quant_method"],
    )
    assert torch.equal(matrix[rows].expand(), expected[f"{DOWN}.weight"][rows])
    assert matrix.blocks().scales.dtype.itemsize == (2 if form.values == "integer" else 4)
    np.testing.assert_array_equal(prompt_logits(quantized), prompt_logits(twin))


@pytest.mark.parametrize("name", ["phi3", "qwen3_5", "qwen3_moe", "deepseek_v3"])
@pytest.mark.parametrize("quantize", [awq, gptq])  # GPTQ also stores a bias of zeros for each
def test_the_parts_of_a_fused_matrix_and_experts_stay_quantized(name, quantize, tmp_path):
    folder, _ = make_original(name, tmp_path / "original")
    quantized, twin = quantize_model(folder, tmp_path, *own(quantize, group_size=32))
    np.testing.assert_array_equal(prompt_logits(quantized), prompt_logits(twin))


@pytest.mark.parametrize("block", [None, (16, 32)])
def test_fp8_experts_that_are_stacked_in_one_tensor(block, tmp_path):
    folder, _ = make_original("mistral4", tmp_path / "original")
    stored, expanded = (load_file(Path(folder, "model.safetensors")) for _ in range(2))
    stacks = [name for name in stored if name.endswith((".experts.gate_up_proj", ".experts.down_proj"))]
    for name in stacks:
        parts, twins = zip(*(fp8(expert, block or expert.shape) for expert in stored[name]), strict=True)
        stored[name] = torch.stack([each["weight"] for each in parts])
        stored[f"{name}_scale_inv"] = torch.stack([each["weight_scale_inv"] for each in parts])
        stored[f"{name}_activation_scale"] = torch.ones(len(parts))
        expanded[name] = torch.stack(twins)
    quantized = save_model(folder, tmp_path / "fp8", stored, {"quant_method": "fp8", "weight_block_size": block})
    assert len(stacks) == 2
    np.testing.assert_array_equal(
        prompt_logits(quantized), prompt_logits(save_model(folder, tmp_path / "twin", expanded))
    )


@pytest.mark.parametrize("config", [None, {"quant_algo": "MIXED_PRECISION"}, {"quant_method": "modelopt_mixed"}])
def test_modelopt_mixes_types_and_may_say_so_only_in_its_own_file(config, tmp_path):
    def quantize(weight):
        return modelopt_fp8(weight, (128, 128)) if 160 in weight.shape else modelopt_nvfp4(weight)

    folder = make_model(tmp_path / "original", **SIZES | {"intermediate_size": 160})
    quantized, twin = quantize_model(folder, tmp_path, quantize, config)
    scheme = {"quant_algo": "MIXED_PRECISION", "quantized_layers": {DOWN: {"quant_algo": "fp8_pb_wo"}}}
    Path(quantized, "hf_quant_config.json").write_text(json.dumps({"quantization": scheme}))
    checkpoint = Checkpoint(ModelFiles(quantized))
    assert checkpoint.quantization == "modelopt"
    assert checkpoint.take_matrix("model.layers.0.self_attn.o_proj.weight", 64, 64).form == NVFP4
    np.testing.assert_array_equal(prompt_logits(quantized), prompt_logits(twin))


def test_modelopts_own_file_is_named_in_an_error_and_may_leave_the_weights_alone(original, tmp_path):
    path = Path(copy_model(original, tmp_path), "hf_quant_config.json")
    path.write_text(json.dumps({"quantization": {"quant_algo": None, "kv_cache_quant_algo": "FP8"}}))
    assert Checkpoint(ModelFiles(str(tmp_path))).quantization == "none"
    path.write_text(json.dumps({"quantization": {"quant_algo": "W4A16_AWQ"}}))
    with pytest.raises(ConfigError, match=r"hf_quant_config\.json: quantization\.quant_algo is 'W4A16_AWQ'"):
        ModelFiles(str(tmp_path))


def test_an_fp8_gate_stays_quantized_when_only_its_scale_is_a_round_number(original, tmp_path, caplog):
    quantized, _ = quantize_model(original, tmp_path, *CASES["modelopt-fp8"][0])
    tensors = load_file(Path(quantized, "model.safetensors"))
    tensors["model.layers.0.mlp.gate_proj.weight_scale"] = torch.tensor(2.0**-9)
    load_network(save_model(quantized, tmp_path / "round", tensors), CpuBackend(torch.float32))
    assert "no kernel" not in caplog.text


def test_nvfp4_serves_and_drafts_on_the_cpu_without_being_expanded(cluster, original, tmp_path, caplog):
    quantized, _ = quantize_model(original, tmp_path, *CASES["modelopt-nvfp4"][0])
    drafter = cluster.drafter(quantized, private=True)
    assert served_tokens(cluster, quantized, drafter) == served_tokens(cluster, quantized)
    assert "no kernel" not in caplog.text


def test_mxfp4_experts_equal_transformers_expansion(tmp_path):
    folder, _ = make_original("gpt_oss", tmp_path / "original")
    stored, twin = load_file(Path(folder, "model.safetensors")), {}
    for name in [name for name in stored if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, inputs, outputs = stored.pop(name).shape
        blocks = stored[f"{name}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = stored[f"{name}_scales"] = torch.randint(120, 125, blocks.shape[:3], dtype=torch.uint8)
        twin[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    quantized = save_model(folder, tmp_path / "quantized", stored, {"quant_method": "mxfp4"})
    expanded = save_model(folder, tmp_path / "twin", load_file(Path(folder, "model.safetensors")) | twin)
    np.testing.assert_array_equal(prompt_logits(quantized), prompt_logits(expanded))
    matrix = Checkpoint(ModelFiles(quantized)).take_matrix("model.layers.1.mlp.experts.5.up_proj.weight", 96, 64)
    assert (matrix.form, matrix.blocks().scales.dtype) == (Form(4, 32, values="fp4"), torch.bfloat16)


def test_it_serves_and_drafts_on_both_runners(cluster, original, tmp_path):
    quantized, twin = quantize_model(original, tmp_path, *CASES["gptq-desc_act-asymmetric"][0])
    assert served_tokens(cluster, quantized, runner="torch") == served_tokens(cluster, twin, runner="torch")
    drafter = cluster.drafter(quantized, private=True)
    assert served_tokens(cluster, quantized, drafter) == served_tokens(cluster, quantized)
    with pytest.raises(ConfigError, match="quantized with gptq, which the transformers runner does not take"):
        cluster.target(quantized, private=True, runner="transformers")


def test_a_head_borrows_a_quantized_output_matrix_from_its_shards(original, tmp_path):
    quantize, config = CASES["w8a16"][0]
    tensors = load_file(Path(original, "model.safetensors"))
    parts, exact = quantize(tensors.pop("lm_head.weight"))
    shard(save_model(original, tmp_path, tensors | {f"lm_head.{part}": each for part, each in parts.items()}, config))
    assert torch.equal(TargetParts(str(tmp_path), None, no_progress).head(*exact.shape), exact)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"quant_method": "bitsandbytes"}, "quantized with bitsandbytes, and Draftwire reads awq"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "checkpoint_format is 'marlin'"),
        ({"quant_method": "auto-round", "packing_format": "auto_round:fp8"}, "packing_format is 'auto_round:fp8'"),
        ({"quant_method": "auto-round", "data_type": "mx_fp"}, "data_type must be int"),
        ({"quant_method": "AWQ", "version": "GEMV"}, "version is 'GEMV'"),
        ({"quant_method": "compressed-tensors", "format": "mxfp4-pack-quantized"}, "format is 'mxfp4"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}, "quant_algo is 'NVFP4_AWQ'"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 32}, "group_size must be 16"),
        ({"quant_method": "modelopt", "quantized_layers": {"a": {"pre_quant_scale": True}}}, "a.pre_quant_scale is"),
        ({"quant_method": "compressed-tensors", "transform_config": {"u": {}}}, "rotates the activations"),
    ],
)
def test_a_variant_that_is_not_read_is_refused_before_any_weight_is(cluster, original, tmp_path, config, cause):
    Path(copy_model(original, tmp_path, config={"quantization_config": config}), "model.safetensors").unlink()
    with pytest.raises(ConfigError, match=cause):
        cluster.target(str(tmp_path), private=True)


@pytest.mark.parametrize(
    ("case", "part", "change", "cause"),
    [
        ("gptq", "qzeros", None, "lacks the tensor qzeros"),
        ("gptq", "scales", lambda scales: scales[:, 1:], r"has a scales of shape \[3, 63\]"),
        ("gptq", "g_idx", torch.zeros_like, "does not put 32 inputs in each group"),
        ("gptq", "bias", torch.ones_like, "does not use: model.layers.0.mlp.down_proj.bias"),
        ("awq", "qweight", torch.Tensor.float, "has a qweight in torch.float32"),
        ("w4a16", "weight_shape", lambda shape: shape * 10**6, "cannot hold 96000000 weights"),
        ("modelopt-nvfp4", "weight_scale", lambda scales: scales[:, 1:], r"has a weight of shape \[64, 48\]"),
        ("modelopt-nvfp4", "weight_scale_2", lambda scale: scale.repeat(2), "has 2 numbers in its weight_scale_2"),
        ("modelopt-nvfp4", "weight_scale_2", None, "has 6 scales for 48 inputs"),
        ("fp8-blocks", "weight_scale_inv", None, "is quantized to torch.float8_e4m3fn"),
        ("fp8-blocks", "weight_scale_inv", lambda scales: scales[:1], "does not fit its other tensors"),
    ],
)
def test_a_layer_whose_tensors_disagree(original, tmp_path, case, part, change, cause):
    (quantize, config), _ = CASES[case]
    tensors = load_file(Path(quantize_model(original, tmp_path, quantize, config)[0], "model.safetensors"))
    tensor = tensors.pop(f"{DOWN}.{part}")
    changed = {f"{DOWN}.{part}": change(tensor)} if change else {}
    with pytest.raises(ConfigError, match=cause):
        prompt_logits(save_model(original, tmp_path / "bad", tensors | changed, config))
