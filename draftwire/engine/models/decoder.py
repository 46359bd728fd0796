"""A whole language model: embedding, layers, final norm and head."""

from collections.abc import Mapping, Sequence
from functools import lru_cache, partial

import torch

from draftwire.engine.models.family import EMBEDDING, HEAD, Family
from draftwire.engine.models.layers.cache.layout import Layout
from draftwire.engine.models.layers.config import DecoderConfig
from draftwire.engine.models.layers.loader import Loader, Weights
from draftwire.engine.models.layers.ops import Backend, Matrix, Ops, Rows
from draftwire.hidden_states import FINAL_NORM


class Decoder:
    def __init__(self, config: DecoderConfig, checkpoint: Weights, backend: Backend) -> None:
        """The checkpoint has been through its family's `tidy`."""
        loader = Loader(checkpoint, backend, config)
        self.cache = loader.cache
        self.layers = config.layers
        self._config = config
        # The largest tensors go first, while there is memory to spare for their temporary copies.
        table = checkpoint.take_matrix(EMBEDDING, config.vocab_size, config.hidden_size)
        tied = config.tied and not _has_own_head(checkpoint)
        if tied:
            checkpoint.skip(HEAD)
        head = (
            backend.matrix(table)
            if tied
            else loader.matrix({"lm_head": config.vocab_size}, config.hidden_size, bias=False)
        )
        self._embed = head.rows if tied and backend.quantization == "none" else backend.embedding(table)
        del table
        self._body = Family.of(config).body(loader)
        self._head = backend.compile(partial(self._project, head))
        self._program = lru_cache(16)(lambda taps: backend.compile(partial(self.run, taps=taps)))

    def embed(self, tokens: Sequence[int]) -> torch.Tensor:
        return self._embed(tokens)

    def run(self, ops: Ops[Rows], x: Rows, *looked_up: Rows, taps: tuple[int, ...] = ()) -> list[Rows]:
        """From embeddings: the final norm's output, then each tap."""
        if self._config.embedding_scale != 1:
            x = ops.scale(x, self._config.embedding_scale)
        x, *for_layers = self._body.enter(ops, x, *looked_up)
        states = {0: self._body.tap(ops, x)} if 0 in taps else {}
        for index, layer in enumerate(self._body.layers, 1):
            x = layer(ops, x, *for_layers)
            if index in taps:
                states[index] = self._body.tap(ops, x)
        states[FINAL_NORM] = self._body.leave(ops, x)
        return [states[tap] for tap in (FINAL_NORM, *taps)]

    def forward(
        self, tokens: Sequence[int], features: torch.Tensor | None, layout: Layout, taps: tuple[int, ...]
    ) -> tuple[torch.Tensor, Mapping[int, torch.Tensor]]:
        inputs = self.embed(tokens), *self._body.look_up(tokens, layout)
        state, *tapped = self._program(taps)(*inputs, layout=layout)
        return state, dict(zip(taps, tapped, strict=True))

    def logits(self, states: torch.Tensor) -> torch.Tensor:
        return self._head(states)[0]

    def _project(self, head: Matrix, ops: Ops[Rows], states: Rows) -> list[Rows]:
        logits, scale, cap = ops.linear(states, head), self._config.logit_scale, self._config.logit_cap
        return [ops.scale(logits, scale, cap) if cap or scale != 1 else logits]


def _has_own_head(checkpoint: Weights) -> bool:
    """Some checkpoints store a tied head a second time, and some that say that it is tied have trained it apart."""
    if HEAD not in checkpoint:
        return False
    quantized = checkpoint.is_quantized(HEAD) or checkpoint.is_quantized(EMBEDDING)
    return quantized or not torch.equal(checkpoint.peek(HEAD), checkpoint.peek(EMBEDDING))
