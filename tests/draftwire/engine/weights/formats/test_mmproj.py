"""The files here are written as llama.cpp's converter writes them, with the gguf package's own table of names."""

import json
import re
import shutil
from pathlib import Path

import gguf
import pytest
import torch
from safetensors.torch import load_file

from draftwire.engine.backends.torch.torch_backend import TorchBackend
from draftwire.engine.models.towers.table import open_tower
from draftwire.engine.weights.hub import ModelFiles
from draftwire.errors import ConfigError
from tests.support.gguf_files import finish, write_gguf
from tests.support.models import TARGET
from tests.support.towers import embeddings_of, image_processor, load_tower, picture

PROJECTORS = {
    "idefics3": "idefics3",
    "gemma3": "gemma3",
    "qwen3_5": "qwen3vl_merger",
    "gemma4": "gemma4v",
    "gemma4_unified": "gemma4uv",
}
OPTIONS = {
    "qwen3_5": {"size": {"shortest_edge": 64, "longest_edge": 1500}},
    "gemma4": {"max_soft_tokens": 70},
    "gemma4_unified": {"max_soft_tokens": 70},
}
NAMES = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, 4)
ENDINGS = ".weight", ".bias", ".input_min", ".input_max", ".output_min", ".output_max"
# To the names that the table knows, or else to those in the file.
RENAMED = {
    r"^model\.visual\.": "visual.",
    r"^model\.vision_tower\.encoder\.": "vision_model.model.",
    r"^vision_tower\.(?!vision_model)": "vision_tower.vision_model.",
    r"(\.linear\.|_)weight$": ".weight",
    r"_table$": "_table.weight",
    r".*merger\.linear_fc1": "mm.0",
    r".*merger\.linear_fc2": "mm.2",
    r".*merger\.norm": "v.post_ln",
    r".*\.patch_dense": "v.patch_embd",
    r".*\.patch_ln": "v.patch_norm.",
    r".*\.pos_norm": "v.patch_norm.3",
    r".*\.pos_embedding$": "v.position_embd.weight",
}


def converted(name, tensor):
    for old, new in RENAMED.items():
        name = re.sub(old, new, name)
    if name == "visual.patch_embed.proj.weight":
        return {"v.patch_embd.weight": tensor[:, :, 0], "v.patch_embd.weight.1": tensor[:, :, 1]}
    if "soft_emb_norm" in name:
        tensor = tensor + 1
    elif "input_proj.weight" in name:
        tensor = tensor.view(-1, 2, 2, 3).permute(0, 3, 1, 2)
    elif name.startswith(("v.patch_embd.weight", "v.patch_norm.1")):
        tensor = tensor[..., torch.arange(48).view(16, 3).T.flatten()]
    elif name == "v.position_embd.weight":
        tensor = tensor.transpose(0, 1)
    return {NAMES.get_name(name, ENDINGS) or name: torch.atleast_1d(tensor)}


def write_mmproj(name, folder, path, swapped=False):
    writer, processor = gguf.GGUFWriter(path, "clip"), image_processor(name)
    vision = json.loads(Path(folder, "config.json").read_text())["vision_config"]
    writer.add_string("clip.vision.projector_type" if "gemma4" in name else "clip.projector_type", PROJECTORS[name])
    sizes = {
        "embedding_length": 24,
        "feed_forward_length": 40,
        "block_count": 2,
        "attention.head_count": 2,
        "patch_size": 2,
    }
    sizes |= {
        "image_size": 16,
        "projection_dim": 1536 if name == "gemma4" else 48,
        "projector.scale_factor": 2,
        "preproc_image_size": 32,
    }
    for key, size in sizes.items():
        writer.add_uint32(f"clip.vision.{key}", size)
    writer.add_float32("clip.vision.attention.layer_norm_epsilon", vision.get("layer_norm_eps", 1e-6))
    writer.add_vision_image_mean(list(map(float, processor.image_mean)))
    writer.add_vision_image_std(list(map(float, processor.image_std)))
    for stored, tensor in load_file(Path(folder, "model.safetensors")).items():
        if not any(part in stored for part in ("language_model", "text_model", "lm_head", ".head.")):
            for key, values in converted(stored, tensor).items():
                if swapped:
                    key = key.replace("_up", "_@").replace("_down", "_up").replace("_@", "_down")
                writer.add_tensor(key, values.contiguous().numpy())
    finish(writer)
    return str(path)


@pytest.fixture(scope="module")
def language_model(tmp_path_factory):
    return write_gguf(TARGET, tmp_path_factory.mktemp("gguf") / "tiny-Q4_K_M.gguf")


def embeddings(model, mmproj=None, options=None):
    tower = load_tower(model, TorchBackend(torch.float32), mmproj, options)
    return embeddings_of(tower, picture(1)), (tower.layout(44, 28), tower.is_bidirectional)


@pytest.mark.parametrize(("name", "swapped"), [*((name, False) for name in PROJECTORS), ("gemma3", True)])
def test_an_mmproj_gives_the_embeddings_of_the_checkpoint_that_it_was_made_from(
    vision_model, language_model, tmp_path, name, swapped
):
    mmproj = write_mmproj(name, vision_model(name), tmp_path / "tower.gguf", swapped)
    ours, theirs = embeddings(language_model, mmproj, OPTIONS.get(name)), embeddings(vision_model(name))
    torch.testing.assert_close(ours[0], theirs[0], atol=1e-4, rtol=1e-4)
    assert ours[1] == theirs[1]


@pytest.mark.parametrize(
    ("filename", "neighbour", "is_found"),
    [
        ("mmproj-model-f16.gguf", "tiny-IQ4_XS.gguf", True),
        ("mmproj-tiny-BF16.gguf", "other-Q8_0.gguf", True),
        ("tiny.mmproj-Q8_0.gguf", "other-Q8_0.gguf", True),
        ("mmproj-F16.gguf", "other-Q8_0.gguf", False),
        ("mmproj-other-f16.gguf", "tiny-Q8_0.gguf", False),
    ],
)
def test_one_in_the_same_folder_is_taken_unless_it_may_be_another_models(
    vision_model, language_model, tmp_path, filename, neighbour, is_found
):
    write_mmproj("idefics3", vision_model("idefics3"), tmp_path / filename)
    (tmp_path / neighbour).touch()
    assert bool(open_tower(ModelFiles(shutil.copy(language_model, tmp_path)), None, {})) == is_found


def test_a_wrong_file_or_setting_is_refused_by_name(vision_model, language_model):
    with pytest.raises(ConfigError, match="projector_type is '', and not one of"):
        embeddings(language_model, language_model)
    with pytest.raises(ConfigError, match="--mmproj is for a GGUF"):
        embeddings(vision_model("gemma3"), language_model)
    with pytest.raises(ConfigError, match="cannot set max_pixels; this model takes size, do_image_splitting"):
        embeddings(vision_model("idefics3"), options={"max_pixels": 1})
