"""One rank's back end on native PyTorch for Neuron. Two ranks of it have run only on the CPU."""

from draftwire.engine.backends.torch.static_backend import StaticBackend
from draftwire.engine.runners.parallel.shards import ShardBackend


class StaticShardBackend(ShardBackend, StaticBackend):
    """The layers' sums are compiled into its graphs. Embeddings and logits are joined on the host, by gloo."""
