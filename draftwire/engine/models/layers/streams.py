"""Hyper-connections: several residual streams side by side. A block reads a mix of them, and adds to each."""

from dataclasses import dataclass, replace

from draftwire.engine.models.layers.layer import Block
from draftwire.engine.models.layers.loader import Loader
from draftwire.engine.models.layers.ops import Norm, Ops, Rows


@dataclass(frozen=True)
class Streams:
    count: int = 1
    rank: int = 1  # of the two matrices that weigh a mix

    def copies(self, ops: Ops[Rows], x: Rows) -> Rows:
        """One for each stream."""
        result = x
        for _ in range(self.count - 1):
            result = ops.concat(result, x)
        return result

    def norm(self, loader: Loader, name: str) -> Norm:
        """Of each stream by itself, with weights of its own."""
        hidden = loader.config.hidden_size
        return replace(loader.norm(name, self.count * hidden), group=hidden)


class StreamMixer:
    def __init__(self, loader: Loader, name: str, streams: Streams) -> None:
        width = streams.count * loader.config.hidden_size
        self._count = streams.count
        self._norm = streams.norm(loader, f"{name}.hc_norm")
        self._down = loader.matrix({f"{name}.input_mix_weight_down": streams.rank}, width, bias=False)
        self._up = loader.matrix({f"{name}.input_mix_weight_up": width}, streams.rank, bias=False)

    def normalize(self, ops: Ops[Rows], x: Rows) -> Rows:
        return ops.norm(x, self._norm)

    def __call__(self, ops: Ops[Rows], normed: Rows) -> Rows:
        narrow = ops.scale(ops.linear(normed, self._down), 1 / self._count)
        weights = ops.linear(ops.gate(narrow, narrow, "sigmoid"), self._up)
        return ops.mean(ops.gate(normed, weights, "sigmoid"), self._count)


class HyperConnection:
    """In place of a block's norm and residual."""

    def __init__(self, loader: Loader, name: str, streams: Streams, block: Block) -> None:
        width = streams.count * loader.config.hidden_size
        self._streams = streams
        self._mixer = StreamMixer(loader, name, streams)
        self._block = block
        self._shares = loader.exact_matrix({f"{name}.block_inject_weight": streams.count}, width)

    def __call__(self, ops: Ops[Rows], x: Rows) -> Rows:
        normed = self._mixer.normalize(ops, x)
        output = self._block(ops, self._mixer(ops, normed))
        shares = ops.scale(ops.linear(normed, self._shares), 1 / self._streams.count)
        return ops.add(x, ops.gate(self._streams.copies(ops, output), shares, "sigmoid"), scale=2.0)
