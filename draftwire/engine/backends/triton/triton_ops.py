"""The operations, as launches of the kernels. None waits for the device, so a graph can hold any of them.

What a matrix will multiply has the weights' type: the results of norms, of attention and of gated matrices. All else
is float32, residuals and logits included.
"""

from collections.abc import Sequence

import torch

from draftwire.engine.backends.triton.kernels import cache_write, delta_rule, routing
from draftwire.engine.backends.triton.kernels.attention import attend
from draftwire.engine.backends.triton.kernels.convolution import convolve
from draftwire.engine.backends.triton.kernels.elementwise import elementwise, join_halves, mean_of_parts
from draftwire.engine.backends.triton.kernels.indexer import hide_blocks
from draftwire.engine.backends.triton.kernels.norm import normalize
from draftwire.engine.backends.triton.kernels.product import Assignment, multiply
from draftwire.engine.backends.triton.kernels.weights import Packed
from draftwire.engine.backends.triton.tables import Tables
from draftwire.engine.backends.triton.tiles import Tiles
from draftwire.engine.backends.triton.triton_matrix import Addresses, ExpertTables, TritonMatrix
from draftwire.engine.models.layers.ops import (
    Activation,
    Attention,
    Convolution,
    DeltaRule,
    Experts,
    GateKind,
    Gelu,
    HeadMatrices,
    Indexer,
    Norm,
)

KnownExperts = dict[int, tuple[object, ExpertTables]]  # by their list's `id`; holding the list keeps that its own


