"""One rank's back end on the Triton kernels.

An all-reduce adds in an order that depends on the size of the message and on an element's place in it. So the ranks
only exchange their terms, and each adds them up in the order of the ranks.
"""

from dataclasses import replace
from functools import reduce

import torch
from torch import distributed

from draftwire.engine.backends.triton.triton_backend import TritonBackend
from draftwire.engine.backends.triton.triton_matrix import TritonMatrix
from draftwire.engine.backends.triton.triton_ops import TritonOps
from draftwire.engine.models.layers.ops import Norm
from draftwire.engine.runners.parallel.shards import from_every_rank


class _SummingOps(TritonOps):
    def linear(self, x: torch.Tensor, matrix: TritonMatrix, residual: torch.Tensor | None = None) -> torch.Tensor:
        product = super().linear(x, matrix)
        return product if residual is None else self.reduce(product) + residual

    def reduce(self, x: torch.Tensor) -> torch.Tensor:
        return reduce(torch.add, from_every_rank(x))

    def norm(self, x: torch.Tensor, norm: Norm) -> torch.Tensor:
        if not norm.across_ranks:
            return super().norm(x, norm)
        # Only this rank's columns are kept, so its own weights can stand in for the others'.
        pieces, first = from_every_rank(x), distributed.get_rank() * x.shape[1]
        whole = super().norm(torch.cat(pieces, dim=1), replace(norm, weight=norm.weight.repeat(len(pieces))))
        return self.columns(whole, first, first + x.shape[1])


class TritonShardBackend(TritonBackend):
    ops_type = _SummingOps
