"""Qwen3.5 and its successors: a picture keeps about its own size, and each square of patches becomes a token."""

from math import isqrt

import numpy as np
import torch

from draftwire.engine.models.layers.ops import Backend, Ops, Rows
from draftwire.engine.models.towers.encoder import Encoder, PlainBlock, Steps, TowerLoader, in_slices, read_shape
from draftwire.engine.models.towers.tower import Tile, Tower, TowerFiles, in_squares
from draftwire.engine.weights.checkpoint import Checkpoint, stacked_rows
from draftwire.images.files import Picture
from draftwire.images.spans import ImageLayout

_DEFAULTS = {
    "depth": 27,
    "hidden_size": 1152,
    "intermediate_size": 4304,
    "num_heads": 16,
    "patch_size": 16,
    "spatial_merge_size": 2,
    "temporal_patch_size": 2,
    "num_position_embeddings": 2304,
}
_PLAIN_NAMES = {
    r"^blocks\.(\d+)\.norm": r"blocks.\1.layer_norm",
    r"\.attn\.proj\.": ".self_attn.out_proj.",
    r"\.mlp\.linear_": ".mlp.",
}


class Qwen35(Tower):
    marker = "<|vision_start|><|image_pad|><|vision_end|>"
    processor_name = "Qwen2VLImageProcessor"
    options = ("size", "min_pixels", "max_pixels")

    def __init__(self, files: TowerFiles, backend: Backend, width: int) -> None:
        super().__init__(files, backend, width)
        config = files.config.section("vision_config").with_defaults(_DEFAULTS)
        usual = {"num_hidden_layers": config.size("depth"), "num_attention_heads": config.size("num_heads")}
        shape = read_shape(config.updated(usual), config.section("rope_parameters").positive("rope_theta", 1e4))
        loader, hidden = TowerLoader(files.checkpoint, backend, shape), shape.hidden_size
        _tidy(files.checkpoint, shape.layers, hidden)
        self._patch, self._merged = config.size("patch_size"), config.size("spatial_merge_size")
        kernel = 3, config.size("temporal_patch_size"), self._patch, self._patch
        embedding = loader.convolution("patch_embed.proj", *kernel)
        side = isqrt(config.size("num_position_embeddings"))
        self._positions = loader.floats("pos_embed.weight", side**2, hidden).view(side, side, hidden)
        self._encoder = Encoder(loader, [PlainBlock(loader, f"blocks.{index}") for index in range(shape.layers)])
        inner = hidden * self._merged**2
        self._norm = loader.layer_norm("merger.norm")
        self._up = loader.matrix({"merger.linear_fc1": inner}, inner)
        self._down = loader.matrix({"merger.linear_fc2": width}, inner)
        self._enter = backend.compile(lambda ops, patches, positions: [ops.linear(patches, embedding, positions)])
        self._leave = backend.compile(self._merge)

    def layout(self, width: int, height: int) -> ImageLayout:
        token, size = self._patch * self._merged, self.processor.size
        resized = self.processor_module.smart_resize(height, width, token, size["shortest_edge"], size["longest_edge"])
        rows, columns = (pixels // token for pixels in resized)
        return ImageLayout(("<|vision_start|>", "<|vision_end|>"), (rows * columns,), columns)

    def tiles(self, picture: Picture) -> list[Tile]:
        """The processor lists the patches square by square."""
        processed = self.processor([picture])
        _, rows, columns = map(int, processed["image_grid_thw"][0])
        return [Tile(torch.from_numpy(processed["pixel_values"]), rows, columns)]

    def encode_tile(self, tile: Tile) -> Steps:
        def by_square(values: torch.Tensor) -> torch.Tensor:
            return in_squares(values.flatten(0, 1), tile.columns, self._merged).flatten(0, 1)

        stretched = _stretched(_stretched(self._positions, tile.rows).transpose(0, 1), tile.columns).transpose(0, 1)
        coordinates = by_square(torch.from_numpy(np.indices((tile.rows, tile.columns))).permute(1, 2, 0))
        x = yield from in_slices(self._enter, tile.patches, by_square(stretched).to(tile.patches.dtype))
        x = yield from self._encoder.run(x, coordinates.numpy())
        return (yield from in_slices(self._leave, x.reshape(len(x) // self._merged**2, -1)))

    def _merge(self, ops: Ops[Rows], x: Rows) -> list[Rows]:
        """A row is a square's patches side by side, each of which has a norm of its own."""
        return [ops.linear(ops.activate(ops.linear(ops.norm(x, self._norm), self._up), "gelu"), self._down)]


def _stretched(table: torch.Tensor, length: int) -> torch.Tensor:
    """Interpolated along its first axis, in steps that round alike on every processor."""
    places = torch.arange(length, dtype=torch.float64) * (len(table) - 1) / max(length - 1, 1)
    below, above = places.floor().long().to(table.device), places.ceil().long().to(table.device)
    share = places.frac().to(table.device, table.dtype)[:, None, None]
    return table[below] * (1 - share) + table[above] * share


def _tidy(checkpoint: Checkpoint, layers: int, hidden: int) -> None:
    for pattern, replacement in _PLAIN_NAMES.items():
        checkpoint.rename(pattern, replacement)
    for index in range(layers):
        for kind, shape in (("weight", (3 * hidden, hidden)), ("bias", (3 * hidden,))):
            parts = stacked_rows({f"blocks.{index}.self_attn.{part}_proj.{kind}": hidden for part in "qkv"})
            checkpoint.split(f"blocks.{index}.attn.qkv.{kind}", shape, parts)
