"""The few operations that every model is written in, and what a backend provides to run them.

A model is a function over `Ops`. Torch runs it as written. The CPU backend runs it once on placeholders, records the
operations, and from then on executes the whole list in one call to C.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, Literal, NamedTuple, Protocol, TypeVar, runtime_checkable

import torch

from draftwire.engine.models.layers.cache.layout import CacheStorage, Layout
from draftwire.engine.models.layers.cache.plan import CachePlan
from draftwire.engine.models.layers.cache.spec import CacheSpec, Paged, Recurrent
from draftwire.engine.sampling.draws import Sampler
from draftwire.engine.weights.quantized import Stack, Weight

Gelu = Literal["gelu", "gelu_tanh"]  # exact, or by its approximation
# In sigmoid_of_root, the root of a negative number is negative.
GateKind = Literal["identity", "relu", "sigmoid", "silu", "gelu_tanh", "sigmoid_of_root"]
Rows = TypeVar("Rows")  # [rows, width]: a tensor, or a placeholder for one

_VECTOR = 16  # floats in the widest of a processor's


class Mask(Enum):
    CAUSAL = auto()  # a row sees its ancestors, and a window ends at the row
    BLOCK_CAUSAL = auto()  # the same, but a window ends where the trunk does
    BLOCK_FULL = auto()  # as BLOCK_CAUSAL, and a row sees the whole branch
    IMAGE_FULL = auto()  # as CAUSAL, and the rows of an image see all of that image


class Matrix(Protocol):
    """A linear layer in its backend's layout."""

    def rows(self, ids: Sequence[int]) -> torch.Tensor:
        """[ids, inputs]: so that a tied head, unless the back end rounded it, can serve as the embedding."""


@dataclass(frozen=True)
class Norm:
    """RMS. With fewer weights than columns, each group of that many columns has a mean of its own."""

    weight: torch.Tensor
    eps: float
    across_ranks: bool = False  # the other tensor-parallel ranks have the rest of the row
    bias: torch.Tensor | None = None  # makes it a layer norm, which first takes away the mean
    group: int = 0  # the columns that share a mean, if those are fewer than the weights

    @property
    def width(self) -> int:
        return self.group or len(self.weight)


@dataclass(frozen=True)
class Activation:
    """How a gated matrix joins its halves: f(gate) * up.

    clamped_silu is min(gate, limit) * sigmoid(alpha * that) * (clamp(up, limit) + 1).
    """

    kind: Literal["silu", "gelu_tanh", "clamped_silu"] = "silu"
    alpha: float = 1.0
    limit: float = 0.0


SILU = Activation()


@dataclass(frozen=True)
class Attention:
    cache: Paged  # without values, its keys serve as those too
    heads: int
    window: int = 0
    mask: Mask = Mask.CAUSAL
    writes: bool = True  # or else the cache is another layer's
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    rotary: range | None = None  # the columns of the rotations that turn the start of a head; None is all
    query_rotary: range | None = None  # if the queries have others
    scale: float = 0.0  # of the scores; 0 is 1 / sqrt(a head's size)
    cap: float = 0.0  # scores become cap * tanh(score / cap)
    sinks: torch.Tensor | None = None  # [heads], float32: one more score in each softmax, which has no value
    block: int = 0  # the positions in each of an indexer's blocks

    def __post_init__(self) -> None:
        if self.heads % self.cache.heads or (self.cache.window and not 0 < self.window <= self.cache.window):
            raise ValueError(f"attention must share out the heads of {self.cache.name}, and stay within its window")

    @property
    def new_vectors(self) -> int:
        """How many follow the queries in a row that is stored."""
        return self.cache.vectors if self.writes else 0


@dataclass(frozen=True)
class AttentionShape:
    """For a check of the kernels."""

    heads: int
    kv_heads: int
    head_size: int
    has_values: bool = True


@dataclass(frozen=True)
class Routing:
    """How a row's experts and their weights follow from its router's logits."""

    chosen: int
    normalize: bool = True  # the chosen experts' weights then add up to `scale`
    sigmoid: bool = False  # in place of a softmax over all experts
    scale: float = 1.0
    groups: int = 1  # only the experts of the `kept_groups` whose two best add up to the most can be chosen
    kept_groups: int = 1


