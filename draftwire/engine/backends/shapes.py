"""The sizes at which a back end's kernels are checked, compiled ahead of time, or timed."""

from dataclasses import dataclass

from draftwire.engine.models.layers.ops import Routing
from draftwire.engine.weights.quantized import Form


@dataclass(frozen=True)
class Shapes:
    hidden: int = 512
    inner: int = 1024
    heads: int = 8
    kv_heads: int = 2
    head_size: int = 64
    vocabulary: int = 5000
    experts: int = 0
    expert_inner: int = 0
    routing: Routing | None = None
    further: tuple[object, ...] = ()  # as `DecoderConfig.further_shapes` gives them
    quantized: bool = False
    forms: frozenset[Form] = frozenset()  # a checkpoint's own, since each form takes seconds to compile


UNKNOWN_SHAPES = Shapes()
