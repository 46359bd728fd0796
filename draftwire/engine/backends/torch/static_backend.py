"""The torch back end for a device on which every new shape costs a compilation, as native PyTorch on Neuron does.

The device runs nothing but whole programs, each in the shapes of `static_shapes.py`. Their inputs and outputs are on
the host, and so is all that varies with the traffic: embedding, padding, picking rows and sampling.

It has run only on the CPU, through `torch.compile`.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Any

import torch
from torch.nn import functional

from draftwire.engine.backends.torch import static_shapes
from draftwire.engine.backends.torch.static_cache import Compiler, MaskKind, StaticCache, StaticContext
from draftwire.engine.backends.torch.torch_backend import TorchBackend
from draftwire.engine.backends.torch.torch_ops import TorchMatrix
from draftwire.engine.models.layers.cache.layout import Layout
from draftwire.engine.models.layers.cache.plan import CachePlan
from draftwire.engine.models.layers.cache.spec import CacheSpec
from draftwire.engine.models.layers.ops import Activation, Attention, Embedding, Function, Program
from draftwire.engine.sampling.host_sampler import HostSampler
from draftwire.engine.weights.quantized import Stack, Weight, dense
from draftwire.errors import ConfigError
from draftwire.process.options import DeviceOptions

_MOST_GRAPHS = 1024  # of one function. torch stops at 8, and every program is the same function to it.


def whole_graphs(backend: str | Callable[..., Any]) -> Compiler:
    """A compiler that makes one graph of a function for each shape, and fails rather than fall back."""

    def compiler(function: Callable[..., Any]) -> Callable[..., Any]:
        compiled = torch.compile(function, backend=backend, fullgraph=True, dynamic=False)

        def run(*arguments: Any) -> Any:
            limits = {"recompile_limit": _MOST_GRAPHS, "accumulated_recompile_limit": _MOST_GRAPHS}
            with torch.no_grad(), torch._dynamo.config.patch(limits):
                return compiled(*arguments)

        return run

    return compiler


class StaticBackend(TorchBackend):
    def __init__(self, dtype: torch.dtype, device: str, options: DeviceOptions) -> None:
        super().__init__(dtype, device)
        self.sampler = HostSampler()  # the device sampler's noise needs 64-bit products, which Neuron lacks
        self.aux_layers = options.neuron_aux_layers
        self._compiler: Compiler = (lambda function: function) if options.enforce_eager else whole_graphs("neuron")

    def matrix(
        self, weight: Stack, bias: torch.Tensor | None = None, *, gated: bool | Activation = False
    ) -> TorchMatrix:
        return _StaticMatrix(**vars(super().matrix(weight, bias, gated=gated)))

    def embedding(self, weight: Weight) -> Embedding:
        return TorchMatrix(dense(weight, self.dtype).to(self.dtype, copy=True)).rows

    def activations(self, values: torch.Tensor) -> torch.Tensor:
        """Rows stay on the host. A vector is a norm's weights or a bias, which programs hold."""
        converted = values.to(self.dtype)
        return converted.to(self.device) if values.dim() == 1 else converted

    def compile(self, function: Function) -> Program:
        graph = self._compiler(lambda context, inputs: function(self.ops(context), *inputs))
        return _StaticProgram(function, graph, self.device)

    def warm_up_passes(self, spec: CacheSpec, slots: int) -> Iterable[tuple[int, int]]:
        return ((rows, extent) for rows in static_shapes.ROWS for extent in static_shapes.extents(slots))

    def cache(self, plan: CachePlan, frames: int) -> StaticCache:  # type: ignore[override]
        if name := next(iter(plan.spec.recurrent), None):
            raise ConfigError(f"the recurrent state of {name} has no fixed shapes, which {self.device.type} needs")
        return StaticCache(plan, frames, self.dtype, self.device, self._compiler)


class _StaticMatrix(TorchMatrix):
    @cached_property
    def _on_host(self) -> torch.Tensor:
        return self.weight.cpu()

    def rows(self, ids: Sequence[int]) -> torch.Tensor:
        return self._on_host[list(ids)]


class _StaticProgram:
    def __init__(self, function: Function, graph: Callable[..., Sequence[torch.Tensor]], device: torch.device) -> None:
        self._function = function
        self._graph = graph
        self._device = device
        self._kinds: list[MaskKind] | None = None

    def __call__(self, *inputs: torch.Tensor, layout: Layout | None = None) -> Sequence[torch.Tensor]:
        layouts = list(static_shapes.pieces(layout)) if layout else []
        # Without a cache it is mostly an output head, whose padding would be a large copy.
        sizes = [len(piece.positions) for piece in layouts] or static_shapes.ROWS[-2]
        parts = list(zip(*(values.split(sizes) for values in inputs), strict=True))
        outputs = [self._run(part, layouts[index] if layouts else None) for index, part in enumerate(parts)]
        return [torch.cat(output) for output in zip(*outputs, strict=True)]

    def _run(self, inputs: Sequence[torch.Tensor], layout: Layout | None) -> list[torch.Tensor]:
        count = len(inputs[0])
        rows, context = static_shapes.rows_for(count), None
        if layout:
            assert isinstance(layout.cache, StaticCache)
            extent = static_shapes.extent_for(layout, layout.cache.slots)
            context = StaticContext.of(layout.cache, layout, rows, extent, self._mask_kinds(inputs))
        padded = [functional.pad(values, (0, 0, 0, rows - count)).contiguous().to(self._device) for values in inputs]
        return [output.cpu()[:count] for output in self._graph(context, padded)]

    def _mask_kinds(self, inputs: Sequence[torch.Tensor]) -> list[MaskKind]:
        if self._kinds is None:
            probe = _MaskProbe()
            self._function(probe, *inputs)
            self._kinds = list(dict.fromkeys(probe.kinds))
        return self._kinds


class _MaskProbe:
    """Operations that compute nothing, and note which masks attention will need."""

    def __init__(self) -> None:
        self.kinds: list[MaskKind] = []

    def attend(self, queries: torch.Tensor, attention: Attention) -> torch.Tensor:
        self.kinds.append((attention.window, attention.mask))
        return queries

    def __getattr__(self, operation: str) -> Callable[..., torch.Tensor]:
        return lambda x, *arguments, **options: x
