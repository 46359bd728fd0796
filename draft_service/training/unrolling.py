"""Training a head that feeds on its own outputs, as EAGLE-3 and an MTP layer do."""

from collections.abc import Callable, Sequence

import torch

from draft_service.drafters.base.head_parts import HeadParts
from draft_service.training.student import Method, Tensors
from draft_service.training.texts import Batch
from draftwire.engine.backends.torch.torch_cache import keys_and_values, masked_attention
from draftwire.engine.backends.torch.torch_ops import TorchOps
from draftwire.engine.models.layers.ops import Attention
from draftwire.engine.models.layers.rope import Rope

Step = Callable[[TorchOps, torch.Tensor, torch.Tensor], list[torch.Tensor]]  # from embeddings and features


class UnrolledMethod(Method):
    """Saved in the speculators format."""

    def fixed_tensors(self, ids: torch.Tensor) -> Tensors:
        spec = self.spec
        tensors = super().fixed_tensors(ids) | {
            "embed_tokens.weight": self.target.embedding(spec.vocab_size, spec.width)
        }
        if len(ids) < spec.vocab_size:
            tensors["d2t"] = ids - torch.arange(len(ids))
            tensors["t2d"] = torch.zeros(spec.vocab_size, dtype=torch.bool).index_fill_(0, ids, True)
        return tensors


def unroll(parts: HeadParts, step: Step, features: torch.Tensor, batch: Batch, depth: int) -> list[torch.Tensor]:
    """From the [rows, width] features of the target's states to the head's outputs at each depth."""
    chains, embed = _Chains(batch.lengths, parts.loader.config.rope, features.device), parts.embedding()
    outputs = [features]
    for ahead in range(depth):
        chains.advance()
        outputs += step(TorchOps(chains), embed(batch.following.roll(-ahead).tolist()), outputs[-1])
    return outputs[1:]


class _Chains:
    """Attention when every row starts a chain: a step sees the text up to that row, and the chain's own steps."""

    rotations: torch.Tensor

    def __init__(self, lengths: list[int], rope: Rope, device: torch.device) -> None:
        self._lengths = lengths
        self._rope = rope
        self._device = device
        self._keys: list[Sequence[torch.Tensor]] = []  # by step, then by text
        self._values: list[Sequence[torch.Tensor]] = []

    def advance(self) -> None:
        positions = [len(self._keys) + row for length in self._lengths for row in range(length)]
        self.rotations = torch.from_numpy(self._rope.rotations(positions)).to(self._device)

    def store(self, attention: Attention, vectors: torch.Tensor) -> None:
        keys, values = keys_and_values(attention, vectors)
        self._keys.append(keys.split(self._lengths))
        self._values.append(values.split(self._lengths))

    def attend(self, attention: Attention, queries: torch.Tensor) -> torch.Tensor:
        depth, results = len(self._keys) - 1, []
        for text, own in enumerate(queries.split(self._lengths)):
            rows = torch.arange(len(own), device=self._device)
            behind = rows[:, None] - rows
            mask = torch.cat([(behind >= 0) & (behind + depth < attention.window), *[behind == 0] * depth], 1)
            keys, values = (torch.cat([step[text] for step in steps]) for steps in (self._keys, self._values))
            results.append(masked_attention(own, keys, values, mask))
        return torch.cat(results)
