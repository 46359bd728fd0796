"""Embeddings of the n-grams that end at each token, and the layer that adds them to the residual streams."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count, takewhile
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray

from draftwire.engine.models.layers.cache.layout import Layout
from draftwire.engine.models.layers.loader import Loader
from draftwire.engine.models.layers.ops import Convolution, Ops, Rows
from draftwire.engine.models.layers.streams import Streams
from draftwire.engine.weights.quantized import Weight, dense
from draftwire.engine.weights.settings import Settings
from draftwire.errors import ConfigError


@dataclass(frozen=True)
class NgramConfig:
    layers: tuple[int, ...] = ()  # those that have such embeddings
    longest: int = 3
    hashes: int = 8  # for each length from two up
    width: int = 0  # of all the hashes' embeddings side by side
    taps: int = 4
    boundary: int = 0  # the token that no n-gram reaches past, and that stands for what it cannot reach

    @classmethod
    def read(cls, config: Settings) -> Self:
        numbers = config.get("ple_layer_ids", list, [])
        if not numbers:
            return cls()
        if any(number not in range(1, config.size("num_hidden_layers") + 1) for number in numbers):
            raise config.error("ple_layer_ids", "must be layers, counted from 1")
        ends = config.values.get("ple_eos_token_id", config.values.get("eos_token_id"))  # the first is a GGUF's
        boundary = ends[0] if isinstance(ends, list) and ends else ends
        if not isinstance(boundary, int):
            raise config.error("eos_token_id", "is needed, since an n-gram ends there")
        ngrams = cls(
            layers=tuple(sorted({int(number) - 1 for number in numbers})),
            longest=config.size("ngram_size", cls.longest),
            hashes=config.size("heads_per_ngram", cls.hashes),
            width=config.size("ple_embed_dim", config.size("hidden_size")),
            taps=config.size("ple_conv_kernel_size", cls.taps),
            boundary=boundary,
        )
        if not ngrams.heads or ngrams.width % ngrams.heads:
            raise config.error("ple_embed_dim", f"must be a multiple of the {ngrams.heads} n-gram heads")
        return ngrams

    @property
    def heads(self) -> int:
        return (self.longest - 1) * self.hashes


class NgramTable:
    """It can be as large as the rest of the model, and a token reads a few rows. So it stays in its files."""

    def __init__(self, loader: Loader, name: str, config: NgramConfig) -> None:
        weights, table = loader.weights, f"{name}.ngram_embedding"
        self._config = config
        self._activations = loader.backend.activations

        def integers(part: str, length: int) -> NDArray[np.int64]:
            return weights.take(f"{name}.{part}", length, floating=False).numpy().astype(np.int64)

        def shard(stored: str) -> Weight:
            shape = weights.shape(stored)[0], config.width // config.heads
            if weights.is_quantized(stored):
                return weights.take_matrix(stored, *shape)
            return weights.take(stored, *shape, floating=not is_scaled)

        self._multipliers = integers("layer_multipliers", config.longest)
        self._sizes = integers("ngram_heads_vocab_sizes", config.heads)
        self._offsets = integers("ngram_heads_offsets", config.heads)
        self._scale = 1.0
        if is_scaled := f"{table}.weight_scale" in weights:  # then it is FP8
            self._scale = weights.take(f"{table}.weight_scale", *weights.shape(f"{table}.weight_scale")).item()
        numbered = takewhile(weights.__contains__, (f"{table}.shard_{number}.weight" for number in count()))
        self._shards = [shard(stored) for stored in list(numbered) or [f"{table}.weight"]]
        self._starts = np.cumsum([0, *map(len, self._shards)])
        if self._sizes.min() < 1 or self._offsets.min() < 0 or (self._offsets + self._sizes).max() > self._starts[-1]:
            cause = "it lacks the tensor of a shard, or its heads' sizes and offsets are wrong"
            raise ConfigError(f"{table} has only {self._starts[-1]} rows: {cause}")

    def look_up(self, tokens: Sequence[int], layout: Layout) -> torch.Tensor:
        """[rows, width]."""
        config = self._config
        ngrams = np.full((len(tokens), config.longest), config.boundary)  # the nearest token first
        for row, earlier in enumerate(layout.earlier_tokens(config.longest - 1)):
            own = [tokens[row], *takewhile(config.boundary.__ne__, earlier)]
            ngrams[row, : len(own)] = own
        hashes = np.bitwise_xor.accumulate(ngrams * self._multipliers, axis=1)[:, 1:]
        ids = hashes.repeat(config.hashes, axis=1) % self._sizes + self._offsets
        return self._activations(self._rows(ids.ravel()).view(len(tokens), -1) * self._scale)

    def _rows(self, ids: NDArray[np.int64]) -> torch.Tensor:
        rows = torch.empty(len(ids), self._config.width // self._config.heads)
        owners = np.searchsorted(self._starts, ids, side="right") - 1
        for owner in np.unique(owners):
            places = np.flatnonzero(owners == owner)
            rows[places] = dense(self._shards[owner][torch.from_numpy(ids[places] - self._starts[owner])]).float()
        return rows


class NgramLayer:
    """Each stream takes as much of the embedding as it agrees with a key, and a convolution adds earlier tokens'."""

    def __init__(self, loader: Loader, name: str, config: NgramConfig, streams: Streams) -> None:
        hidden = loader.config.hidden_size
        width = streams.count * hidden
        self.table = NgramTable(loader, f"{name}.ple_embedding", config)
        self._streams = streams
        self._keys = loader.matrix({f"{name}.key_proj": width}, config.width, bias=False)
        self._value = loader.matrix({f"{name}.value_proj": hidden}, config.width, bias=False)
        self._key_norm = streams.norm(loader, f"{name}.norm_key")
        self._query_norm = streams.norm(loader, f"{name}.norm_query")
        self._value_norm = streams.norm(loader, f"{name}.norm_conv")
        self._sum_each_stream = loader.backend.exact_matrix(torch.eye(streams.count).repeat_interleave(hidden, dim=1))
        self._scale = hidden**-0.5
        filters = loader.floats(f"{name}.conv1d.weight", width, 1, config.taps)[:, 0].T.contiguous()
        self._convolution = Convolution.with_cache(loader.cache, name, filters, dilation=config.longest)

    def __call__(self, ops: Ops[Rows], x: Rows, embedding: Rows) -> Rows:
        keys = ops.norm(ops.linear(embedding, self._keys), self._key_norm)
        products = ops.gate(keys, ops.norm(x, self._query_norm), "identity")
        scores = ops.scale(ops.linear(products, self._sum_each_stream), self._scale)
        values = ops.gate(self._streams.copies(ops, ops.linear(embedding, self._value)), scores, "sigmoid_of_root")
        nearby = ops.convolve(ops.norm(values, self._value_norm), self._convolution)
        return ops.add(values, ops.gate(nearby, nearby, "sigmoid"))
