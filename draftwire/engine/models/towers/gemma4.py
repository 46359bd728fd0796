"""Gemma 4: a picture keeps its proportions, at the size that fills a budget of tokens. The 12B model has no encoder."""

from dataclasses import replace
from operator import itemgetter
from typing import ClassVar

import numpy as np
import torch
from numpy.typing import NDArray

from draftwire.engine.models.layers.ops import Backend, Ops, Program, Rows
from draftwire.engine.models.towers.encoder import Encoder, Steps, TowerLoader, in_slices, read_shape
from draftwire.engine.models.towers.tower import Tile, Tower, TowerFiles, average_squares, in_squares
from draftwire.engine.weights.checkpoint import Checkpoint
from draftwire.images.files import Picture
from draftwire.images.spans import ImageLayout

_DEFAULTS = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 16,
    "num_attention_heads": 12,
    "num_key_value_heads": 12,
    "head_dim": 64,
}
_ATTENTION = "use_bidirectional_attention"
_CHANNELS = 3
_PROJECTION = "embed_vision.embedding_projection"
_UNIFIED_EPS = 1e-5  # of its layer norms


class _Gemma4Base(Tower):
    marker = "<|image|>"
    processor_name = "Gemma4ImageProcessor"
    options = ("max_soft_tokens",)
    text_defaults: ClassVar[dict[str, str]] = {}

    def __init__(self, files: TowerFiles, backend: Backend, width: int) -> None:
        super().__init__(files, backend, width)
        text = files.config.section("text_config")
        self.is_bidirectional = text.with_defaults(self.text_defaults).values.get(_ATTENTION) == "vision"
        self.token_id = text.get("pad_token_id", int, 0)  # whose embeddings for each layer an image's places get
        self._patch, self._merged = self.processor.patch_size, self.processor.pooling_kernel_size

    def layout(self, width: int, height: int) -> ImageLayout:
        patches = self.processor.max_soft_tokens * self._merged**2
        resize = self.processor_module.get_aspect_ratio_preserving_size
        height, width = resize(height, width, self._patch, patches, self._merged)
        return ImageLayout(("<|image>", "<image|>"), (height * width // (self._patch * self._merged) ** 2,))

    def tiles(self, picture: Picture) -> list[Tile]:
        """Without the processor's padding."""
        processed = self.processor([picture])
        columns, rows = map(int, processed["image_position_ids"][0].max(0) + 1)
        return [Tile(torch.from_numpy(processed["pixel_values"][0][: rows * columns]), rows, columns)]

    def _positions(self, table: torch.Tensor, rows: int, columns: int) -> torch.Tensor:
        """From [2, places, width], which has the columns' first, to [rows * columns, width]."""
        across, down = (self.backend.activations(part) for part in (table[0, :columns], table[1, :rows]))
        return (across + down[:, None]).flatten(0, 1)


class Gemma4(_Gemma4Base):
    def __init__(self, files: TowerFiles, backend: Backend, width: int) -> None:
        super().__init__(files, backend, width)
        config, checkpoint = files.config.section("vision_config").with_defaults(_DEFAULTS), files.checkpoint
        shape = read_shape(config, config.section("rope_parameters").positive("rope_theta", 100.0))
        loader, hidden = TowerLoader(checkpoint, backend, shape), shape.hidden_size
        checkpoint.rename(r"\.linear\.weight$", ".weight")
        _pair_up_rotations(checkpoint, shape.head_size)
        embedding = loader.matrix({"patch_embedder.input_proj": hidden}, _CHANNELS * self._patch**2)
        places = config.size("position_embedding_size", 10240)
        self._table = checkpoint.take("patch_embedder.position_embedding_table", 2, places, hidden).clone()
        self._encoder = Encoder(loader, [_Block(loader, f"encoder.layers.{index}") for index in range(shape.layers)])
        self._standard = None
        if config.get("standardize", bool, False):
            self._standard = loader.floats("std_bias", hidden), loader.floats("std_scale", hidden)
        self._enter = backend.compile(lambda ops, patches, positions: [ops.linear(patches, embedding, positions)])
        self._leave = _projection(loader, width)

    def encode_tile(self, tile: Tile) -> Steps:
        positions = self._positions(self._table, tile.rows, tile.columns)
        x = yield from in_slices(self._enter, 2 * (tile.patches - 0.5), positions)
        x = yield from self._encoder.run(x, _coordinates(tile))
        pooled = average_squares(x.float(), tile.columns, self._merged) * x.shape[1] ** 0.5
        if self._standard:
            bias, scale = self._standard
            pooled = (pooled - bias) * scale
        return (yield from in_slices(self._leave, pooled.to(x.dtype)))


class Gemma4Unified(_Gemma4Base):
    """Each square of patches goes through one product."""

    text_defaults = {_ATTENTION: "vision"}

    def __init__(self, files: TowerFiles, backend: Backend, width: int) -> None:
        super().__init__(files, backend, width)
        config, checkpoint = files.config.section("vision_config"), files.checkpoint
        checkpoint.rename(r"^embed_vision\.(?=patch_|pos_)|multimodal_embedder\.", "")  # as transformers holds them
        hidden, inputs = config.size("mm_embed_dim", 3840), _CHANNELS * (self._patch * self._merged) ** 2
        shape = replace(read_shape(config.updated(_DEFAULTS)), hidden_size=hidden)
        loader = TowerLoader(checkpoint, backend, shape)
        self._pixel_norm = loader.layer_norm("patch_ln1", inputs, _UNIFIED_EPS)
        self._dense = loader.matrix({"patch_dense": hidden}, inputs)
        self._patch_norm = loader.layer_norm("patch_ln2", hidden, _UNIFIED_EPS)
        self._position_norm = loader.layer_norm("pos_norm", hidden, _UNIFIED_EPS)
        table = checkpoint.take("pos_embedding", config.size("mm_posemb_size", 1120), 2, hidden)
        self._table = table.transpose(0, 1).clone()
        self._enter, self._leave = backend.compile(self._embed), _projection(loader, width)

    def encode_tile(self, tile: Tile) -> Steps:
        side, patch = self._merged, self._patch
        squares = in_squares(tile.patches, tile.columns, side).view(-1, side, side, patch, patch * _CHANNELS)
        positions = self._positions(self._table, tile.rows // side, tile.columns // side)
        x = yield from in_slices(self._enter, squares.transpose(2, 3).flatten(1), positions)
        return (yield from in_slices(self._leave, x))

    def _embed(self, ops: Ops[Rows], pixels: Rows, positions: Rows) -> list[Rows]:
        x = ops.norm(ops.linear(ops.norm(pixels, self._pixel_norm), self._dense), self._patch_norm)
        return [ops.norm(ops.add(x, positions), self._position_norm)]


class _Clipped:
    """A product whose inputs and outputs the checkpoint may hold within bounds."""

    def __init__(self, loader: TowerLoader, name: str, outputs: int, inputs: int) -> None:
        self._matrix = loader.matrix({name: outputs}, inputs)
        self._bounds = {}
        for side in ("input", "output") if f"{name}.input_min" in loader.weights else ():
            self._bounds[side] = [float(loader.weights.take(f"{name}.{side}_{end}")) for end in ("min", "max")]

    def __call__(self, ops: Ops[Rows], x: Rows) -> Rows:
        if not self._bounds:
            return ops.linear(x, self._matrix)
        return ops.clamp(ops.linear(ops.clamp(x, *self._bounds["input"]), self._matrix), *self._bounds["output"])


class _Block:
    def __init__(self, loader: TowerLoader, prefix: str) -> None:
        config, name = loader.config, f"{prefix}.self_attn"
        hidden, inner, size = config.hidden_size, config.intermediate_size, config.head_size
        self._queries = _Clipped(loader, f"{name}.q_proj", config.heads * size, hidden)
        self._keys = _Clipped(loader, f"{name}.k_proj", config.kv_heads * size, hidden)
        self._values = _Clipped(loader, f"{name}.v_proj", config.kv_heads * size, hidden)
        self._output = _Clipped(loader, f"{name}.o_proj", hidden, config.heads * size)
        self._value_norm = loader.bare_norm(size)
        query_norm, key_norm = loader.norm(f"{name}.q_norm", size), loader.norm(f"{name}.k_norm", size)
        self._attention = loader.attention(query_norm=query_norm, key_norm=key_norm, scale=1.0)
        self._gate = _Clipped(loader, f"{prefix}.mlp.gate_proj", inner, hidden)
        self._up = _Clipped(loader, f"{prefix}.mlp.up_proj", inner, hidden)
        self._down = _Clipped(loader, f"{prefix}.mlp.down_proj", hidden, inner)
        self._before_attention = loader.norm(f"{prefix}.input_layernorm")
        self._after_attention = loader.norm(f"{prefix}.post_attention_layernorm")
        self._before_mlp = loader.norm(f"{prefix}.pre_feedforward_layernorm")
        self._after_mlp = loader.norm(f"{prefix}.post_feedforward_layernorm")

    def store(self, ops: Ops[Rows], x: Rows) -> list[Rows]:
        x = ops.norm(x, self._before_attention)
        keys_and_values = ops.concat(self._keys(ops, x), ops.norm(self._values(ops, x), self._value_norm))
        return [ops.store(ops.concat(self._queries(ops, x), keys_and_values), self._attention)]

    def finish(self, ops: Ops[Rows], x: Rows, queries: Rows) -> list[Rows]:
        x = ops.add(x, ops.norm(self._output(ops, ops.attend(queries, self._attention)), self._after_attention))
        normed = ops.norm(x, self._before_mlp)
        inner = ops.gate(self._up(ops, normed), self._gate(ops, normed), "gelu_tanh")
        return [ops.add(x, ops.norm(self._down(ops, inner), self._after_mlp))]


def _projection(loader: TowerLoader, width: int) -> Program:
    hidden = loader.config.hidden_size
    norm, matrix = loader.bare_norm(hidden), loader.matrix({_PROJECTION: width}, hidden)
    return loader.backend.compile(lambda ops, x: [ops.linear(ops.norm(x, norm), matrix)])


def _coordinates(tile: Tile) -> NDArray[np.intp]:
    """[patches, 2]: each one's column, and then its row."""
    return np.stack(np.divmod(np.arange(tile.rows * tile.columns), tile.columns)[::-1], axis=1)


def _pair_up_rotations(checkpoint: Checkpoint, head_size: int) -> None:
    """Gemma turns each half of a head within itself. With the middle quarters swapped, that is the usual RoPE."""
    for name, shape in list(checkpoint.shapes.items()):
        if name.endswith((".q_proj.weight", ".k_proj.weight", ".q_norm.weight", ".k_norm.weight")):
            order = torch.arange(shape[0]).view(-1, 2, 2, head_size // 4).transpose(1, 2).flatten()
            checkpoint.split(name, shape, {name: itemgetter(order)})
