"""The native CPU backend. A row's result depends on nothing but its own tokens: see docs/architecture.md."""

from collections.abc import Sequence

import torch

from draftwire.engine.backends.cpu.cpu_cache import CpuCache, value_size
from draftwire.engine.backends.cpu.cpu_matrix import FORMATS, PackedMatrix
from draftwire.engine.backends.cpu.cpu_memory import WeightArena
from draftwire.engine.backends.cpu.cpu_program import CpuProgram
from draftwire.engine.backends.cpu.kernels import _native
from draftwire.engine.models.layers.layout import CacheShape
from draftwire.engine.models.layers.ops import Activation, Embedding, Function
from draftwire.engine.weights.quantized import Stack, Weight, dense
from draftwire.errors import ConfigError


class CpuBackend:
    """Activations are float32, whatever the weights are."""

    name = "cpu"
    device = torch.device("cpu")

    def __init__(self, dtype: torch.dtype, quantization: str = "none", threads: int = 1, kernels: str = "auto") -> None:
        available = _native.instruction_sets()
        self.kernels = available[0] if kernels == "auto" else kernels
        if self.kernels not in available:
            raise ConfigError(f"this processor cannot run the {kernels} kernels; it has {', '.join(available)}")
        self.dtype = dtype
        self.quantization = quantization
        self._instruction_set = available.index(self.kernels)
        self._pool = _native.create_pool(threads)
        self._arena = WeightArena()
        # float16 rather than bfloat16, whose coarser steps move logits eight times as far.
        self._cache_dtype = torch.float32 if dtype == torch.float32 else torch.float16

    def matrix(
        self, weight: Stack, bias: torch.Tensor | None = None, *, gated: bool | Activation = False
    ) -> PackedMatrix:
        return PackedMatrix(dense(weight), bias, gated, self.dtype, self.quantization, self._arena)

    def exact_matrix(self, weight: torch.Tensor, bias: torch.Tensor | None = None) -> PackedMatrix:
        dtype = weight.dtype if weight.dtype in FORMATS else torch.float32
        return PackedMatrix(weight, bias, False, dtype, "none", self._arena)

    def embedding(self, weight: Weight) -> Embedding:
        table = dense(weight).to(self.dtype, copy=True)

        def embed(ids: Sequence[int]) -> torch.Tensor:
            return table.index_select(0, torch.tensor(ids)).float()

        return embed

    def activations(self, values: torch.Tensor) -> torch.Tensor:
        return values.float()

    def compile(self, function: Function) -> CpuProgram:
        return CpuProgram(function, self._pool, self._instruction_set)

    def slot_bytes(self, shape: CacheShape) -> int:
        return shape.layers * shape.kv_heads * (shape.head_size + value_size(shape)) * self._cache_dtype.itemsize

    def cache(self, shape: CacheShape, pages: int) -> CpuCache:
        return CpuCache(shape, pages, self._cache_dtype)
