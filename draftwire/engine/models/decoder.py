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
        self._program = lru_cache(16)(lambda layers, taps: backend.compile(partial(self.run, layers, taps)))

    def embed(self, tokens: Sequence[int]) -> torch.Tensor:
        return self._embed(tokens)

    def forward(
        self, tokens: Sequence[int], features: torch.Tensor | None, layout: Layout, taps: tuple[int, ...]
    ) -> tuple[torch.Tensor, Mapping[int, torch.Tensor]]:
        x = self.embed(tokens)
        for row, values in layout.embeddings():  # `run` scales all rows, and an image's are meant as they are
            x[row : row + len(values)] = values.to(x.device).float() / self._config.embedding_scale
        inputs = x, *self._body.look_up(tokens, layout)
        last_writer = self.layers - self._body.readers
        early = tuple(tap for tap in taps if 0 <= tap <= last_writer)
        late = (*(tap for tap in taps if tap > last_writer), FINAL_NORM)
        results = self._program(range(last_writer), early)(*inputs, layout=layout)
        states, rest = dict(zip(early, results, strict=False)), results[len(early) :]
        if self._body.readers:
            rest = self._run_readers(range(last_writer, self.layers), late, rest, layout)
        states.update(zip(late, rest, strict=True))
        return states[FINAL_NORM], {tap: states[tap] for tap in taps}

    def logits(self, states: torch.Tensor) -> torch.Tensor:
        return self._head(states)[0]

    def _run_readers(
        self, layers: range, taps: tuple[int, ...], inputs: Sequence[torch.Tensor], layout: Layout
    ) -> Sequence[torch.Tensor]:
        """For only the rows whose results are read. In place of a final state, the others keep their residual."""
        program = self._program(layers, taps[:-1])
        if taps != (FINAL_NORM,) or not any(span.unread for span in layout.spans):
            return program(*inputs, layout=layout)
        sizes = [size for span in layout.spans for size in (span.unread, span.rows - span.unread)]
        pieces, read = list(inputs[0].split(sizes)), layout.without_unread()
        if read.spans:
            (states,) = program(*(torch.cat(each.split(sizes)[1::2]) for each in inputs), layout=read)
            pieces[1::2] = states.split(sizes[1::2])
        return [torch.cat(pieces)]

    def run(self, layers: range, taps: tuple[int, ...], ops: Ops[Rows], x: Rows, *others: Rows) -> list[Rows]:
        """Gives each tap, and then the final norm's output, or else the inputs of the layer after these."""
        if layers.start == 0:
            if self._config.embedding_scale != 1:
                x = ops.scale(x, self._config.embedding_scale)
            x, *for_layers = self._body.enter(ops, x, *others)
            others = tuple(for_layers)
        tapped = [self._body.tap(ops, x)] if 0 in taps else []
        for index in layers:
            x = self._body.layers[index](ops, x, *others)
            if index + 1 in taps:
                tapped.append(self._body.tap(ops, x))
        if layers.stop < self.layers:
            return [*tapped, x, *others]
        return [*tapped, self._body.leave(ops, x)]

    def _project(self, head: Matrix, ops: Ops[Rows], states: Rows) -> list[Rows]:
        logits, scale, cap = ops.linear(states, head), self._config.logit_scale, self._config.logit_cap
        return [ops.scale(logits, scale, cap) if cap or scale != 1 else logits]


def _has_own_head(checkpoint: Weights) -> bool:
    """Some checkpoints store a tied head a second time, and some that say that it is tied have trained it apart."""
    if HEAD not in checkpoint:
        return False
    quantized = checkpoint.is_quantized(HEAD) or checkpoint.is_quantized(EMBEDDING)
    return quantized or not torch.equal(checkpoint.peek(HEAD), checkpoint.peek(EMBEDDING))
