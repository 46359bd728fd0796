"""Tiny models that take images, pictures for them, and transformers as their reference."""

import base64
import copy
import io
import json
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer

from draftwire.engine.models.towers.table import open_tower, tower_of
from draftwire.engine.weights.hub import ModelFiles
from tests.support.families import GEMMA3, LINEAR, NGRAMS
from tests.support.models import VOCAB, make_model

# Roles and texts as they are, and an image as its marker. Like SmolVLM's own, it reads only lists of parts.
TEMPLATE = (
    "{% for message in messages %}{{ message.role }}:{% for part in message.content %}"
    "{{ 'MARKER' if part.type == 'image' else part.text }}{% endfor %};{% endfor %}assistant:"
)
_SHAPE = {"hidden_size": 24, "intermediate_size": 40, "num_hidden_layers": 2, "num_attention_heads": 2}
_SIGLIP = {**_SHAPE, "image_size": 16, "patch_size": 2}
_TILES = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
_GEMMA4_TEXT = {
    "num_hidden_layers": 3,
    "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
    "sliding_window": 30,
    "global_head_dim": 16,
    "pad_token_id": 258,
}
_GEMMA4_PROCESSOR = "Gemma4", {"patch_size": 2, "pooling_kernel_size": 2, "max_soft_tokens": 70}
_GEMMA4_TOKENS = ["<|image|>", "<|image>", "<image|>"]
_GEMMA4_VISION = {**_SHAPE, "num_key_value_heads": 1, "head_dim": 12, "position_embedding_size": 160}
_GEMMA4_PATCHES = {"patch_size": 2, "pooling_kernel_size": 2}

# For each: its language model, its config's other fields, its processor, and its tokens with the placeholder first.
MODELS = {
    "idefics3": (
        {"family": "llama", "pad_token_id": None},
        {"vision_config": _SIGLIP, "scale_factor": 2, "pad_token_id": None},
        ("Idefics3", {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}}),
        ["<image>", "<fake_token_around_image>", "<global-img>", *_TILES],
    ),
    "gemma3": (
        {"family": "gemma3_text", **GEMMA3},
        {"vision_config": _SIGLIP, "mm_tokens_per_image": 16},
        ("Gemma3", {"size": {"height": 16, "width": 16}}),
        ["<image_soft_token>", "<start_of_image>", "<end_of_image>"],
    ),
    "qwen3_5": (
        {
            "family": "qwen3_5_text",
            **LINEAR,
            "rope_parameters": {"partial_rotary_factor": 0.75, "mrope_section": [3, 2, 1]},
        },
        {"vision_config": {**_SHAPE, "patch_size": 2, "num_position_embeddings": 25, "out_hidden_size": 48}},
        ("Qwen2VL", {"patch_size": 2, "size": {"shortest_edge": 64, "longest_edge": 1500}}),
        ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>"],
    ),
    "gemma4": (
        {"family": "gemma4_text", **_GEMMA4_TEXT, "hidden_size_per_layer_input": 6, "vocab_size_per_layer_input": 280},
        {"vision_config": {**_GEMMA4_VISION, **_GEMMA4_PATCHES, "use_clipped_linears": True, "standardize": True}},
        _GEMMA4_PROCESSOR,
        _GEMMA4_TOKENS,
    ),
    "gemma4_unified": (
        # The window holds a whole image, since transformers' two ways of masking this model differ where it does not.
        {"family": "gemma4_unified_text", **_GEMMA4_TEXT, "sliding_window": 100},
        {"vision_config": {**_GEMMA4_PATCHES, "mm_embed_dim": 24, "output_proj_dims": 24, "mm_posemb_size": 80}},
        _GEMMA4_PROCESSOR,
        _GEMMA4_TOKENS,
    ),
}
MODELS["qwen4_moe"] = {"family": "qwen4_moe_text", **NGRAMS}, *MODELS["qwen3_5"][1:]
MARKERS = {
    "gemma3": "<start_of_image>",
    **dict.fromkeys(("qwen3_5", "qwen4_moe"), "<|vision_start|><|image_pad|><|vision_end|>"),
}


def image_processor(name):
    kind, settings = MODELS[name][2]
    return getattr(transformers, f"{kind}ImageProcessorPil")(**copy.deepcopy(settings))


