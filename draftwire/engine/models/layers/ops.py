"""The few operations that every model is written in, and what a backend provides to run them.

A model is a function over `Ops`. Torch runs it as written. The CPU backend runs it once on placeholders, records the
operations, and from then on executes the whole list in one call to C.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, Protocol, TypeVar

import torch

from draftwire.engine.models.layers.rope import Rope

Rows = TypeVar("Rows")  # [rows, width]: a tensor, or a placeholder for one

PAGE = 16  # slots in a page of the KV cache


def pages_for(slots: int) -> int:
    return -(-slots // PAGE)


class Mask(Enum):
    CAUSAL = auto()  # a row sees its ancestors, and a window ends at the row
    BLOCK_CAUSAL = auto()  # the same, but a window ends where the trunk does
    BLOCK_FULL = auto()  # as BLOCK_CAUSAL, and a row sees the whole branch


class Matrix(Protocol):
    """A linear layer in its backend's layout."""

    def rows(self, ids: Sequence[int]) -> torch.Tensor:
        """[ids, inputs]: rows of an unquantized matrix, so that a tied head can serve as the embedding."""


@dataclass(frozen=True)
class Norm:
    weight: torch.Tensor
    eps: float


@dataclass(frozen=True)
class Attention:
    layer: int
    heads: int
    window: int = 0
    mask: Mask = Mask.CAUSAL
    query_norm: Norm | None = None
    key_norm: Norm | None = None


@dataclass(frozen=True)
class CacheShape:
    layers: int
    kv_heads: int
    head_size: int
    rope: Rope


@dataclass(frozen=True)
class Span:
    """One sequence's rows in a pass. They fill consecutive slots of its pages."""

    rows: int
    first_slot: int
    trunk: int  # the slots below this are a chain, each at the position of its number
    parents: Sequence[int]  # of the slots from `trunk` up, counted from there; -1 is the trunk's last
    pages: Sequence[int]


@dataclass(frozen=True)
class Layout:
    """Where a pass's rows go in the KV cache."""

    cache: "CacheStorage"
    spans: Sequence[Span]
    positions: Sequence[int]


class Ops(Protocol[Rows]):
    def linear(self, x: Rows, matrix: Any, residual: Rows | None = None) -> Rows: ...

    def norm(self, x: Rows, norm: Norm) -> Rows: ...

    def concat(self, left: Rows, right: Rows) -> Rows: ...

    def store(self, qkv: Rows, attention: Attention) -> Rows:
        """Rotate queries and keys, write keys and values to the cache, and return the queries."""

    def attend(self, queries: Rows, attention: Attention) -> Rows: ...


Function = Callable[..., Sequence[Any]]  # (ops, *inputs) -> outputs
Embedding = Callable[[Sequence[int]], torch.Tensor]


class Program(Protocol):
    def __call__(self, *inputs: torch.Tensor, layout: Layout | None = None) -> Sequence[torch.Tensor]: ...


class CacheStorage(Protocol):
    def copy(self, sources: Sequence[int], destinations: Sequence[int]) -> None:
        """Copy slots in every layer. A slot is numbered across pages: page * PAGE + offset."""


class Backend(Protocol):
    name: str
    dtype: torch.dtype  # of the weights, before any quantization
    quantization: str

    def matrix(self, weight: torch.Tensor, bias: torch.Tensor | None = None, *, gated: bool = False) -> Matrix:
        """From [outputs, inputs]. A gated matrix stacks gate on up, and gives silu(gate) * up."""

    def embedding(self, weight: torch.Tensor) -> Embedding: ...

    def activations(self, values: torch.Tensor) -> torch.Tensor:
        """The values with the type and on the device that programs take."""

    def compile(self, function: Function) -> Program: ...

    def slot_bytes(self, shape: CacheShape) -> int: ...

    def cache(self, shape: CacheShape, pages: int) -> CacheStorage: ...
