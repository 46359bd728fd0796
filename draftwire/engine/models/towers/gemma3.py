"""Gemma 3: any picture becomes one square, whose patches are averaged down to a fixed number of tokens."""

from math import isqrt

import torch

from draftwire.engine.models.layers.ops import Backend, Norm
from draftwire.engine.models.towers.encoder import Steps, TowerLoader, in_slices, read_shape
from draftwire.engine.models.towers.siglip import Siglip
from draftwire.engine.models.towers.tower import Tile, Tower, TowerFiles, average_squares
from draftwire.images.files import Picture
from draftwire.images.spans import ImageLayout

_DEFAULTS = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "image_size": 224,
    "patch_size": 16,
}


class Gemma3(Tower):
    marker = "<start_of_image>"
    processor_name = "Gemma3ImageProcessor"
    is_bidirectional = True

    def __init__(self, files: TowerFiles, backend: Backend, width: int) -> None:
        super().__init__(files, backend, width)
        files.checkpoint.skip_matching(r"head\.")  # SigLIP's own, which pools a whole picture
        config = files.config.section("vision_config").with_defaults(_DEFAULTS)
        loader = TowerLoader(files.checkpoint, backend, read_shape(config))
        self._siglip = Siglip(loader, config)
        self._tokens = files.config.size("mm_tokens_per_image", 256)
        hidden, name = loader.config.hidden_size, "multi_modal_projector"
        norm = Norm(1 + loader.floats(f"{name}.mm_soft_emb_norm.weight", hidden), loader.config.eps)
        transposed = files.checkpoint.take(f"{name}.mm_input_projection_weight", hidden, width)
        projection = backend.exact_matrix(transposed.T.contiguous())
        self._project = backend.compile(lambda ops, x: [ops.linear(ops.norm(x, norm), projection)])

    def layout(self, width: int, height: int) -> ImageLayout:
        return ImageLayout((f"\n\n{self.marker}", "<end_of_image>\n\n"), (self._tokens,))

    def tiles(self, picture: Picture) -> list[Tile]:
        size = dict.fromkeys(("height", "width"), self._siglip.image_size)
        (square,) = self.processor([picture], size=size, do_pan_and_scan=False)["pixel_values"]
        return [self._siglip.tile(torch.from_numpy(square))]

    def encode_tile(self, tile: Tile) -> Steps:
        x = yield from self._siglip.encode(tile)
        pooled = average_squares(x, tile.columns, tile.columns // isqrt(self._tokens))
        return (yield from in_slices(self._project, pooled))
