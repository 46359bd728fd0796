"""One rank's share of a decoder: some heads, some of each MLP, and some of the vocabulary."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import distributed
from torch.nn import functional

from draftwire.engine.backends.torch.torch_backend import Context, TorchBackend, TorchMatrix, TorchOps
from draftwire.engine.backends.torch.transfer import upload
from draftwire.engine.models.config import DecoderConfig
from draftwire.engine.models.decoder import Decoder
from draftwire.engine.weights.checkpoint import Checkpoint
from draftwire.errors import ConfigError

_SUMMED = ("o_proj", "down_proj")  # split by input, so that each rank's product is one term of the result


@dataclass(frozen=True)
class Shard:
    whole: DecoderConfig
    rank: int
    ranks: int

    def __post_init__(self) -> None:
        heads, kv_heads = self.whole.heads, self.whole.kv_heads
        if heads % self.ranks or (kv_heads % self.ranks and self.ranks % kv_heads):
            raise ConfigError(
                f"--tensor-parallel-size {self.ranks} must divide the {heads} attention heads, "
                f"and divide the {kv_heads} KV heads or be a multiple of them"
            )

    @property
    def config(self) -> DecoderConfig:
        whole = self.whole
        return replace(
            whole,
            vocab_size=-(-whole.vocab_size // self.ranks),  # equal for all, which gathering the logits needs
            intermediate_size=len(self._share(whole.intermediate_size)),
            heads=whole.heads // self.ranks,
            kv_heads=len(self._share(whole.kv_heads)),
        )

    def cut(self, module: str) -> tuple[int, range] | None:
        """The whole length of the dimension along which a module is split, and this rank's indices in it."""
        whole = self.whole
        if module in ("embed_tokens", "lm_head"):
            size = self.config.vocab_size
            return whole.vocab_size, range(self.rank * size, (self.rank + 1) * size)
        if module in ("gate_proj", "up_proj", "down_proj"):
            return whole.intermediate_size, self._share(whole.intermediate_size)
        if module in ("q_proj", "k_proj", "v_proj", "o_proj"):
            heads = whole.kv_heads if module in ("k_proj", "v_proj") else whole.heads
            own = self._share(heads)
            return heads * whole.head_size, range(own.start * whole.head_size, own.stop * whole.head_size)
        return None

    def _share(self, count: int) -> range:
        """With fewer KV heads than ranks, each rank has a copy of the one that its queries read."""
        first = self.rank * count // self.ranks
        return range(first, max((self.rank + 1) * count // self.ranks, first + 1))


class ShardWeights:
    """A checkpoint as if it held only the shard. Of a safetensors file, nothing else is read into memory."""

    def __init__(self, checkpoint: Checkpoint, shard: Shard) -> None:
        self._checkpoint = checkpoint
        self._shard = shard

    def __contains__(self, name: str) -> bool:
        return name in self._checkpoint

    def skip(self, name: str) -> None:
        self._checkpoint.skip(name)

    def peek(self, name: str) -> torch.Tensor:
        whole = self._checkpoint.peek(name)
        if not (cut := self._cut(name)):
            return whole
        return _filled(whole[cut[2]], cut)

    def take(self, name: str, *shape: int) -> torch.Tensor:
        if not (cut := self._cut(name)):
            tensor = self._checkpoint.take(name, *shape)
            # The terms of a sum must hold its bias only once.
            return torch.zeros_like(tensor) if self._shard.rank and name.split(".")[-2] in _SUMMED else tensor
        dimension, length, part = cut
        return _filled(self._checkpoint.take(name, *shape[:dimension], length, *shape[dimension + 1 :], part=part), cut)

    def _cut(self, name: str) -> tuple[int, int, tuple[slice, ...]] | None:
        """The dimension that is split, its whole length, and the index of this rank's part."""
        *_, module, kind = name.split(".")
        if not (cut := self._shard.cut(module)) or (module in _SUMMED and kind == "bias"):
            return None
        dimension, (length, own) = int(module in _SUMMED), cut
        return dimension, length, (*[slice(None)] * dimension, slice(own.start, own.stop))


def _filled(tensor: torch.Tensor, cut: tuple[int, int, tuple[slice, ...]]) -> torch.Tensor:
    """The last rank's part of the vocabulary may reach past its end."""
    dimension, _, part = cut
    missing = part[-1].stop - part[-1].start - tensor.shape[dimension]
    return functional.pad(tensor, (0, 0) * (tensor.dim() - 1) + (0, missing)) if missing else tensor


class _SummingOps(TorchOps):
    def linear(self, x: torch.Tensor, matrix: TorchMatrix, residual: torch.Tensor | None = None) -> torch.Tensor:
        # In a decoder, the products that join the residual are exactly those that are split by input.
        x = super().linear(x, matrix)
        if residual is None:
            return x
        distributed.all_reduce(x)
        return x + residual


class ShardBackend(TorchBackend):
    def ops(self, context: Context | None = None) -> TorchOps:
        return _SummingOps(context)


class ShardDecoder(Decoder):
    """Every rank must make the same calls, and each then gets the whole model's results."""

    def __init__(self, shard: Shard, checkpoint: Checkpoint, backend: ShardBackend) -> None:
        super().__init__(shard.config, ShardWeights(checkpoint, shard), backend)
        self._shard = shard
        self._own_ids = shard.config.vocab_size

    def embed(self, tokens: Sequence[int]) -> torch.Tensor:
        rows = super().embed([token % self._own_ids for token in tokens])
        foreign = torch.tensor([[token // self._own_ids != self._shard.rank] for token in tokens])
        rows = rows.masked_fill(upload(foreign, rows.device), 0)
        distributed.all_reduce(rows)
        return rows

    def logits(self, states: torch.Tensor) -> torch.Tensor:
        own = super().logits(states)
        parts = [torch.empty_like(own) for _ in range(self._shard.ranks)]
        distributed.all_gather(parts, own)
        return torch.cat(parts, dim=1)[:, : self._shard.whole.vocab_size]
