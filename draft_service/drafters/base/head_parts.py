"""The pieces of which draft heads are built."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch

from draft_service.drafters.base.borrowing import TargetParts
from draft_service.drafters.base.spec import HeadSpec
from draftwire.engine.models.layers.layer import optional_norm
from draftwire.engine.models.layers.loader import Loader
from draftwire.engine.models.layers.ops import Backend, Embedding, Norm
from draftwire.engine.weights.checkpoint import Checkpoint
from draftwire.errors import ConfigError


class OutputHead:
    """From a head's states to logits over the target's vocabulary, which are -inf outside the head's own."""

    def __init__(
        self,
        backend: Backend,
        weight: torch.Tensor,
        ids: torch.Tensor | None,
        vocab_size: int,
        norm: Norm | None = None,
    ) -> None:
        matrix = backend.matrix(weight)
        self._program = backend.compile(lambda ops, x: [ops.linear(optional_norm(ops, x, norm), matrix)])
        self._ids = ids
        self._vocab_size = vocab_size

    def __call__(self, states: torch.Tensor) -> torch.Tensor:
        (logits,) = self._program(states)
        if self._ids is None:
            return logits
        self._ids = self._ids.to(logits.device)
        return logits.new_full((len(logits), self._vocab_size), -torch.inf).index_copy_(1, self._ids, logits)


@dataclass
class HeadParts:
    """A head's own tensors where it has them, and its target's where it does not."""

    spec: HeadSpec
    checkpoint: Checkpoint
    target: TargetParts
    backend: Backend

    @cached_property
    def loader(self) -> Loader:
        return Loader(self.checkpoint, self.backend, self.spec.decoder_config())

    @property
    def mask_token(self) -> int:
        return self.spec.required_mask_token()

    def embedding(self) -> Embedding:
        shape = self.spec.vocab_size, self.loader.config.hidden_size
        own = self.checkpoint.take_optional("embed_tokens.weight", *shape)
        return self.backend.embedding(self.target.embedding(*shape) if own is None else own)

    def output_head(self, norm: Norm | None) -> OutputHead:
        spec, width, ids = self.spec, self.loader.config.hidden_size, self._draft_ids
        weight = self.checkpoint.take_optional("lm_head.weight", spec.draft_vocab_size, width)
        if weight is None:
            weight = self.target.head(spec.vocab_size, width)
            weight = weight if ids is None else weight[ids]
        return self.onto_vocabulary(weight, norm)

    def onto_vocabulary(self, weight: torch.Tensor, norm: Norm | None = None) -> OutputHead:
        """For a matrix that has a row for each of the head's tokens."""
        return OutputHead(self.backend, weight, self._draft_ids, self.spec.vocab_size, norm)

    def aux_pieces(self, states: torch.Tensor) -> Sequence[torch.Tensor]:
        """[rows, taps * width] as one piece for each aux layer. A layer that is listed twice travels once."""
        taps = self.spec.indices.taps
        pieces = self.backend.activations(states).chunk(len(taps), dim=1)
        return [pieces[taps.index(layer)] for layer in self.spec.aux_layers or taps]

    def checked_ids(self, ids: torch.Tensor, name: str) -> torch.Tensor:
        ids = ids.to(torch.int64, copy=True)
        if not len(ids) or ids.min() < 0 or ids.max() >= self.spec.vocab_size or len(ids.unique()) < len(ids):
            raise ConfigError(f"{self.checkpoint.name}: {name} does not map to distinct ids of the target's vocabulary")
        return ids

    @cached_property
    def _draft_ids(self) -> torch.Tensor | None:
        """The target's id for each of the head's, or None when they are the same."""
        checkpoint, size, whole = self.checkpoint, self.spec.draft_vocab_size, self.spec.vocab_size
        members = checkpoint.take("t2d", whole, floating=False).nonzero()[:, 0] if "t2d" in checkpoint else None
        if size == whole:
            checkpoint.skip("d2t")
            return None
        # d2t holds offsets, not ids.
        ids = self.checked_ids(torch.arange(size) + checkpoint.take("d2t", size, floating=False), "d2t")
        if members is not None and not torch.equal(ids.sort().values, members):
            raise ConfigError(f"{checkpoint.name}: d2t and t2d disagree about the head's vocabulary")
        return ids
