"""SigLIP, which encodes squares of one size. SmolVLM and Gemma 3 each put a projection of their own after it."""

import torch

from draftwire.engine.models.layers.ops import Ops, Rows
from draftwire.engine.models.towers.encoder import Encoder, PlainBlock, Steps, TowerLoader, in_slices
from draftwire.engine.models.towers.tower import Tile
from draftwire.engine.weights.settings import Settings

_CHANNELS = 3


class Siglip:
    def __init__(self, loader: TowerLoader, config: Settings) -> None:
        self.image_size, self._patch = config.size("image_size"), config.size("patch_size")
        self.side = self.image_size // self._patch  # in patches
        self._backend, shape = loader.backend, loader.config
        self._embedding = loader.convolution("embeddings.patch_embedding", _CHANNELS, self._patch, self._patch)
        positions = loader.weights.take("embeddings.position_embedding.weight", self.side**2, shape.hidden_size)
        self._positions = self._backend.activations(positions).clone()
        blocks = [PlainBlock(loader, f"encoder.layers.{index}") for index in range(shape.layers)]
        self._encoder = Encoder(loader, blocks)
        self._norm = loader.layer_norm("post_layernorm")
        self._enter, self._leave = self._backend.compile(self._embed), self._backend.compile(self._normalize)

    def tile(self, pixels: torch.Tensor) -> Tile:
        """From [channels, image_size, image_size]."""
        patches = pixels.unfold(1, self._patch, self._patch).unfold(2, self._patch, self._patch)
        return Tile(patches.permute(1, 2, 0, 3, 4).reshape(self.side**2, -1), self.side, self.side)

    def encode(self, tile: Tile) -> Steps:
        """[patches, hidden]."""
        x = yield from in_slices(self._enter, tile.patches, self._positions)
        x = yield from self._encoder.run(x)
        return (yield from in_slices(self._leave, x))

    def _embed(self, ops: Ops[Rows], patches: Rows, positions: Rows) -> list[Rows]:
        return [ops.linear(patches, self._embedding, positions)]

    def _normalize(self, ops: Ops[Rows], x: Rows) -> list[Rows]:
        return [ops.norm(x, self._norm)]
