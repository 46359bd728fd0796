"""The torch backend: any device, and the reference for the native kernels. It has run only on the CPU."""

from collections.abc import Iterable, Sequence

import torch

from draftwire.engine.backends.torch import torch_sampling
from draftwire.engine.backends.torch.device_sampler import DeviceSampler
from draftwire.engine.backends.torch.torch_cache import TorchCache
from draftwire.engine.backends.torch.torch_ops import Context, TorchMatrix, TorchOps
from draftwire.engine.backends.torch.torch_steps import Recorder, Steps, padded, recorded_shapes
from draftwire.engine.backends.torch.transfer import upload
from draftwire.engine.models.layers.cache.layout import Layout
from draftwire.engine.models.layers.cache.plan import CachePlan
from draftwire.engine.models.layers.cache.spec import CacheSpec
from draftwire.engine.models.layers.ops import Activation, Embedding, Function, Program
from draftwire.engine.sampling.draws import Sampler
from draftwire.engine.weights.quantized import Stack, Weight, dense


class TorchBackend:
    name = "torch"
    quantization = "none"
    exact = False
    arithmetic = ""
    # Attention reads the cache up to the highest page in use, so finished prompts must not push that up for ever.
    cacheable_slots: int | None = 8192

    def __init__(self, dtype: torch.dtype, device: str = "cpu", recorder: Recorder | None = None) -> None:
        self.dtype = dtype
        self.device = torch.device(device)
        self.sampler: Sampler = DeviceSampler(torch_sampling)
        self._recorder = recorder

    def matrix(
        self, weight: Stack, bias: torch.Tensor | None = None, *, gated: bool | Activation = False
    ) -> TorchMatrix:
        bias = None if bias is None else self.activations(bias)
        whole = dense(weight, self.dtype)
        return TorchMatrix(whole.to(self.device, self.dtype, copy=not whole.requires_grad), bias, gated)

    def exact_matrix(self, weight: torch.Tensor, bias: torch.Tensor | None = None) -> TorchMatrix:
        return self.matrix(weight, bias)

    def embedding(self, weight: Weight) -> Embedding:
        return self.matrix(weight).rows

    def activations(self, values: torch.Tensor) -> torch.Tensor:
        return upload(values, self.device).to(self.dtype)

    def ops(self, context: Context | None = None) -> TorchOps:
        return TorchOps(context)

    def compile(self, function: Function) -> Program:
        steps = Steps(lambda context, inputs: function(self.ops(context), *inputs), self._recorder)

        def program(*inputs: torch.Tensor, layout: Layout | None = None) -> Sequence[torch.Tensor]:
            if layout:
                return steps.run(inputs, layout)
            # What needs no cache is a few operations, which a graph would not speed up.
            return [output[: len(inputs[0])] for output in function(self.ops(), *map(padded, inputs))]

        return program

    def warm_up_passes(self, spec: CacheSpec, slots: int) -> Iterable[tuple[int, int]]:
        """The CPU has nothing to prepare, and a pass with a recurrent state cannot be recorded."""
        if spec.recurrent or (self.device.type == "cpu" and not self._recorder):
            return ()
        return recorded_shapes(slots)

    def plan(self, spec: CacheSpec) -> CachePlan:
        """Every layer reads all the frames in use, so a second table's would slow the first one's layers."""
        return CachePlan(spec, lambda size: size * self.dtype.itemsize, one_table=True)

    def cache(self, plan: CachePlan, frames: int) -> TorchCache:
        return TorchCache(plan, frames, self.dtype, self.device)
