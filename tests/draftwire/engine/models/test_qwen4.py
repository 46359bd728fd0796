"""What the checks of every family do not reach in Qwen4: a long context, and a table of n-grams in FP8."""

from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from draftwire.engine.backends.cpu.cpu_backend import CpuBackend
from draftwire.engine.runner import Segment
from draftwire.tree import TokenTree
from tests.support.families import make_family
from tests.support.models import copy_model, load_runner, prompt_logits, reference_model, start_sequence


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_family("qwen4_moe", tmp_path_factory)


def test_blocks_are_chosen_across_chunks_of_attention_and_along_a_deep_branch(model):
    tokens = np.random.default_rng(1).integers(0, 256, 200).tolist()
    prompt, path = tokens[:190], tokens[190:]
    # Before each node of the path comes a sibling, so that no block's slots are its positions.
    parents = [parent for depth in range(len(path)) for parent in [2 * depth - 1] * 2]
    tree = TokenTree(tuple(token for own in path for token in (0, own)), tuple(parents))
    runner = load_runner(model, CpuBackend(torch.float32, threads=2))
    sequence = start_sequence(runner, slots=len(prompt) + len(tree))
    logits = runner.run([Segment(sequence, prompt, tree, outputs=len(prompt) + len(tree))]).logits
    with torch.no_grad():
        expected = reference_model(model)(torch.tensor([tokens])).logits[0]
    np.testing.assert_allclose(torch.cat([logits[:190], logits[191::2]]), expected, atol=1e-3)


def test_a_table_in_fp8_has_one_scale_for_all_its_shards(model, tmp_path):
    stored, expanded = (load_file(Path(model, "model.safetensors")) for _ in range(2))
    for name in [name for name in stored if ".ngram_embedding.shard_" in name]:
        stored[name] = (stored[name] * 64).to(torch.float8_e4m3fn)
        stored[name.partition(".shard_")[0] + ".weight_scale"] = torch.tensor([1 / 64])
        expanded[name] = stored[name].float() / 64
    method = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
    folders = copy_model(model, tmp_path / "fp8", config=method), copy_model(model, tmp_path / "expanded")
    for folder, tensors in zip(folders, (stored, expanded), strict=True):
        save_file(tensors, Path(folder, "model.safetensors"))
    np.testing.assert_array_equal(*map(prompt_logits, folders))
