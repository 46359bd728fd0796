"""The native CPU backend. A row's result depends on nothing but its own tokens: see docs/architecture.md."""

import logging
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import repeat
from typing import cast

import torch

from draftwire.engine.backends.cpu.cpu_cache import CpuCache, vector_bytes
from draftwire.engine.backends.cpu.cpu_grouped import GroupedMatrix, alike_runs, has_kernel
from draftwire.engine.backends.cpu.cpu_matrix import (
    FORMATS,
    AnyMatrix,
    CpuMatrix,
    GatedPair,
    JoinedMatrix,
    PackedMatrix,
)
from draftwire.engine.backends.cpu.cpu_memory import WeightArena
from draftwire.engine.backends.cpu.cpu_program import CpuProgram
from draftwire.engine.backends.cpu.cpu_rounding import rounded
from draftwire.engine.backends.cpu.kernels import _native
from draftwire.engine.backends.topology import nodes_of_threads
from draftwire.engine.models.layers.cache.plan import CachePlan
from draftwire.engine.models.layers.cache.spec import CacheSpec
from draftwire.engine.models.layers.ops import SILU, Activation, Embedding, Function
from draftwire.engine.sampling.draws import Sampler
from draftwire.engine.sampling.host_sampler import HostSampler
from draftwire.engine.weights.quantized import QuantizedMatrix, Stack, Weight, dense, parts_of
from draftwire.errors import ConfigError

log = logging.getLogger(__name__)

# Every processor gives the same bits. Raise this in a release whose kernels give others.
_ARITHMETIC = "revision 2"


class CpuBackend:
    """Between operations, activations are float32, whatever the weights are."""

    name = "cpu"
    exact = True
    device = torch.device("cpu")
    sampler: Sampler = HostSampler()
    cacheable_slots: int | None = None

    def __init__(
        self,
        dtype: torch.dtype,
        quantization: str = "none",
        threads: int = 1,
        kernels: str = "auto",
        activations: str = "int16",
        *,
        kv_cache_dtype: str = "auto",
    ) -> None:
        """`activations` is what the weights that `quantization` rounds are multiplied by."""
        available = _native.instruction_sets()
        self.kernels = available[0] if kernels == "auto" else kernels
        if self.kernels not in available:
            raise ConfigError(f"this processor cannot run the {kernels} kernels; it has {', '.join(available)}")
        self.dtype = dtype
        self._rounding = quantization
        self._rounds_activations = quantization != "none" and activations == "int8"
        # Other arithmetic gives other bits, so it has another name.
        self.quantization = f"{quantization}-a8" if self._rounds_activations else quantization
        self._expanded: set[str] = set()
        self._instruction_set = available.index(self.kernels)
        nodes = nodes_of_threads(threads)
        self._pool = _create_pool(threads, nodes)
        self._arena = WeightArena(nodes)
        self.arithmetic = _ARITHMETIC
        # float16 rather than bfloat16, whose coarser steps move logits eight times as far.
        self._cache_dtype = torch.float32 if dtype == torch.float32 else torch.float16
        if kv_cache_dtype == "int8":
            self._cache_dtype = torch.int8
            self.arithmetic += ", int8 KV cache"

    def matrix(self, weight: Stack, bias: torch.Tensor | None = None, *, gated: bool | Activation = False) -> AnyMatrix:
        parts = parts_of(weight)
        if any(isinstance(part, QuantizedMatrix) for part in parts):
            return self._quantized_matrix(parts, bias, gated)
        if self._rounds_activations:
            levels: list[Weight] = [rounded(dense(part), self.dtype, self._rounding) for part in parts]
            return self._quantized_matrix(levels, bias, gated)
        return PackedMatrix(dense(parts), bias, gated, self.dtype, self._rounding, self._arena)

    def exact_matrix(self, weight: torch.Tensor, bias: torch.Tensor | None = None) -> PackedMatrix:
        dtype = weight.dtype if weight.dtype in FORMATS else torch.float32
        return PackedMatrix(weight, bias, False, dtype, "none", self._arena)

    def embedding(self, weight: Weight) -> Embedding:
        if isinstance(weight, QuantizedMatrix):
            return self.matrix(weight).rows
        table = weight.to(self.dtype, copy=True)

        def embed(ids: Sequence[int]) -> torch.Tensor:
            return table.index_select(0, torch.tensor(ids)).float()

        return embed

    def activations(self, values: torch.Tensor) -> torch.Tensor:
        return values.float()

    def compile(self, function: Function) -> CpuProgram:
        return CpuProgram(function, self._pool, self._instruction_set)

    def plan(self, spec: CacheSpec) -> CachePlan:
        return CachePlan(spec, partial(vector_bytes, self._cache_dtype))

    def cache(self, plan: CachePlan, frames: int) -> CpuCache:
        return CpuCache(plan, frames, self._cache_dtype)

    def warm_up_passes(self, spec: CacheSpec, slots: int) -> Iterable[tuple[int, int]]:
        return ()

    def _quantized_matrix(self, parts: list[Weight], bias: torch.Tensor | None, gated: bool | Activation) -> AnyMatrix:
        """Parts in different formats become matrices of their own."""
        runs = alike_runs(parts)
        if len(runs) > 1:
            biases = repeat(None) if bias is None else bias.split([sum(map(len, run)) for run in runs])
            matrices = [cast(CpuMatrix, each) for each in map(self.matrix, runs, biases)]
            if not gated:
                return JoinedMatrix(matrices)
            gate, up = matrices
            return GatedPair(gate, up, gated if isinstance(gated, Activation) else SILU)
        quantized = cast(list[QuantizedMatrix], parts)
        if has_kernel(quantized[0]):
            return GroupedMatrix(quantized, bias, gated, self._arena, self.compile)
        self._warn_of_expansion(quantized[0].kind)
        return PackedMatrix(dense(parts), bias, gated, torch.float32, "none", self._arena)

    def _warn_of_expansion(self, kind: str) -> None:
        if kind not in self._expanded:
            self._expanded.add(kind)
            log.warning("no kernel reads this checkpoint's %s matrices, so they take 32 bits a weight", kind)


def _create_pool(threads: int, nodes: Sequence[frozenset[int]]) -> object:
    """Each worker stays on the NUMA node that has its share of the weights. The first is the caller, which is free."""
    pool = _native.create_pool(threads)
    for worker, processors in enumerate(nodes[1:], start=1):
        mask = sum(1 << processor for processor in processors)
        _native.bind_worker(pool, worker, mask.to_bytes(max(processors) // 8 + 1, "little"))
    return pool
