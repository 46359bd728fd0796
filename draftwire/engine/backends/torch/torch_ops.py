"""The operations, as torch runs them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch.nn import functional

from draftwire.engine.backends.torch.static_cache import StaticContext
from draftwire.engine.backends.torch.torch_cache import PagedContext
from draftwire.engine.backends.torch.torch_delta_rule import delta_rule
from draftwire.engine.backends.torch.torch_recurrence import RecurrentRows
from draftwire.engine.backends.torch.transfer import upload
from draftwire.engine.models.layers.cache.spec import Recurrent
from draftwire.engine.models.layers.ops import (
    SILU,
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

_GATES: dict[GateKind, Callable[[torch.Tensor], torch.Tensor]] = {
    "identity": lambda gates: gates,
    "relu": torch.relu,
    "sigmoid": torch.sigmoid,
    "silu": functional.silu,
    "gelu_tanh": lambda gates: functional.gelu(gates, approximate="tanh"),
    "sigmoid_of_root": lambda gates: torch.sigmoid(gates.abs().clamp(min=1e-6).sqrt() * gates.sign()),
}


@dataclass(frozen=True)
class TorchMatrix:
    weight: torch.Tensor
    bias: torch.Tensor | None = None
    gated: bool | Activation = False

    def rows(self, ids: Sequence[int]) -> torch.Tensor:
        return self.weight.index_select(0, upload(torch.tensor(ids), self.weight.device))


class Context(Protocol):
    """What a pass's queries attend to."""

    rotations: torch.Tensor  # [rows, rotation_width]

    def store(self, attention: Attention, vectors: torch.Tensor) -> None:
        """[rows, vectors, head_size]: the keys, and then any values."""

    def attend(self, attention: Attention, queries: torch.Tensor) -> torch.Tensor:
        """[rows, heads, head_size], in and out."""


