"""DFlash 2: DFlash with convolutions along the block, and a selector that scores each slot's best few tokens."""

from collections.abc import Collection
from dataclasses import replace

import torch

from draft_service.drafters.base.head_parts import HeadParts
from draft_service.drafters.base.method import holds
from draft_service.drafters.base.spec import HeadSpec
from draft_service.drafters.correction import Corrected, CorrectedBlock, CorrectedDrafter, Uncorrected
from draft_service.drafters.dflash import DFlashHead
from draftwire.engine.models.layers.attention import SelfAttention
from draftwire.engine.models.layers.cache.layout import Layout, Span
from draftwire.engine.models.layers.layer import Layer, optional_norm
from draftwire.engine.models.layers.ops import Mask, Norm, Ops, Rows
from draftwire.engine.weights.settings import Settings
from draftwire.tree import TokenTree


class _Convolutions:
    """The pair around a sublayer. They mix rows, which no operation does, so they run between its programs."""

    def __init__(self, parts: HeadParts, name: str, norm: Norm | None) -> None:
        options, width = parts.spec.options, parts.loader.config.hidden_size
        taps, self._group = options.size("conv_kernel_size", 2), options.size("conv_group_size", 16)
        if width % self._group:
            raise options.error("conv_group_size", f"{self._group} does not divide the width of {width}")
        self._block_size = parts.spec.block_size
        self._base = parts.loader.floats(f"{name}.base_kernel", 2, taps, width)
        projection = parts.loader.matrix({f"{name}.kernel_projection": 2 * taps * width // self._group}, width)

        def start(ops: Ops[Rows], x: Rows) -> list[Rows]:
            normed = optional_norm(ops, x, norm)
            return [normed, ops.linear(normed, projection)]

        self._start = parts.backend.compile(start)

    def before(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The sublayer's input, and the [rows, taps, width] kernels for its output."""
        normed, own = self._start(x)
        kernels = self._base + own.repeat_interleave(self._group, dim=1).unflatten(1, self._base.shape)
        return self.convolve(normed, kernels[:, 0]), kernels[:, 1]

    def convolve(self, x: torch.Tensor, kernels: torch.Tensor) -> torch.Tensor:
        slots = torch.arange(len(x), device=x.device)[:, None] % self._block_size
        behind = torch.stack([x.roll(tap, 0).where(slots >= tap, 0) for tap in range(kernels.shape[1])], dim=1)
        return (kernels * behind).sum(dim=1).to(x.dtype)


class _ConvolvedLayer:
    def __init__(self, parts: HeadParts, layer: Layer, name: str) -> None:
        spec, attention = parts.spec, layer.attention
        assert isinstance(attention, SelfAttention)
        seen, self._sliding_window = attention.attention, 0
        # speculators' window is DFlash's, the same for a whole block. In a flat file each slot has its own.
        if spec.format != "speculators" and spec.options.get("is_causal", bool, bool(seen.window)):
            seen = replace(seen, mask=Mask.CAUSAL)
        elif spec.format != "speculators" and seen.window:
            if seen.window < spec.block_size:
                raise spec.layer.error("sliding_window", f"is shorter than the block of {spec.block_size}")
            self._sliding_window = max(seen.window - 1, 1)
            seen = replace(seen, mask=Mask.BLOCK_FULL, window=self._sliding_window)
        self._around_attention = _Convolutions(parts, f"{name}.attention_conv", layer.input_norm)
        self._around_mlp = _Convolutions(parts, f"{name}.mlp_conv", layer.mlp_norm)
        self._store = parts.backend.compile(lambda ops, x: [layer.inject(ops, x)])
        self._attend = parts.backend.compile(lambda ops, x: [ops.linear(ops.attend(x, seen), attention.output)])
        self._mlp = parts.backend.compile(lambda ops, x: [layer.mlp(ops, x)])

    def __call__(self, x: torch.Tensor, layout: Layout) -> torch.Tensor:
        inputs, kernels = self._around_attention.before(x)
        (queries,) = self._store(inputs, layout=layout)
        if 0 < self._sliding_window < max(layout.positions):
            layout = replace(layout, spans=[own for span in layout.spans for own in _slot_by_slot(span)])
        x = x + self._around_attention.convolve(self._attend(queries, layout=layout)[0], kernels)
        inputs, kernels = self._around_mlp.before(x)
        return x + self._around_mlp.convolve(self._mlp(inputs)[0], kernels)


def _slot_by_slot(block: Span) -> list[Span]:
    """A window ends where the trunk does, so each slot reads as a span whose trunk takes in the slots before it."""
    last = block.first_slot + block.rows - 1
    return [
        Span(1, last, block.first_slot + slot, TokenTree.chain([0] * (block.rows - slot)).parents, block.tables)
        for slot in range(block.rows)
    ]


class DFlash2(CorrectedBlock):
    def __init__(self, parts: HeadParts) -> None:
        super().__init__(parts)
        spec, options, backend = parts.spec, parts.spec.options, parts.backend
        rank = options.size("selector_rank", 256)
        self._candidates = min(options.size("selector_top_k", 16), spec.draft_vocab_size)
        self._input_scale = options.positive("input_embedding_scale", 1.0)
        self._output_scale = options.positive("output_multiplier", 1.0)
        self._cap = options.get("final_logit_softcapping", float, 0.0)
        self._convolved = [_ConvolvedLayer(parts, layer, f"layers.{i}") for i, layer in enumerate(self.layers)]
        self._predecessors, self._successors = (
            backend.embedding(parts.checkpoint.take(f"candidate_selector.{name}_codebook", spec.vocab_size, rank))
            for name in ("predecessor", "successor")
        )
        matrix = parts.loader.matrix({"candidate_selector.hidden_projection": rank}, parts.loader.config.hidden_size)
        self._selector = backend.compile(lambda ops, x: [ops.linear(x, matrix)])
        self._final_norm = backend.compile(lambda ops, x: [ops.norm(x, self.norm)])

    def fill(self, embeddings: torch.Tensor, layout: Layout) -> torch.Tensor:
        x = embeddings * self._input_scale
        for layer in self._convolved:
            x = layer(x, layout)
        return self._final_norm(x)[0]

    def correct(self, rows: Uncorrected) -> Corrected:
        scores, candidates = rows.logits.topk(self._candidates)
        scores = scores * self._output_scale
        if self._cap:
            scores = self._cap * torch.tanh(scores / self._cap)
        queries = self._predecessors(rows.previous) * self._selector(rows.states)[0]
        keys = self._successors(candidates.flatten().tolist()).unflatten(0, candidates.shape)
        scores += (keys @ queries[:, :, None])[:, :, 0]
        return Corrected(torch.full_like(rows.logits, -torch.inf).scatter_(1, candidates, scores), rows.memory)


class DFlash2Head(DFlashHead):
    name = "dflash2"
    title = "DFlash 2"
    network = DFlash2
    drafter = CorrectedDrafter

    def claims_config(self, config: Settings) -> bool:
        return "selector_rank" in self.flat_options(config)

    def claims_tensors(self, config: Settings, tensors: Collection[str]) -> bool:
        return holds(tensors, "candidate_selector.") or self.claims_config(config)

    def read_speculators(self, spec: HeadSpec, config: Settings) -> None:
        super().read_speculators(spec, config)
        spec.window_sees_block = True

    def describe_options(self, spec: HeadSpec) -> list[str]:
        return [f"{spec.options.size('selector_top_k', 16)} candidates for each slot"]
