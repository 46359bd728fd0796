"""A whole language model: embedding, layers, final norm and head."""

from collections.abc import Mapping, Sequence
from functools import lru_cache, partial

import torch

from draftwire.engine.models.config import DecoderConfig
from draftwire.engine.models.layers.layer import Layer, Loader, Weights
from draftwire.engine.models.layers.ops import Backend, CacheShape, Layout, Ops, Rows
from draftwire.hidden_states import FINAL_NORM

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"


class Decoder:
    def __init__(self, config: DecoderConfig, checkpoint: Weights, backend: Backend) -> None:
        loader = Loader(checkpoint, backend, config)
        self.cache_shape = CacheShape(config.layers, config.kv_heads, config.head_size, config.rope)
        # The largest tensors go first, while there is memory to spare for their temporary copies.
        table = checkpoint.take(EMBEDDING, config.vocab_size, config.hidden_size)
        tied = config.tied and (HEAD not in checkpoint or torch.equal(checkpoint.peek(HEAD), table))
        if tied:
            checkpoint.skip(HEAD)
        head = backend.matrix(table) if tied else loader.matrix({"lm_head": config.vocab_size}, config.hidden_size)
        self._embed = head.rows if tied and backend.quantization == "none" else backend.embedding(table)
        del table
        self._layers = [Layer(loader, f"model.layers.{index}", index) for index in range(config.layers)]
        self._norm = loader.norm("model.norm")
        self._head = backend.compile(lambda ops, x: [ops.linear(x, head)])
        self._body = lru_cache(16)(lambda taps: backend.compile(partial(self.run, taps=taps)))

    def embed(self, tokens: Sequence[int]) -> torch.Tensor:
        return self._embed(tokens)

    def run(self, ops: Ops[Rows], x: Rows, taps: tuple[int, ...] = ()) -> list[Rows]:
        """From embeddings: the final norm's output, then each tap."""
        states = {0: x}
        for index, layer in enumerate(self._layers, 1):
            x = layer(ops, x)
            if index in taps:
                states[index] = x
        states[FINAL_NORM] = ops.norm(x, self._norm)
        return [states[tap] for tap in (FINAL_NORM, *taps)]

    def forward(
        self, tokens: Sequence[int], features: torch.Tensor | None, layout: Layout, taps: tuple[int, ...]
    ) -> tuple[torch.Tensor, Mapping[int, torch.Tensor]]:
        state, *tapped = self._body(taps)(self.embed(tokens), layout=layout)
        return state, dict(zip(taps, tapped, strict=True))

    def logits(self, states: torch.Tensor) -> torch.Tensor:
        return self._head(states)[0]