class TritonOps:
    """The kernels trust what they are given, so every width is checked here."""

    def __init__(self, tiles: Tiles, dtype: torch.dtype, known: KnownExperts, tables: Tables | None) -> None:
        self._tiles = tiles
        self._dtype = dtype
        self._known = known
        self._tables = tables

    def linear(self, x: torch.Tensor, matrix: TritonMatrix, residual: torch.Tensor | None = None) -> torch.Tensor:
        if len(matrix.parts) == 1:
            return self._multiply(x, matrix.parts[0], residual)
        products = [self._multiply(x, part, None) for part in matrix.parts]
        if matrix.activation:
            gates, ups = products
            joined = self._join(gates, ups, matrix.activation)
        else:
            joined = torch.cat(products, dim=1)
        return joined if residual is None else self.add(joined, residual)

    def each_head(self, x: torch.Tensor, heads: HeadMatrices) -> torch.Tensor:
        """As experts, all of which every row chooses."""
        rows, count = len(x), len(heads.matrices)
        pairs = x.view(rows * count, -1)
        numbers = torch.arange(len(pairs), dtype=torch.int32, device=x.device)
        assignment = Assignment(
            numbers[:count], numbers.new_full((count,), rows), numbers.view(rows, count).T.contiguous()
        )
        inputs = pairs[:, heads.skipped :].to(self._dtype, memory_format=torch.contiguous_format, copy=True)
        result = self._multiply_pairs(inputs, self._tables_of(heads.matrices).whole, assignment, len(pairs))
        if heads.keeps_skipped:
            result = torch.cat([pairs[:, : heads.skipped], result], dim=1)
        return result.view(rows, -1)

    def reduce(self, x: torch.Tensor) -> torch.Tensor:
        return x

    def norm(self, x: torch.Tensor, norm: Norm) -> torch.Tensor:
        _expect(x.shape[1] % len(norm.weight) == 0)
        return normalize(self._tiles, x, norm, self._dtype)

    def concat(self, left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
        return torch.cat([left, right], dim=1)

    def columns(self, x: torch.Tensor, start: int, stop: int) -> torch.Tensor:
        return x[:, start:stop].clone(memory_format=torch.contiguous_format)

    def add(self, x: torch.Tensor, other: torch.Tensor, scale: float = 1.0) -> torch.Tensor:
        _expect(x.shape == other.shape)
        return elementwise(self._tiles, "add", x, other, scale)

    def scale(self, x: torch.Tensor, factor: float, cap: float = 0.0) -> torch.Tensor:
        return elementwise(self._tiles, "scale", x, None, factor, cap)

    def gate(self, x: torch.Tensor, gates: torch.Tensor, kind: GateKind) -> torch.Tensor:
        _expect(len(gates) == len(x) and x.shape[1] % gates.shape[1] == 0)
        return elementwise(self._tiles, kind, x, gates)

    def activate(self, x: torch.Tensor, kind: Gelu) -> torch.Tensor:
        return elementwise(self._tiles, f"alone_{kind}", x, None)

    def clamp(self, x: torch.Tensor, low: float, high: float) -> torch.Tensor:
        return elementwise(self._tiles, "clamp", x, None, low, high)

    def store(self, qkv: torch.Tensor, attention: Attention) -> torch.Tensor:
        assert self._tables
        _expect(qkv.shape[1] == (attention.heads + attention.new_vectors) * attention.cache.size)
        return cache_write.write(self._tiles, qkv, attention, self._tables)

    def mean(self, x: torch.Tensor, parts: int) -> torch.Tensor:
        _expect(x.shape[1] % parts == 0)
        return mean_of_parts(self._tiles, x, parts)

    def convolve(self, x: torch.Tensor, convolution: Convolution) -> torch.Tensor:
        assert self._tables
        _expect(x.shape[1] == convolution.cache.inputs)
        return convolve(self._tiles, x.float(), convolution, self._tables)

    def hide_blocks(self, queries: torch.Tensor, indexer: Indexer) -> torch.Tensor:
        assert self._tables
        _expect(queries.shape[1] == indexer.shape.heads * indexer.cache.size)
        return hide_blocks(self._tiles, queries.to(self._dtype), indexer, self._tables)

    def attend(self, queries: torch.Tensor, attention: Attention, hidden: torch.Tensor | None = None) -> torch.Tensor:
        assert self._tables
        _expect(queries.shape[1] == attention.heads * attention.cache.size)
        return attend(self._tiles, queries.to(self._dtype), attention, self._tables, hidden)

    def experts(self, x: torch.Tensor, logits: torch.Tensor, experts: Experts) -> torch.Tensor:
        _expect(logits.shape[1] == len(experts.downs))
        gate_ups, downs = self._tables_of(experts.gate_ups), self._tables_of(experts.downs)
        live = self._tables.live if self._tables else x.new_full((1,), len(x), dtype=torch.int32)
        assignment, shares = routing.route(self._tiles, logits.float(), experts, live)
        inner = self._gate_pairs(x.to(self._dtype), gate_ups, assignment, shares.numel())
        return routing.mix(self._tiles, self._multiply_pairs(inner, downs.whole, assignment, len(inner)), shares, live)

    def delta_rule(self, x: torch.Tensor, rule: DeltaRule) -> torch.Tensor:
        assert self._tables
        _expect(rule.cache == rule.shape.cache(rule.cache.name) and x.shape[1] == rule.cache.inputs)
        return delta_rule.delta_rule(self._tiles, x.float(), rule, self._tables)

    def _tables_of(self, matrices: Sequence[TritonMatrix]) -> ExpertTables:
        if id(matrices) not in self._known:
            self._known[id(matrices)] = matrices, ExpertTables(matrices)
        return self._known[id(matrices)][1]

    def _multiply(self, x: torch.Tensor, matrix: Packed, residual: torch.Tensor | None) -> torch.Tensor:
        is_narrow = matrix.activation and residual is None
        result = x.new_empty(len(x), matrix.outputs, dtype=self._dtype if is_narrow else torch.float32)
        _expect(x.shape[1] == matrix.inputs and (residual is None or residual.shape == result.shape))
        multiply(self._tiles, x.to(self._dtype), matrix, result, residual)
        return result

    def _join(self, gates: torch.Tensor, ups: torch.Tensor, activation: Activation) -> torch.Tensor:
        _expect(gates.shape == ups.shape)
        return join_halves(self._tiles, gates, ups, activation, self._dtype)

    def _gate_pairs(self, x: torch.Tensor, tables: ExpertTables, assignment: Assignment, pairs: int) -> torch.Tensor:
        if not tables.activation:
            inner = self._multiply_pairs(x, tables.whole, assignment, pairs)
            is_gated = tables.whole[0][0].activation
            return inner if is_gated else self.gate(inner, inner, "relu").to(self._dtype)
        gates, ups = (self._multiply_pairs(x, half, assignment, pairs) for half in (tables.gates, tables.ups))
        return self._fill_pairs(self._join(gates, ups, tables.activation), x, tables.whole, assignment)

    def _multiply_pairs(self, x: torch.Tensor, forms: Addresses, assignment: Assignment, pairs: int) -> torch.Tensor:
        first = forms[0][0]
        result = x.new_empty(pairs, first.outputs, dtype=self._dtype if first.activation else torch.float32)
        return self._fill_pairs(result, x, forms, assignment)

    def _fill_pairs(
        self, result: torch.Tensor, x: torch.Tensor, forms: Addresses, assignment: Assignment
    ) -> torch.Tensor:
        """Writes the rows of the experts that have these forms, and no others."""
        for matrix, addresses in forms:
            _expect((matrix.inputs, matrix.outputs) == (x.shape[1], result.shape[1]))
            multiply(self._tiles, x, matrix, result, experts=(addresses, assignment))
        return result


def _expect(condition: bool) -> None:
    if not condition:
        raise ValueError("the operands of a kernel do not fit each other")
