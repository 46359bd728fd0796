"""SmolVLM and Idefics 3: a picture is cut into squares, which are followed by a small copy of the whole."""

import torch

from draftwire.engine.models.layers.ops import Backend
from draftwire.engine.models.towers.encoder import Steps, TowerLoader, in_slices, read_shape
from draftwire.engine.models.towers.siglip import Siglip
from draftwire.engine.models.towers.tower import Tile, Tower, TowerFiles, in_squares
from draftwire.errors import ConfigError
from draftwire.images.files import Picture
from draftwire.images.spans import ImageLayout

_DEFAULTS = {
    "hidden_size": 1152,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 16,
    "image_size": 224,
    "patch_size": 32,
}
_FENCE = "<fake_token_around_image>"


class SmolVlm(Tower):
    marker = "<image>"
    processor_name = "Idefics3ImageProcessor"
    options = ("size", "do_image_splitting")

    def __init__(self, files: TowerFiles, backend: Backend, width: int) -> None:
        super().__init__(files, backend, width)
        config = files.config.section("vision_config").with_defaults(_DEFAULTS)
        loader = TowerLoader(files.checkpoint, backend, read_shape(config))
        self._siglip = Siglip(loader, config)
        self._merged = files.config.size("scale_factor", 2)  # patches along each side of a token
        inputs = loader.config.hidden_size * self._merged**2
        projection = loader.matrix({"connector.modality_projection.proj": width}, inputs)
        self._project = backend.compile(lambda ops, x: [ops.linear(x, projection)])

        square, processor = self._siglip.image_size, self.processor
        if processor.max_image_size["longest_edge"] != square or not processor.do_resize:
            raise ConfigError(f"its image processor must resize, and cut squares of {square} pixels")
        if processor.size["longest_edge"] % square:
            raise ConfigError(f"its image processor's size must have a longest_edge that is a multiple of {square}")

    def layout(self, width: int, height: int) -> ImageLayout:
        _, rows, columns = self.processor.get_number_of_image_patches(height, width, {})
        texts, line_break = [], ""
        for row in range(1, rows + 1):
            for column in range(1, columns + 1):
                texts.append(f"{line_break}{_FENCE}<row_{row}_col_{column}>")
                line_break = "\n" * (column == columns)
        texts += [f"{line_break * 2}{_FENCE}<global-img>", _FENCE]
        return ImageLayout(tuple(texts), ((self._siglip.side // self._merged) ** 2,) * (len(texts) - 1))

    def tiles(self, picture: Picture) -> list[Tile]:
        (squares,) = self.processor([picture], do_pad=False)["pixel_values"]
        return [self._siglip.tile(torch.from_numpy(square)) for square in squares]

    def encode_tile(self, tile: Tile) -> Steps:
        x = yield from self._siglip.encode(tile)
        return (yield from in_slices(self._project, in_squares(x, tile.columns, self._merged).flatten(1)))
