"""DFlash: a block of masks, filled in one pass, over keys and values made straight from the target's states."""

from collections.abc import Mapping, Sequence

import torch

from draft_service.checkpoints.spec import HeadSpec
from draft_service.drafters.base.features import FeatureDrafting
from draft_service.drafters.base.head_parts import HeadParts
from draft_service.drafters.base.method import (
    HeadMethod,
    read_mask_token,
)
from draft_service.drafters.base.neural import Forecast, NeuralDrafter, forecasts
from draftwire.engine.models.layers.layer import Layer
from draftwire.engine.models.layers.layout import Layout
from draftwire.engine.models.layers.ops import Mask, Ops, Rows
from draftwire.engine.runner import Segment
from draftwire.engine.scheduler import Job, run_whole
from draftwire.engine.weights.settings import Settings
from draftwire.proposal import Budget
from draftwire.sampling import Opening
from draftwire.tree import TokenTree


class DFlash:
    def __init__(self, parts: HeadParts) -> None:
        loader, spec = parts.loader, parts.spec
        self.cache_shape = parts.cache_shape
        self.masks = [parts.mask_token] * (spec.block_size - 1)
        # A slot predicts its own token, so the first, which is known, predicts nothing; unless each predicts the next.
        self.predictions = spec.block_size if spec.sample_from_anchor else spec.block_size - 1
        self.logits = parts.output_head(loader.norm("norm"))
        self._aux_pieces = parts.aux_pieces
        self._embed = parts.embedding()
        fc, norm = (
            loader.matrix({"fc": loader.config.hidden_size}, spec.aux_count * spec.width),
            loader.norm("hidden_norm"),
        )
        self._layers = [
            Layer(
                loader,
                f"layers.{i}",
                i,
                mask=Mask.BLOCK_CAUSAL if window and not spec.window_sees_block else Mask.BLOCK_FULL,
            )
            for i, window in enumerate(loader.config.windows)
        ]
        self._fuse = parts.backend.compile(lambda ops, x: [ops.norm(ops.linear(x, fc), norm)])
        self._inject = parts.backend.compile(self.inject)
        self._block = parts.backend.compile(self.run)

    def inject(self, ops: Ops[Rows], context: Rows) -> list[Rows]:
        for layer in self._layers:
            layer.inject(ops, context)
        return [context]

    def run(self, ops: Ops[Rows], x: Rows) -> list[Rows]:
        for layer in self._layers:
            x = layer(ops, x)
        return [x]

    def project(self, states: torch.Tensor) -> torch.Tensor:
        return self._fuse(torch.cat(list(self._aux_pieces(states)), dim=1))[0]

    def forward(
        self, tokens: Sequence[int], features: torch.Tensor | None, layout: Layout, taps: tuple[int, ...]
    ) -> tuple[torch.Tensor, Mapping[int, torch.Tensor]]:
        if features is None:
            return self._block(self._embed(tokens), layout=layout)[0], {}
        return self._inject(features, layout=layout)[0], {}


class DFlashDrafting(FeatureDrafting):
    shift = 0

    def __init__(self, drafter: NeuralDrafter, opening: Opening, vocab_size: int, head: DFlash) -> None:
        super().__init__(drafter, opening, vocab_size, head)
        self._head = head

    def slots(self, budget: Budget) -> int:
        return len(self.tokens) + len(self._head.masks)

    def catch_up(self, budget: Budget) -> Job[Forecast | None]:
        if backlog := self.take_backlog(budget):
            yield from run_whole(backlog)
        if not budget or not self.caught_up or self.slots(budget) > self.runner.total_slots:
            return None
        # The whole block runs however few tokens are wanted, because its slots see each other.
        block = TokenTree.chain([*self.known(self.tokens[-1:]), *self._head.masks])
        draw = self.draw_by_depth(self._head.predictions)
        self.by_depth = forecasts(
            (yield Segment(self.sequence, branch=block, outputs=self._head.predictions, draw=draw))
        )
        return self.by_depth[0]


class DFlashHead(HeadMethod):
    name = "dflash"
    title = "DFlash"
    network = DFlash
    drafting = DFlashDrafting
    flat_section = "dflash_config"
    runs_without_features = True  # its block of masks

    def claims_config(self, config: Settings) -> bool:
        return "dflash_config" in config

    def read_flat(self, spec: HeadSpec, options: Settings, nested: Settings) -> None:
        spec.aux_layers = tuple(k + 1 for k in options.ids("target_layer_ids"))
        spec.aux_count, spec.window_sees_block = len(spec.aux_layers) or 3, True

    def read_fields(self, spec: HeadSpec, config: Settings) -> None:
        spec.block_size = config.size("block_size", 8)
        spec.sample_from_anchor = config.get("sample_from_anchor", bool, False)
        spec.window_sees_block = config.get("sliding_window_non_causal", bool, spec.window_sees_block)
        if not 2 <= spec.block_size <= 256:
            raise config.error("block_size", f"must be from 2 to 256, not {spec.block_size}")
        read_mask_token(spec, config)
