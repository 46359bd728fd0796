"""One rank's share of a decoder: some heads, some of each MLP and expert, and some of the vocabulary."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import distributed
from torch.nn import functional

from draftwire.engine.backends.torch.static_backend import StaticBackend
from draftwire.engine.backends.torch.torch_backend import TorchBackend
from draftwire.engine.backends.torch.torch_ops import Context, TorchOps
from draftwire.engine.backends.torch.transfer import upload
from draftwire.engine.models.decoder import Decoder
from draftwire.engine.models.family import Family
from draftwire.engine.models.layers.config import DecoderConfig
from draftwire.engine.models.layers.loader import Split
from draftwire.engine.models.layers.ops import Backend, Norm
from draftwire.engine.weights.checkpoint import Checkpoint
from draftwire.engine.weights.quantized import Weight
from draftwire.errors import ConfigError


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
        _ = self.config  # a family may have heads of other kinds

    @property
    def config(self) -> DecoderConfig:
        own = Family.of(self.whole).shard(lambda units: len(self._share(units)), self.ranks)
        return replace(own, vocab_size=-(-own.vocab_size // self.ranks))  # equal for all, which gathering logits needs

    def cut(self, module: str) -> tuple[int, range] | None:
        """The whole length of the dimension along which a module is split, and this rank's indices in it."""
        if module in ("embed_tokens", "lm_head"):
            size = self.config.vocab_size
            return self.whole.vocab_size, range(self.rank * size, (self.rank + 1) * size)
        if not (split := self.splits.get(module)):
            return None
        own = self._share(split.units)
        return split.units * split.size, range(own.start * split.size, own.stop * split.size)

    @cached_property
    def splits(self) -> dict[str, Split]:
        return Family.of(self.whole).splits()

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

    def shape(self, name: str) -> tuple[int, ...]:
        return self._checkpoint.shape(name)

    def is_quantized(self, name: str) -> bool:
        return self._checkpoint.is_quantized(name)

    def skip(self, name: str) -> None:
        self._checkpoint.skip(name)

    def peek(self, name: str) -> torch.Tensor:
        whole = self._checkpoint.peek(name)
        if not (cut := self._cut(name)):
            return whole
        return _filled(whole[cut[2]], cut)

    def take(self, name: str, *shape: int, floating: bool = True) -> torch.Tensor:
        if not (cut := self._cut(name)):
            tensor = self._checkpoint.take(name, *shape, floating=floating)
            # The terms of a sum must hold its bias only once.
            return torch.zeros_like(tensor) if self._shard.rank and self._is_summed(name) else tensor
        dimension, length, part = cut
        return _filled(self._checkpoint.take(name, *shape[:dimension], length, *shape[dimension + 1 :], part=part), cut)

    def take_matrix(self, name: str, outputs: int, inputs: int) -> Weight:
        if self._cut(name):
            return self.take(name, outputs, inputs)
        return self._checkpoint.take_matrix(name, outputs, inputs)

    def _cut(self, name: str) -> tuple[int, int, tuple[slice, ...]] | None:
        """The dimension that is split, its whole length, and the index of this rank's part."""
        cut, summed = self._shard.cut(self._module(name)), self._is_summed(name)
        if not cut or (summed and name.endswith(".bias")):
            return None
        dimension, (length, own) = int(summed), cut
        return dimension, length, (*[slice(None)] * dimension, slice(own.start, own.stop))

    def _module(self, name: str) -> str:
        """A tensor's module, as `Family.splits` has it."""
        if (whole := name.rpartition(".")[0]) in self._shard.splits:
            return whole
        parts = [part for part in name.split(".") if not part.isdecimal() and part not in ("weight", "bias")]
        with_parent = ".".join(parts[-2:])
        return with_parent if with_parent in self._shard.splits else parts[-1]

    def _is_summed(self, name: str) -> bool:
        split = self._shard.splits.get(self._module(name))
        return split is not None and split.by_input


def _filled(tensor: torch.Tensor, cut: tuple[int, int, tuple[slice, ...]]) -> torch.Tensor:
    """The last rank's part of the vocabulary may reach past its end."""
    dimension, _, part = cut
    missing = part[-1].stop - part[-1].start - tensor.shape[dimension]
    return functional.pad(tensor, (0, 0) * (tensor.dim() - 1) + (0, missing)) if missing else tensor


def from_every_rank(own: torch.Tensor) -> list[torch.Tensor]:
    parts = [torch.empty_like(own) for _ in range(distributed.get_world_size())]
    distributed.all_gather(parts, own)
    return parts


class _SummingOps(TorchOps):
    def reduce(self, x: torch.Tensor) -> torch.Tensor:
        distributed.all_reduce(x)
        return x

    def _normalized(self, x: torch.Tensor, norm: Norm) -> torch.Tensor:
        if not norm.across_ranks:
            return super()._normalized(x, norm)
        mean = self.reduce(x.square().mean(dim=-1, keepdim=True)) / distributed.get_world_size()
        return x * (mean + norm.eps).rsqrt()


class ShardBackend(TorchBackend):
    def ops(self, context: Context | None = None) -> TorchOps:
        return _SummingOps(context)


class StaticShardBackend(ShardBackend, StaticBackend):
    """For native PyTorch on Neuron. Two ranks of it have run only on the CPU.

    The layers' sums are compiled into its graphs. Embeddings and logits are joined on the host, by gloo.
    """


class ShardDecoder(Decoder):
    """Every rank must make the same calls, and each then gets the whole model's results."""

    def __init__(self, shard: Shard, checkpoint: Checkpoint, backend: Backend) -> None:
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
        parts = from_every_rank(super().logits(states))
        return torch.cat(parts, dim=1)[:, : self._shard.whole.vocab_size]