@dataclass(frozen=True)
class Experts:
    gate_ups: Sequence[Any]  # a matrix for each; unless that is gated, the activation is the square of a ReLU
    downs: Sequence[Any]
    routing: Routing
    choice_bias: torch.Tensor | None = None  # [experts], float32: counts in the choice, and not in the weights
    scales: torch.Tensor | None = None  # [experts], float32: multiplies the weights last, and counts in no choice


@dataclass(frozen=True)
class HeadMatrices:
    matrices: Sequence[Any]  # one for each head, all of one shape and format
    skipped: int = 0  # columns at the start of each head, which its matrix does not read
    keeps_skipped: bool = False  # they then start each head of the result


@dataclass(frozen=True)
class DeltaShape:
    """Of a layer of linear attention."""

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    taps: int  # of the convolution
    is_mamba: bool = False  # which has no strengths

    @property
    def widths(self) -> dict[str, int]:
        """Of the queries, the keys and the values."""
        keys = self.key_heads * self.key_size
        return {"q": keys, "k": keys, "v": self.value_heads * self.value_size}

    @property
    def channels(self) -> int:
        return sum(self.widths.values())

    def cache(self, name: str) -> Recurrent:
        """A matrix for each value head. The inputs are the channels, then each head's strength, then its decay."""
        matrices = self.value_heads, self.key_size, self.value_size + -self.value_size % _VECTOR
        gates = self.value_heads if self.is_mamba else 2 * self.value_heads
        return Recurrent(name, matrices, inputs=self.channels + gates, history=self.taps - 1)


class MambaWeights(NamedTuple):
    bias: torch.Tensor  # [channels], of the convolution
    skips: torch.Tensor  # [value_heads]


@dataclass(frozen=True)
class DeltaRule:
    """One layer of linear attention. Its tensors are float32.

    After a causal convolution and silu, queries and keys are scaled to lengths of 1 / sqrt(key_size) and 1. Then

        state *= exp(-rate * softplus(decay + offset))
        state += key ⊗ sigmoid(strength) * (value - key @ state)
        output = query @ state

    Mamba-2 scales neither queries nor keys, and its step makes no correction:

        state += key ⊗ softplus(decay + offset) * value
        output = query @ state + skip * value
    """

    cache: Recurrent
    shape: DeltaShape
    convolution: torch.Tensor  # [taps, channels], the oldest tap first
    rates: torch.Tensor  # [value_heads]
    offsets: torch.Tensor  # [value_heads]
    mamba: MambaWeights | None = None


@dataclass(frozen=True)
class Convolution:
    """Causal, and of each column by itself. Before a sequence's start are zeros."""

    cache: Recurrent
    weights: torch.Tensor  # [taps, inputs], float32, the oldest tap first
    dilation: int = 1  # rows from one tap to the next

    @classmethod
    def with_cache(cls, spec: CacheSpec, name: str, weights: torch.Tensor, dilation: int = 1) -> "Convolution":
        taps, inputs = weights.shape
        return cls(spec.add(Recurrent(name, (0,), inputs, history=(taps - 1) * dilation)), weights, dilation)