def make_vision_model(name, folder, **sizes):
    if name not in transformers.CONFIG_MAPPING or not hasattr(transformers, "Gemma3ImageProcessorPil"):
        pytest.skip(f"transformers {transformers.__version__} lacks {name}")
    text, outer, _, tokens = copy.deepcopy(MODELS[name])
    outer["image_token_index" if name == "gemma3" else "image_token_id"] = VOCAB
    make_model(folder, **text, **sizes, vocab_size=280, max_position_embeddings=1024, wrapper=(name, outer))
    _randomize_buffers(folder)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(tokens)
    assert tokenizer.token_to_id(tokens[0]) == VOCAB
    tokenizer.save(str(folder / "tokenizer.json"))
    Path(folder, "chat_template.jinja").write_text(TEMPLATE.replace("MARKER", MARKERS.get(name, tokens[0])))
    Path(folder, "preprocessor_config.json").write_text(json.dumps(image_processor(name).to_dict()))
    return str(folder)


def _randomize_buffers(folder):
    """Gemma 4's bounds start as infinities, and its standardization as whatever was in memory."""
    tensors = load_file(folder / "model.safetensors")
    for name, tensor in tensors.items():
        if name.endswith(("_min", "_max")):
            tensors[name] = (1 + torch.rand(())) * (-1 if name.endswith("_min") else 1)
        elif ".std_" in name:
            tensors[name] = 1 + 0.3 * torch.randn_like(tensor)
    save_file(
        {name: tensor.clone() for name, tensor in tensors.items()}, folder / "model.safetensors", {"format": "pt"}
    )


def load_tower(model, backend, mmproj=None, options=None):
    opened = open_tower(ModelFiles(model), mmproj, options or {})
    tower = tower_of(opened)(opened, backend, 48)
    opened.checkpoint.finish()
    return tower


def embeddings_of(tower, image):
    steps = tower.encode(tower.tiles(image))
    try:
        while True:
            next(steps)
    except StopIteration as end:
        return end.value


def picture(seed, width=44, height=28):
    """Blocks of colour, in which any turn, flip or shift shows."""
    blocks = np.random.default_rng(seed).integers(0, 256, (4, 5, 3), np.uint8)
    return PIL.Image.fromarray(blocks).resize((width, height), PIL.Image.Resampling.NEAREST)


def saved(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def data_url(data, media_type="image/png"):
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"


def reference_inputs(name, tokens, pictures):
    """What transformers' model takes for a prompt in which the placeholders are those of these pictures."""
    ids = torch.tensor([tokens])
    inputs = dict(image_processor(name)([pictures] if name == "idefics3" else pictures, return_tensors="pt"))
    if name.startswith("gemma4"):
        ids[ids == _GEMMA4_TEXT["pad_token_id"]] = VOCAB
        del inputs["num_soft_tokens_per_image"]
    if name == "gemma4_unified":
        inputs = _merged_patches(**inputs)
    inputs.pop("num_crops", None)
    kinds = {"gemma3": "token_type_ids", "idefics3": None}.get(name, "mm_token_type_ids")
    return {"input_ids": ids, **inputs} | ({kinds: (ids == VOCAB).long()} if kinds else {})


def _merged_patches(pixel_values, image_position_ids):
    """Its own processor needs torchvision. It gives the same pixels, in patches of twice the side."""
    merged, positions = torch.zeros(len(pixel_values), 70, 48), torch.full((len(pixel_values), 70, 2), -1)
    for index, (patches, places) in enumerate(zip(pixel_values, image_position_ids, strict=True)):
        columns, rows = (places.max(0).values + 1).tolist()
        pixels = (
            patches[: rows * columns].view(rows, columns, 2, 2, 3).transpose(1, 2).reshape(2 * rows, 2 * columns, 3)
        )
        for token, (row, column) in enumerate(np.ndindex(rows // 2, columns // 2)):
            merged[index, token] = pixels[4 * row : 4 * row + 4, 4 * column : 4 * column + 4].flatten()
            positions[index, token] = torch.tensor([column, row])
    return {"pixel_values": merged, "image_position_ids": positions}