class TorchOps:
    def __init__(self, context: Context | None = None) -> None:
        self._context = context

    def linear(self, x: torch.Tensor, matrix: TorchMatrix, residual: torch.Tensor | None = None) -> torch.Tensor:
        x = functional.linear(x, matrix.weight, matrix.bias)
        if matrix.gated:
            x = _activate(matrix.gated if isinstance(matrix.gated, Activation) else SILU, *x.chunk(2, dim=-1))
        return x if residual is None else self.reduce(x) + residual

    def each_head(self, x: torch.Tensor, heads: HeadMatrices) -> torch.Tensor:
        parts = []
        for own, matrix in zip(x.chunk(len(heads.matrices), dim=-1), heads.matrices, strict=True):
            if heads.keeps_skipped:
                parts.append(own[..., : heads.skipped])
            parts.append(self.linear(own[..., heads.skipped :], matrix))
        return torch.cat(parts, dim=-1)

    def reduce(self, x: torch.Tensor) -> torch.Tensor:
        return x

    def norm(self, x: torch.Tensor, norm: Norm) -> torch.Tensor:
        if norm.bias is not None:
            groups = x.float().unflatten(-1, (-1, norm.width))
            normed = functional.layer_norm(groups, [norm.width], norm.weight, norm.bias, norm.eps)
            return normed.to(x.dtype).flatten(-2)
        normed = self._normalized(x.float().unflatten(-1, (-1, norm.width)), norm)
        normed = normed.reshape(*x.shape[:-1], -1, len(norm.weight))
        return (normed.to(norm.weight.dtype) * norm.weight).to(x.dtype).flatten(-2)

    def concat(self, left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
        return torch.cat([left, right], dim=-1)

    def columns(self, x: torch.Tensor, start: int, stop: int) -> torch.Tensor:
        return x[..., start:stop]

    def add(self, x: torch.Tensor, other: torch.Tensor, scale: float = 1.0) -> torch.Tensor:
        return x.add(other, alpha=scale)

    def scale(self, x: torch.Tensor, factor: float, cap: float = 0.0) -> torch.Tensor:
        return cap * torch.tanh(x * (factor / cap)) if cap else x * factor

    def gate(self, x: torch.Tensor, gates: torch.Tensor, kind: GateKind) -> torch.Tensor:
        return (x.reshape(*gates.shape, -1) * _GATES[kind](gates)[..., None]).flatten(-2)

    def activate(self, x: torch.Tensor, kind: Gelu) -> torch.Tensor:
        return functional.gelu(x, approximate="none" if kind == "gelu" else "tanh")

    def clamp(self, x: torch.Tensor, low: float, high: float) -> torch.Tensor:
        return x.clamp(low, high)

    def store(self, qkv: torch.Tensor, attention: Attention) -> torch.Tensor:
        assert self._context is not None
        heads = qkv.unflatten(-1, (-1, attention.cache.size))
        if attention.writes:
            first_value = attention.heads + attention.cache.heads
            keys = self._rotate(heads[:, attention.heads : first_value], attention.key_norm, attention.rotary)
            self._context.store(attention, torch.cat([keys, heads[:, first_value:]], dim=1))
        rotary = attention.query_rotary or attention.rotary
        return self._rotate(heads[:, : attention.heads], attention.query_norm, rotary).flatten(1)

    def attend(self, queries: torch.Tensor, attention: Attention, hidden: torch.Tensor | None = None) -> torch.Tensor:
        assert self._context is not None
        heads = queries.unflatten(-1, (attention.heads, -1))
        if hidden is None:
            return self._context.attend(attention, heads).flatten(1)
        assert isinstance(self._context, PagedContext)
        return self._context.attend(attention, heads, hidden).flatten(1)

    def hide_blocks(self, queries: torch.Tensor, indexer: Indexer) -> torch.Tensor:
        assert isinstance(self._context, PagedContext)
        return self._context.hide_blocks(indexer, queries.unflatten(-1, (indexer.shape.heads, -1)))

    def convolve(self, x: torch.Tensor, convolution: Convolution) -> torch.Tensor:
        weights, dilation = convolution.weights[:, None], convolution.dilation
        return self._each_sequence(x, convolution.cache, lambda own: (own.windows()[::dilation] * weights).sum(dim=0))

    def mean(self, x: torch.Tensor, parts: int) -> torch.Tensor:
        return x.reshape(len(x), parts, -1).mean(dim=1)

    def experts(self, x: torch.Tensor, logits: torch.Tensor, experts: Experts) -> torch.Tensor:
        """The host has to see the choices, so this waits for the device."""
        if isinstance(self._context, StaticContext):
            return self._all_experts(x, logits, experts)
        rows = (
            sum(span.rows for span in self._context.read_spans()) if isinstance(self._context, PagedContext) else None
        )
        chosen, weights = _route(logits[:rows].float(), experts)
        places = chosen.flatten().argsort(stable=True)
        counts = chosen.flatten().bincount(minlength=len(experts.downs)).tolist()
        outputs = [
            self._expert(x[own // experts.routing.chosen], gate_up, down)
            for own, gate_up, down in zip(places.split(counts), experts.gate_ups, experts.downs, strict=True)
            if len(own)
        ]
        by_row = torch.cat(outputs)[places.argsort()].unflatten(0, chosen.shape)
        return _filled_up((by_row * weights[..., None]).sum(dim=1), x)

    def delta_rule(self, x: torch.Tensor, rule: DeltaRule) -> torch.Tensor:
        return self._each_sequence(x, rule.cache, lambda own: delta_rule(own, rule))

    def _each_sequence(
        self, x: torch.Tensor, entry: Recurrent, operation: Callable[[RecurrentRows], torch.Tensor]
    ) -> torch.Tensor:
        """For an operation on a recurrent entry, which gives the outputs of at least its span's rows."""
        assert isinstance(self._context, PagedContext)
        spans, plan = self._context.read_spans(), self._context.cache.plan.states
        sizes, outputs = [span.rows for span in spans], []
        for span, inputs in zip(spans, x[: sum(sizes)].float().split(sizes), strict=True):
            own = RecurrentRows(plan, entry, span, inputs)
            outputs.append(operation(own)[-span.rows :])
            own.keep_recent()
        return _filled_up(torch.cat(outputs), x)

    def _expert(self, x: torch.Tensor, gate_up: TorchMatrix, down: TorchMatrix) -> torch.Tensor:
        inner = self.linear(x, gate_up)
        return self.linear(inner if gate_up.gated else inner.relu().square(), down)

    def _all_experts(self, x: torch.Tensor, logits: torch.Tensor, experts: Experts) -> torch.Tensor:
        """Fixed shapes leave no choice but to run every row through every expert, and keep what was chosen."""
        chosen, weights = _route(logits.float(), experts)
        shares = torch.zeros_like(logits, dtype=torch.float32).scatter(1, chosen, weights)
        total = torch.zeros_like(x, dtype=torch.float32)
        for share, gate_up, down in zip(shares.split(1, dim=1), experts.gate_ups, experts.downs, strict=True):
            total = total + torch.where(share != 0, share * self._expert(x, gate_up, down), 0.0)
        return total.to(x.dtype)

    def _normalized(self, x: torch.Tensor, norm: Norm) -> torch.Tensor:
        return functional.rms_norm(x, x.shape[-1:], eps=norm.eps)

    def _rotate(self, heads: torch.Tensor, norm: Norm | None, columns: range | None) -> torch.Tensor:
        assert self._context is not None
        heads = self.norm(heads, norm) if norm else heads
        rotations = self._context.rotations[:, None]
        if columns is not None:
            rotations = rotations[..., columns.start : columns.stop]
        half = rotations.shape[-1] // 2
        cos, sin = rotations[..., :half], rotations[..., half:]
        first, second, rest = heads[..., :half], heads[..., half : 2 * half], heads[..., 2 * half :]
        return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=-1).to(heads.dtype)


def _activate(activation: Activation, gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    if activation.kind == "silu":
        return functional.silu(gate) * up
    if activation.kind == "gelu_tanh":
        return functional.gelu(gate, approximate="tanh") * up
    gate = gate.clamp(max=activation.limit)
    return gate * torch.sigmoid(activation.alpha * gate) * (up.clamp(-activation.limit, activation.limit) + 1)


def _route(logits: torch.Tensor, experts: Experts) -> tuple[torch.Tensor, torch.Tensor]:
    """From [rows, experts] to each row's experts and their weights, both [rows, chosen]."""
    routing = experts.routing
    scores = logits.sigmoid() if routing.sigmoid else logits.softmax(dim=1)
    keys = logits if experts.choice_bias is None else scores + experts.choice_bias
    if routing.kept_groups < routing.groups:
        grouped = keys.unflatten(1, (routing.groups, -1))
        totals = grouped.topk(2, dim=2).values.sum(dim=2)
        closed = torch.ones_like(totals, dtype=torch.bool).scatter(1, totals.topk(routing.kept_groups).indices, False)
        keys = grouped.masked_fill(closed[..., None], -torch.inf).flatten(1)
    chosen = keys.topk(routing.chosen).indices
    weights = scores.gather(1, chosen)
    if routing.normalize:
        weights = weights / (weights.sum(dim=1, keepdim=True) + 1e-20)
    if experts.scales is not None:
        weights = weights * experts.scales[chosen]
    return chosen, weights * routing.scale


def _filled_up(result: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    """In the type of `x`, and with its rows of padding."""
    return functional.pad(result.to(x.dtype), (0, 0, 0, len(x) - len(result)))
