"""DFlash: a block of masks, filled in one pass, over keys and values made straight from the target's states."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch

from draft_service.drafters.base.head_drafter import HeadDrafter, HeadSequence
from draft_service.drafters.base.head_parts import HeadParts
from draft_service.drafters.base.method import HeadMethod, read_mask_token, refuse_latent_attention
from draft_service.drafters.base.spec import HeadSpec
from draft_service.tree.growth import TreeBuilder
from draftwire.engine.models.layers.cache.layout import Layout
from draftwire.engine.models.layers.layer import Layer
from draftwire.engine.models.layers.ops import Mask, Ops, Rows
from draftwire.engine.runner import Output, Segment
from draftwire.engine.weights.settings import Settings
from draftwire.packed_trees import Ints
from draftwire.proposal import Budget
from draftwire.tree import TokenTree


class DFlash:
    def __init__(self, parts: HeadParts) -> None:
        loader, spec = parts.loader, parts.spec
        self.cache = loader.cache
        self.masks = [parts.mask_token] * (spec.block_size - 1)
        # A slot predicts its own token, so the first, which is known, predicts nothing; unless each predicts the next.
        self.predictions = spec.block_size if spec.sample_from_anchor else spec.block_size - 1
        self.logits = parts.output_head(None)
        self.embed = parts.embedding()
        self.norm = loader.norm("norm")
        self.layers = [
            Layer(
                loader,
                f"layers.{i}",
                i,
                mask=Mask.BLOCK_CAUSAL if window and not spec.window_sees_block else Mask.BLOCK_FULL,
            )
            for i, window in enumerate(loader.config.windows)
        ]
        self._aux_pieces = parts.aux_pieces
        fc = loader.matrix({"fc": loader.config.hidden_size}, spec.aux_count * spec.width)
        context_norm = loader.norm("hidden_norm")
        self._fuse = parts.backend.compile(lambda ops, x: [ops.norm(ops.linear(x, fc), context_norm)])
        self._inject = parts.backend.compile(self.inject)
        self._block = parts.backend.compile(self.run)

    def inject(self, ops: Ops[Rows], context: Rows) -> list[Rows]:
        for layer in self.layers:
            layer.inject(ops, context)
        return [context]

    def run(self, ops: Ops[Rows], x: Rows) -> list[Rows]:
        for layer in self.layers:
            x = layer(ops, x)
        return [ops.norm(x, self.norm)]

    def fill(self, embeddings: torch.Tensor, layout: Layout) -> torch.Tensor:
        """From whole blocks' [rows, width] embeddings to their states."""
        return self._block(embeddings, layout=layout)[0]

    def project(self, states: torch.Tensor) -> torch.Tensor:
        return self._fuse(torch.cat(list(self._aux_pieces(states)), dim=1))[0]

    def forward(
        self, tokens: Sequence[int], features: torch.Tensor | None, layout: Layout, taps: tuple[int, ...]
    ) -> tuple[torch.Tensor, Mapping[int, torch.Tensor]]:
        if features is None:
            return self.fill(self.embed(tokens), layout), {}
        return self._inject(features, layout=layout)[0], {}


class DFlashDrafter(HeadDrafter):
    shift = 0
    head: DFlash

    def branch_slots(self, budget: Budget) -> int:
        return len(self.head.masks)

    def first_rows(self, budget: Budget) -> int:
        return 1 + len(self.head.masks)

    def is_up_to_date(self, sequence: HeadSequence) -> bool:
        has_room = len(sequence.tokens) + len(self.head.masks) <= sequence.reserved
        return has_room and super().is_up_to_date(sequence)

    def grow_from(self, builder: TreeBuilder, roots: Ints, sequences: list[HeadSequence]) -> None:
        self.grow_by_depth(builder, roots, self.run_blocks(sequences).logits)

    def run_blocks(self, sequences: Sequence[HeadSequence]) -> Output:
        """A whole block runs however few tokens are wanted, because its slots see each other."""
        self.scheduler.run(self.whole_backlog(sequences))
        batch = []
        for sequence in sequences:
            block = TokenTree.chain([*self.known(sequence.tokens[-1:]), *self.head.masks])
            batch.append(Segment(sequence.number, branch=block, outputs=self.head.predictions))
        return self.scheduler.run(batch)


class DFlashHead(HeadMethod):
    name = "dflash"
    title = "DFlash"
    network: ClassVar[Any] = DFlash
    drafter: ClassVar[Any] = DFlashDrafter
    renames: ClassVar[Mapping[str, str]] = {**HeadMethod.renames, r"^logit_head\.": ""}
    flat_section = "dflash_config"
    runs_without_features = True  # its block of masks
    has_masks = True

    def claims_config(self, config: Settings) -> bool:
        return "dflash_config" in config or "target_layer_ids" in config

    def flat_options(self, config: Settings) -> Settings:
        """DeepSpec has them at the top, and the others nested."""
        return config.updated(config.section(self.flat_section).values)

    def read_flat(self, spec: HeadSpec, options: Settings, nested: Settings) -> None:
        projector = options.get("projector_type", str, self.name)
        if projector != self.name:
            raise options.error("projector_type", f"'{projector}' is not supported in a {self.title} head")
        spec.format = spec.format if self.flat_section in options else "DeepSpec"
        spec.aux_layers = tuple(k + 1 for k in options.ids("target_layer_ids"))
        spec.aux_count, spec.window_sees_block = len(spec.aux_layers) or 3, True

    def read_fields(self, spec: HeadSpec, config: Settings) -> None:
        refuse_latent_attention(spec.layer)
        spec.block_size = config.size("block_size", 8)
        spec.sample_from_anchor = config.get("sample_from_anchor", bool, self.is_shifted(spec, config))
        spec.window_sees_block = config.get("sliding_window_non_causal", bool, spec.window_sees_block)
        if not 2 <= spec.block_size <= 256:
            raise config.error("block_size", f"must be from 2 to 256, not {spec.block_size}")
        read_mask_token(spec, config)

    def is_shifted(self, spec: HeadSpec, config: Settings) -> bool:
        """Whether each slot predicts the token after its own, when `sample_from_anchor` does not say."""
        return spec.format == "DeepSpec"
