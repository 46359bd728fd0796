"""What a tower says: what room a picture takes in a prompt, how it is cut into patches, and what becomes of those."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import reduce
from importlib import import_module
from typing import Any, ClassVar, NamedTuple

import torch

from draftwire.engine.models.layers.ops import Backend
from draftwire.engine.models.towers.encoder import Steps
from draftwire.engine.weights.checkpoint import Checkpoint
from draftwire.engine.weights.settings import Settings
from draftwire.images.files import Picture
from draftwire.images.spans import ImageLayout


@dataclass(frozen=True)
class TowerFiles:
    config: Settings  # the whole model's
    processing: Mapping[str, Any]  # the image processor's settings
    checkpoint: Checkpoint  # the tower's tensors, without the prefix that says that they are a tower's


class Tile(NamedTuple):
    """A picture, or a part of one that is encoded by itself."""

    patches: torch.Tensor  # [rows * columns, a patch's numbers]
    rows: int
    columns: int


class Tower:
    marker: ClassVar[str]  # what the chat template writes for an image
    processor_name: ClassVar[str]  # of transformers' class
    options: ClassVar[tuple[str, ...]] = ()  # the processor's settings that a flag may change
    is_bidirectional = False  # in the language model, an image's tokens attend to each other in both directions

    def __init__(self, files: TowerFiles, backend: Backend, width: int) -> None:
        """`width` is the language model's hidden size."""
        import transformers

        self.backend = backend
        self.token_id = files.config.get("image_token_id", int, files.config.get("image_token_index", int, 0))
        # Where transformers has both names, the plain one is the class that needs torchvision.
        kind = getattr(transformers, f"{self.processor_name}Pil", None) or getattr(transformers, self.processor_name)
        self.processor = kind(**files.processing)
        self.processor_module = import_module(kind.__module__)

    def layout(self, width: int, height: int) -> ImageLayout:
        raise NotImplementedError

    def tiles(self, picture: Picture) -> list[Tile]:
        """It uses no back end, so any thread may call it."""
        raise NotImplementedError

    def encode_tile(self, tile: Tile) -> Steps:
        raise NotImplementedError

    def encode(self, tiles: list[Tile]) -> Steps:
        """[placeholders, width], for all the spans of the picture's layout."""
        parts = []
        for tile in tiles:
            parts.append((yield from self.encode_tile(tile._replace(patches=self.backend.activations(tile.patches)))))
        return torch.cat(parts)


def in_squares(x: torch.Tensor, columns: int, side: int) -> torch.Tensor:
    """From [rows * columns, width] to [squares, side * side, width]. Both go row by row."""
    return x.reshape(-1, side, columns // side, side, x.shape[1]).transpose(1, 2).reshape(-1, side * side, x.shape[1])


def average_squares(x: torch.Tensor, columns: int, side: int) -> torch.Tensor:
    """Term by term, since the order in which torch would sum depends on the processor."""
    return (reduce(torch.add, in_squares(x.float(), columns, side).unbind(1)) / side**2).to(x.dtype)
