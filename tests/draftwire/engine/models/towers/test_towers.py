import pytest
import torch

from draftwire.engine.backends.cpu.cpu_backend import CpuBackend
from draftwire.engine.backends.cpu.kernels import _native
from draftwire.engine.backends.torch.torch_backend import TorchBackend
from tests.support.towers import embeddings_of, load_tower, picture


@pytest.mark.parametrize("name", ["qwen3_5", "gemma4"])
def test_embeddings_have_the_same_bits_for_any_kernels_threads_and_slices(vision_model, monkeypatch, name):
    expected = embeddings_of(load_tower(vision_model(name), CpuBackend(torch.bfloat16)), picture(1))
    monkeypatch.setattr("draftwire.engine.models.towers.encoder._SLICE_ROWS", 37)
    for kernels in _native.instruction_sets():
        tower = load_tower(vision_model(name), CpuBackend(torch.bfloat16, threads=3, kernels=kernels))
        assert torch.equal(embeddings_of(tower, picture(1)), expected)


@pytest.mark.parametrize("name", ["idefics3", "qwen3_5", "gemma4"])
def test_a_layout_has_room_for_just_what_the_processor_makes_of_any_size(vision_model, name):
    tower = load_tower(vision_model(name), TorchBackend(torch.float32))
    for size in [(1, 1), (3, 1), (1, 3), (32, 16), (33, 17), (17, 33), (190, 1), (2, 150), (65, 64)]:
        assert sum(tower.layout(*size).lengths) == len(embeddings_of(tower, picture(1, *size))), size
