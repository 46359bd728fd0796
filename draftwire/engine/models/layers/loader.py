"""From named tensors to a back end's matrices and norms. It also gathers what the layers say of their caches."""

from collections.abc import Mapping
from typing import NamedTuple, Protocol

import torch

from draftwire.engine.models.layers.cache.spec import CacheSpec
from draftwire.engine.models.layers.config import DecoderConfig
from draftwire.engine.models.layers.ops import Activation, Backend, Matrix, Norm
from draftwire.engine.weights.quantized import Weight, dense


class Split(NamedTuple):
    """Tensor-parallel ranks share out `units` of `size` indices each."""

    units: int
    size: int = 1
    by_input: bool = False  # so that each rank's product is one term of the result


class Weights(Protocol):
    def __contains__(self, name: str) -> bool: ...

    def shape(self, name: str) -> tuple[int, ...]:
        """As it is stored."""

    def take(self, name: str, *shape: int, floating: bool = True) -> torch.Tensor: ...

    def take_matrix(self, name: str, outputs: int, inputs: int) -> Weight: ...

    def is_quantized(self, name: str) -> bool: ...

    def peek(self, name: str) -> torch.Tensor: ...

    def skip(self, name: str) -> None: ...


class Loader:
    def __init__(self, weights: Weights, backend: Backend, config: DecoderConfig) -> None:
        self.weights = weights
        self.backend = backend
        self.config = config
        self.cache = CacheSpec(config.ropes)

    def matrix(
        self, outputs: Mapping[str, int], inputs: int, *, gated: bool | Activation = False, bias: bool | None = None
    ) -> Matrix:
        """The linear layers named in `outputs`, stacked into one. Unless `bias` says, the checkpoint does."""
        return self.backend.matrix(*self._stacked(outputs, inputs, bias), gated=gated)

    def exact_matrix(self, outputs: Mapping[str, int], inputs: int, *, bias: bool = False) -> Matrix:
        parts, biases = self._stacked(outputs, inputs, bias)
        return self.backend.exact_matrix(dense(parts), biases)

    def floats(self, name: str, *shape: int) -> torch.Tensor:
        """In float32 on the back end's device, whatever type the other weights have."""
        return self.weights.take(name, *shape).to(self.backend.device, torch.float32, copy=True)

    def norm(self, name: str, width: int | None = None) -> Norm:
        name, width = f"{name}.weight", width or self.config.hidden_size
        if self.config.norm_offset:  # in 16 bits, the sum would lose most of the weight
            return Norm(self.floats(name, width) + self.config.norm_offset, self.config.eps)
        return Norm(self.backend.activations(self.weights.take(name, width)).clone(), self.config.eps)

    def optional_norm(self, name: str, width: int | None = None) -> Norm | None:
        return self.norm(name, width) if f"{name}.weight" in self.weights else None

    def _stacked(
        self, outputs: Mapping[str, int], inputs: int, bias: bool | None
    ) -> tuple[list[Weight], torch.Tensor | None]:
        take = self.weights.take
        parts = [self.weights.take_matrix(f"{name}.weight", size, inputs) for name, size in outputs.items()]
        if bias is None:
            bias = any(f"{name}.bias" in self.weights for name in outputs)
        biases = torch.cat([take(f"{name}.bias", size) for name, size in outputs.items()]) if bias else None
        return parts, biases
