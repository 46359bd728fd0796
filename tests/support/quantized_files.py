"""Tiny checkpoints in the quantized safetensors formats, each beside a twin that holds the same weights as floats.

A format here takes a weight, and returns its layer's tensors and the weight that they stand for.
"""

import json
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from tests.support.models import copy_model


def quantize_model(source, folder, quantize, config):
    """Returns the quantized model and its twin."""
    stored, expanded = load_file(Path(source, "model.safetensors")), {}
    for name in [name for name in stored if name.endswith(("_proj.weight", "in_proj_qkv.weight"))]:
        parts, expanded[name] = quantize(stored.pop(name))
        stored |= {name.removesuffix("weight") + part: tensor for part, tensor in parts.items()}
    twin = load_file(Path(source, "model.safetensors")) | expanded
    return save_model(source, folder / "quantized", stored, config), save_model(source, folder / "twin", twin)


def save_model(source, folder, tensors, quantization=None):
    copy_model(source, folder, config={"quantization_config": quantization} if quantization else {})
    save_file(
        {name: each.contiguous().clone() for name, each in tensors.items()},
        folder / "model.safetensors",
        {"format": "pt"},
    )
    return str(folder)


def shard(folder, count=3):
    """So that the tensors of each layer are in different files."""
    tensors = load_file(Path(folder, "model.safetensors"))
    Path(folder, "model.safetensors").unlink()
    places = {name: f"part-{index % count}.safetensors" for index, name in enumerate(sorted(tensors))}
    for file in set(places.values()):
        save_file({name: tensors[name] for name in places if places[name] == file}, Path(folder, file))
    Path(folder, "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))


def gptq(weight, bits=4, group_size=32, sym=True, desc_act=False, checkpoint_format="gptq"):
    outputs, inputs = weight.shape
    groups = torch.arange(inputs) // (inputs if group_size == -1 else group_size)
    groups = groups[torch.randperm(inputs)] if desc_act else groups
    levels, scales, zeros, exact = _rounded(weight, bits, groups, sym)
    stored_zeros = (zeros - int(checkpoint_format == "gptq")) % (1 << bits)
    parts = {"qweight": _packed(levels, bits).T, "qzeros": _packed(stored_zeros.T, bits), "scales": scales.T}
    return parts | {"g_idx": groups.int(), "bias": torch.zeros(outputs).half()}, exact


def awq(weight, group_size=32):
    levels, scales, zeros, exact = _rounded(weight, 4, torch.arange(weight.shape[1]) // group_size, False)
    shuffled = torch.arange(len(weight)).view(-1, 4, 2).mT.flatten()
    return {
        "qweight": _packed(levels[shuffled].T, 4),
        "qzeros": _packed(zeros[shuffled].T, 4),
        "scales": scales.T,
    }, exact


def fp8(weight, weight_block_size=None):
    (outputs, inputs), (height, width) = weight.shape, weight_block_size or weight.shape
    scales = (1 + torch.rand(-(-outputs // height), -(-inputs // width))) * weight.abs().max() / 448
    spread = scales.repeat_interleave(height, 0).repeat_interleave(width, 1)[:outputs, :inputs]
    stored = (weight / spread).to(torch.float8_e4m3fn)
    named = (
        {"weight_scale_inv": scales}
        if weight_block_size
        else {"weight_scale": scales[0, 0], "input_scale": torch.tensor(1.0)}
    )
    return {"weight": stored, **named}, stored.float() * spread


def modelopt_fp8(weight, block):
    """A scale for each row is a vector, and those of blocks have four dimensions."""
    parts, exact = fp8(weight, block or (1, weight.shape[1]))
    scales = parts["weight_scale_inv"]
    return {"weight": parts["weight"], "weight_scale": scales[:, None, :, None] if block else scales[:, 0]}, exact


def modelopt_nvfp4(weight):
    values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    levels, overall = torch.randint(16, weight.shape, dtype=torch.uint8), weight.abs().max() / (6 * 448)
    scales = torch.randint(127, (len(weight), weight.shape[1] // 16), dtype=torch.uint8).view(torch.float8_e4m3fn)
    exact = torch.cat([values, -values])[levels.long()] * (scales.float() * overall).repeat_interleave(16, 1)
    parts = {"weight": levels[:, 1::2] << 4 | levels[:, ::2], "weight_scale": scales, "weight_scale_2": overall}
    return parts | {"input_scale": torch.tensor(1.0)}, exact


def _rounded(weight, bits, groups, symmetric):
    """Levels, and for each group a scale and a zero point that are random within reason."""
    shape, middle = (len(weight), int(groups.max()) + 1), 1 << bits - 1
    scales = ((1 + torch.rand(shape)) * weight.std() * 2 / middle).half()
    zeros = torch.full(shape, middle) if symmetric else torch.randint(2 * middle, shape)
    levels = ((weight / scales[:, groups]).round().long() + zeros[:, groups]).clamp(0, 2 * middle - 1)
    return levels, scales, zeros, (levels - zeros[:, groups]) * scales[:, groups].float()


def _packed(numbers, bits):
    """Each row as 32-bit words, from the lowest bit up."""
    stream = (numbers.numpy()[..., None] >> np.arange(bits) & 1).reshape(len(numbers), -1)
    return torch.from_numpy(np.ascontiguousarray(np.packbits(stream, axis=1, bitorder="little")).view(np.int32))
