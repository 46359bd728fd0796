"""The Triton back end. A row's result depends on nothing but its own tokens: see docs/gpu.md."""

import logging
from collections.abc import Iterable, Sequence
from itertools import repeat

import torch

from draftwire.engine.backends.torch.device_sampler import DeviceSampler
from draftwire.engine.backends.torch.torch_steps import Recorder
from draftwire.engine.backends.torch.transfer import Uploaded, upload
from draftwire.engine.backends.triton.kernels import sampling
from draftwire.engine.backends.triton.tables import BUCKETS, TablePool, Tables
from draftwire.engine.backends.triton.tiles import architecture_of, choose_tiles, describe_arithmetic
from draftwire.engine.backends.triton.triton_cache import TritonCache
from draftwire.engine.backends.triton.triton_matrix import TritonMatrix, alike_runs, has_kernel, pack
from draftwire.engine.backends.triton.triton_ops import KnownExperts, TritonOps
from draftwire.engine.backends.triton.triton_program import TritonProgram
from draftwire.engine.models.layers.cache.layout import Layout
from draftwire.engine.models.layers.cache.plan import CachePlan
from draftwire.engine.models.layers.cache.spec import CacheSpec
from draftwire.engine.models.layers.ops import SILU, Activation, Embedding, Function
from draftwire.engine.sampling.draws import Sampler
from draftwire.engine.weights.quantized import Stack, Weight, dense, parts_of

log = logging.getLogger(__name__)


class TritonBackend:
    name = "triton"
    quantization = "none"
    exact = True
    cacheable_slots: int | None = None
    ops_type = TritonOps

    def __init__(
        self, dtype: torch.dtype, device: str = "cpu", recorder: Recorder | None = None, architecture: str = ""
    ) -> None:
        """`architecture` is the device's, unless the kernels are only to be compiled."""
        self.dtype = dtype
        self.device = torch.device(device)
        self.recorder = recorder
        self.sampler: Sampler = DeviceSampler(sampling)
        architecture = architecture or architecture_of(self.device)
        self.tiles = choose_tiles(architecture, dtype)
        self.arithmetic = describe_arithmetic(architecture, self.tiles)
        self._tables = TablePool(for_graphs=recorder is not None)
        self._experts: KnownExperts = {}
        self._has_expanded = False

    def matrix(
        self, weight: Stack, bias: torch.Tensor | None = None, *, gated: bool | Activation = False
    ) -> TritonMatrix:
        activation = gated if isinstance(gated, Activation) else SILU if gated else None
        runs = alike_runs(parts_of(weight))
        if not all(has_kernel(run[0]) for run in runs):
            if not self._has_expanded:
                log.warning(
                    "no kernel reads some of this checkpoint's matrices, so they are expanded to %s", self.dtype
                )
            runs, self._has_expanded = [[dense(weight, self.dtype)]], True
        biases = repeat(None) if bias is None else bias.split([sum(map(len, run)) for run in runs])
        fused, apart = (activation, None) if len(runs) == 1 else (None, activation)
        settings = fused, self.dtype, self.device, self.tiles
        return TritonMatrix([pack(run, own, *settings) for run, own in zip(runs, biases, strict=False)], apart)

    def exact_matrix(self, weight: torch.Tensor, bias: torch.Tensor | None = None) -> TritonMatrix:
        return self.matrix(weight, bias)

    def embedding(self, weight: Weight) -> Embedding:
        return self.matrix(weight).rows

    def activations(self, values: torch.Tensor) -> torch.Tensor:
        return upload(values, self.device).float()

    def compile(self, function: Function) -> TritonProgram:
        return TritonProgram(function, self._ops, self.recorder, self._tables)

    def upload_pass(self, layout: Layout, tokens: Sequence[int], outputs: Sequence[int]) -> tuple[Uploaded, Uploaded]:
        return self._tables.upload(layout, tokens, outputs)

    def plan(self, spec: CacheSpec) -> CachePlan:
        return CachePlan(spec, lambda size: size * self.dtype.itemsize)

    def cache(self, plan: CachePlan, frames: int) -> TritonCache:
        return TritonCache(plan, frames, self.dtype, self.device)

    def warm_up_passes(self, spec: CacheSpec, slots: int) -> Iterable[tuple[int, int]]:
        """The largest first, so that the smaller graphs fit in the memory of those before them."""
        buckets = BUCKETS if self.recorder else BUCKETS[:1]
        return [(rows, rows) for rows in sorted({min(bucket, slots) for bucket in buckets}, reverse=True)]

    def _ops(self, tables: Tables | None) -> TritonOps:
        return self.ops_type(self.tiles, self.dtype, self._experts, tables)