@dataclass(frozen=True)
class IndexerShape:
    heads: int = 1  # of queries, which all share one key
    size: int = 1
    block: int = 1  # positions
    chosen: int = 1  # blocks
    most_blocks: int = 1  # in a sequence

    @property
    def words(self) -> int:
        """Of 32 bits, with a bit for each block."""
        return -(-self.most_blocks // 32)


@dataclass(frozen=True)
class Indexer:
    """A block's key is in its last slot, and its score is the sum over the heads of relu(query @ key).

    Of a row's whole blocks, all but the `chosen` best are hidden from it. The earlier block wins a tie.
    """

    cache: Paged
    shape: IndexerShape


class Ops(Protocol[Rows]):
    def linear(self, x: Rows, matrix: Any, residual: Rows | None = None) -> Rows:
        """A product that joins a residual is reduced first."""

    def each_head(self, x: Rows, heads: HeadMatrices) -> Rows:
        """The product of each head of a row with that head's matrix."""

    def reduce(self, x: Rows) -> Rows:
        """The sum over the tensor-parallel ranks, each of which has one term of a block's output."""

    def norm(self, x: Rows, norm: Norm) -> Rows: ...

    def concat(self, left: Rows, right: Rows) -> Rows: ...

    def columns(self, x: Rows, start: int, stop: int) -> Rows: ...

    def add(self, x: Rows, other: Rows, scale: float = 1.0) -> Rows:
        """x + scale * other."""

    def scale(self, x: Rows, factor: float, cap: float = 0.0) -> Rows:
        """factor * x, and with a cap, cap * tanh(that / cap)."""

    def gate(self, x: Rows, gates: Rows, kind: GateKind) -> Rows:
        """x * kind(gates), with a gate for each column, or for each of some equal parts of a row."""

    def activate(self, x: Rows, kind: Gelu) -> Rows: ...

    def clamp(self, x: Rows, low: float, high: float) -> Rows: ...

    def store(self, qkv: Rows, attention: Attention) -> Rows:
        """Rotate queries and keys, write the `new_vectors` to the cache, and return the queries."""

    def attend(self, queries: Rows, attention: Attention, hidden: Rows | None = None) -> Rows:
        """`hidden` comes from `hide_blocks`."""

    def hide_blocks(self, queries: Rows, indexer: Indexer) -> Rows:
        """The blocks that each row does not attend to, in a form that only `attend` reads."""

    def convolve(self, x: Rows, convolution: Convolution) -> Rows: ...

    def mean(self, x: Rows, parts: int) -> Rows:
        """Of so many equal parts of a row, which lie side by side."""

    def experts(self, x: Rows, logits: Rows, experts: Experts) -> Rows:
        """The weighted sum of the outputs of each row's experts. No other expert is read."""

    def delta_rule(self, x: Rows, rule: DeltaRule) -> Rows:
        """From its cache's `inputs` to each value head's output, moving the sequences' states on."""


Function = Callable[..., Sequence[Any]]  # (ops, *inputs) -> outputs
Embedding = Callable[[Sequence[int]], torch.Tensor]


class Program(Protocol):
    def __call__(self, *inputs: torch.Tensor, layout: Layout | None = None) -> Sequence[torch.Tensor]: ...


class Backend(Protocol):
    name: str
    dtype: torch.dtype  # of the weights, before any quantization
    quantization: str
    device: torch.device
    exact: bool  # a row's bits depend on nothing but its own tokens
    arithmetic: str  # whatever else decides them, on a back end whose name does not say it all
    sampler: Sampler
    cacheable_slots: int | None  # the prefix cache keeps only the frames' slots below this

    def matrix(self, weight: Stack, bias: torch.Tensor | None = None, *, gated: bool | Activation = False) -> Matrix:
        """From [outputs, inputs]. A gated matrix stacks gate on up, and True stands for silu."""

    def exact_matrix(self, weight: torch.Tensor, bias: torch.Tensor | None = None) -> Matrix:
        """One that is never quantized, because it is small and its outputs decide much, as a router's do."""

    def embedding(self, weight: Weight) -> Embedding: ...

    def activations(self, values: torch.Tensor) -> torch.Tensor:
        """The values with the type and on the device that programs take."""

    def compile(self, function: Function) -> Program: ...

    def plan(self, spec: CacheSpec) -> CachePlan: ...

    def cache(self, plan: CachePlan, frames: int) -> CacheStorage: ...

    def warm_up_passes(self, spec: CacheSpec, slots: int) -> Iterable[tuple[int, int]]:
        """The rows and the reserved slots of each pass to run before serving, in a cache of this many slots."""


@runtime_checkable
class UploadsWholePasses(Protocol):
    """A back end that takes all of a pass's inputs to its device in one copy."""

    def upload_pass(self, layout: Layout, tokens: Sequence[int], outputs: Sequence[int]) -> tuple[list[int], list[int]]:
        """Gives the tokens, and the rows that need logits, in a form that needs no upload of its own."""
