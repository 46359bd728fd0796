import torch

from draftwire.engine.backends.torch.torch_backend import TorchBackend
from draftwire.engine.backends.triton.triton_backend import TritonBackend
from draftwire.engine.runner import Segment
from draftwire.images.spans import ImageSpan
from tests.support.models import load_runner
from tests.support.towers import embeddings_of, load_tower, picture
from tests.support.triton_device import DEVICE
from tests.support.triton_runners import triton_runner


def test_a_tower_gives_torchs_embeddings_with_the_same_bits_however_it_is_sliced(vision_model, monkeypatch):
    folder, small = vision_model("qwen3_5"), picture(1, 12, 8)
    tower = load_tower(folder, TritonBackend(torch.float32, DEVICE))
    whole = embeddings_of(tower, small).cpu()
    expected = embeddings_of(load_tower(folder, TorchBackend(torch.float32)), small)
    torch.testing.assert_close(whole, expected, atol=1e-4, rtol=1e-4)
    for name in ("_SLICE_ROWS", "_DEVICE_SLICE_ROWS"):
        monkeypatch.setattr(f"draftwire.engine.models.towers.encoder.{name}", 13)
    assert torch.equal(embeddings_of(tower, small).cpu(), whole)


def test_an_images_rows_attend_in_both_directions_as_on_torch(vision_model):
    span, embeddings = ImageSpan(0, 12, b""), torch.randn(12, 48)

    def logits(runner):
        runner.open(0, images=[span])
        runner.reserve(0, 16)
        runner.run([Segment(0, [0] * 12, embeddings=[(0, embeddings)], is_image=True)])
        return runner.run([Segment(0, [5, 6], outputs=2)]).logits.cpu()

    expected = logits(load_runner(vision_model("gemma3"), TorchBackend(torch.float32)))
    torch.testing.assert_close(logits(triton_runner(vision_model("gemma3"))), expected, atol=1e-4, rtol=1e-4)
