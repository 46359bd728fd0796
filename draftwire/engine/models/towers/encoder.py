"""The transformer inside a tower, in which every patch attends to all the others."""

from array import array
from collections.abc import Generator, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from draftwire.engine.models.layers.cache.layout import Layout, PageTable, Span
from draftwire.engine.models.layers.cache.plan import pages_for
from draftwire.engine.models.layers.cache.spec import Paged
from draftwire.engine.models.layers.config import DecoderConfig
from draftwire.engine.models.layers.loader import Loader
from draftwire.engine.models.layers.ops import Activation, Attention, Mask, Matrix, Norm, Ops, Program, Rows
from draftwire.engine.models.layers.rope import NO_ROPE, Rope
from draftwire.engine.weights.quantized import QuantizedMatrix, dense
from draftwire.engine.weights.settings import Settings

# Work that pauses after each slice, so that running sequences can have a pass. It yields the slice's rows.
Steps = Generator[int, None, torch.Tensor]

_SLICE_ROWS, _DEVICE_SLICE_ROWS = 264, 8192  # of one layer; either takes about as long as a pass


def read_shape(config: Settings, rope_theta: float = 0.0) -> DecoderConfig:
    """With `rope_theta`, half of a head's pairs turn by each of a patch's two coordinates."""
    activation = config.get("hidden_act", str, config.get("hidden_activation", str, "gelu_pytorch_tanh"))
    if activation != "gelu_pytorch_tanh":
        raise config.error("hidden_act", f"'{activation}' is not gelu_pytorch_tanh")
    hidden, heads = config.size("hidden_size"), config.size("num_attention_heads")
    head_size, rope = config.size("head_dim", hidden // heads), NO_ROPE
    if rope_theta:
        if head_size % 4:
            raise config.error("head_dim", f"must be a multiple of 4, not {head_size}")
        pairs = head_size // 4
        frequencies = (rope_theta ** -(np.arange(pairs) / pairs)).astype(np.float32).tolist()
        rope = Rope(tuple(frequencies) * 2, axes=(0,) * pairs + (1,) * pairs)
    return DecoderConfig(
        vocab_size=0,
        hidden_size=hidden,
        intermediate_size=config.size("intermediate_size"),
        heads=heads,
        kv_heads=config.size("num_key_value_heads", heads),
        head_size=head_size,
        windows=(0,) * config.size("num_hidden_layers"),
        eps=config.positive("layer_norm_eps", config.positive("rms_norm_eps", 1e-6)),
        rope=rope,
        tied=False,
        max_positions=0,
    )


class TowerLoader(Loader):
    def matrix(
        self, outputs: Mapping[str, int], inputs: int, *, gated: bool | Activation = False, bias: bool | None = None
    ) -> Matrix:
        """As it is stored: --quantization is for the language model, whose weights are read for every token."""
        assert not gated
        parts, biases = self._stacked(outputs, inputs, bias)
        if any(isinstance(part, QuantizedMatrix) for part in parts):
            return self.backend.matrix(parts, biases)
        return self.backend.exact_matrix(dense(parts), biases)

    def convolution(self, name: str, *kernel: int) -> Matrix:
        """One whose stride is its size, and which is therefore a product with each patch."""
        hidden, take = self.config.hidden_size, self.weights.take
        weight = take(f"{name}.weight", hidden, *kernel).flatten(1)
        return self.backend.exact_matrix(weight, take(f"{name}.bias", hidden))

    def layer_norm(self, name: str, width: int | None = None, eps: float | None = None) -> Norm:
        width = width or self.config.hidden_size
        return Norm(
            self.floats(f"{name}.weight", width), eps or self.config.eps, bias=self.floats(f"{name}.bias", width)
        )

    def bare_norm(self, width: int) -> Norm:
        return Norm(torch.ones(width, device=self.backend.device), self.config.eps)

    def attention(self, **options: Any) -> Attention:
        """All the layers take turns with one cache, since none needs another's keys."""
        config = self.config
        return Attention(
            self.cache.add(Paged("tower", config.kv_heads, config.head_size)),
            config.heads,
            mask=Mask.IMAGE_FULL,
            **options,
        )


class Block(Protocol):
    """A layer, in two halves: all the patches' keys must be in the cache before any patch attends."""

    def store(self, ops: Ops[Rows], x: Rows) -> list[Rows]:
        """Gives the queries."""

    def finish(self, ops: Ops[Rows], x: Rows, queries: Rows) -> list[Rows]: ...


class PlainBlock:
    """The vision transformer's, with layer norms, biases, and an MLP that has no gate."""

    def __init__(self, loader: TowerLoader, prefix: str) -> None:
        config, name = loader.config, f"{prefix}.self_attn"
        hidden, inner = config.hidden_size, config.intermediate_size
        self._attention = loader.attention()
        self._attention_norm = loader.layer_norm(f"{prefix}.layer_norm1")
        self._qkv = loader.matrix({f"{name}.{part}_proj": hidden for part in "qkv"}, hidden)
        self._output = loader.matrix({f"{name}.out_proj": hidden}, hidden)
        self._mlp_norm = loader.layer_norm(f"{prefix}.layer_norm2")
        self._up = loader.matrix({f"{prefix}.mlp.fc1": inner}, hidden)
        self._down = loader.matrix({f"{prefix}.mlp.fc2": hidden}, inner)

    def store(self, ops: Ops[Rows], x: Rows) -> list[Rows]:
        return [ops.store(ops.linear(ops.norm(x, self._attention_norm), self._qkv), self._attention)]

    def finish(self, ops: Ops[Rows], x: Rows, queries: Rows) -> list[Rows]:
        x = ops.linear(ops.attend(queries, self._attention), self._output, x)
        inner = ops.activate(ops.linear(ops.norm(x, self._mlp_norm), self._up), "gelu_tanh")
        return [ops.linear(inner, self._down, x)]


class Encoder:
    def __init__(self, loader: TowerLoader, blocks: Sequence[Block]) -> None:
        self._backend = backend = loader.backend
        self._plan = backend.plan(loader.cache)
        self._halves = [(backend.compile(block.store), backend.compile(block.finish)) for block in blocks]

    def run(self, x: torch.Tensor, coordinates: NDArray[np.intp] | None = None) -> Steps:
        """`x` is [patches, hidden], and `coordinates` [patches, 2]."""
        pages, slices = pages_for(len(x)), _slices(x)
        cache, tables = self._backend.cache(self._plan, pages), [PageTable(array("i", range(pages)))]
        layouts = []
        for rows in slices:
            span = Span(len(rows), rows.start, len(x), (), tables, is_image=True)
            span.coordinates = None if coordinates is None else coordinates.__getitem__
            layouts.append(Layout(cache, [span], rows))
        states = [x[rows.start : rows.stop] for rows in slices]
        for store, finish in self._halves:
            queries: list[torch.Tensor] = []
            for state, layout in zip(states, layouts, strict=True):
                queries += store(state, layout=layout)
                yield len(state)
            for index, layout in enumerate(layouts):
                (states[index],) = finish(states[index], queries[index], layout=layout)
                yield len(states[index])
        return torch.cat(states)


def in_slices(program: Program, *inputs: torch.Tensor) -> Steps:
    """For a program of one output, in which no row needs another."""
    outputs: list[torch.Tensor] = []
    for rows in _slices(inputs[0]):
        outputs += program(*(each[rows.start : rows.stop] for each in inputs))
        yield len(rows)
    return torch.cat(outputs)


def _slices(x: torch.Tensor) -> list[range]:
    rows, size = range(len(x)), _SLICE_ROWS if x.is_cpu else _DEVICE_SLICE_ROWS
    return [rows[start : start + size] for start in rows[::size]]
