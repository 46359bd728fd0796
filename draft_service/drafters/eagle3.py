"""EAGLE-3: as EAGLE, from the joined states of several of the target's layers, with an output head of its own."""

from collections.abc import Collection, Sequence
from functools import reduce
from typing import Any, ClassVar

import torch

from draft_service.drafters.base.head_parts import HeadParts
from draft_service.drafters.base.method import (
    HeadMethod,
    architecture,
    aux_layer_ids,
    holds,
)
from draft_service.drafters.base.spec import AUX_KEY, NORM_FLAGS, HeadSpec
from draft_service.drafters.eagle import EagleDrafter, FeatureNetwork
from draftwire.engine.models.layers.layer import Layer, optional_norm
from draftwire.engine.models.layers.ops import Ops, Rows
from draftwire.engine.weights.settings import Settings


class Eagle3(FeatureNetwork):
    def __init__(self, parts: HeadParts) -> None:
        loader, spec = parts.loader, parts.spec
        hidden, joined = loader.config.hidden_size, spec.aux_count * spec.width
        self.cache = loader.cache
        self._spec = spec
        self._aux_pieces = parts.aux_pieces
        self._norm = loader.norm("norm")
        self.logits = parts.output_head(None if spec.norm_output else self._norm)
        self._embed = parts.embedding()
        self._piece_norms = [
            loader.norm(f"fc_norm.{i}", spec.width) if spec.fc_norm else None for i in range(spec.aux_count)
        ]
        self._joined_norm = loader.norm("input_norm", joined) if spec.norm_before_fc else None
        self._fc = loader.matrix({"fc": hidden}, joined) if spec.aux_count else None
        self._feature_norm = loader.norm("layers.0.hidden_norm")
        self._layers = [Layer(loader, f"layers.{i}", i, inputs=hidden if i else 2 * hidden) for i in range(spec.layers)]
        self._fuse = parts.backend.compile(self.fuse)
        self._body = parts.backend.compile(self.run)

    def fuse(self, ops: Ops[Rows], *pieces: Rows) -> list[Rows]:
        """Only the target's states come this way. The head's own are already features."""
        normed = (optional_norm(ops, piece, norm) for piece, norm in zip(pieces, self._piece_norms, strict=True))
        return [ops.linear(optional_norm(ops, reduce(ops.concat, normed), self._joined_norm), self._fc)]

    def run(self, ops: Ops[Rows], embeddings: Rows, features: Rows) -> list[Rows]:
        first, *others = self._layers
        normed = ops.norm(features, self._feature_norm)
        both = ops.concat(optional_norm(ops, embeddings, first.input_norm), normed)
        x = first.after_norm(ops, both, normed if self._spec.norm_before_residual else features)
        for layer in others:
            x = layer(ops, x)
        return [ops.norm(x, self._norm) if self._spec.norm_output else x]

    def project(self, states: torch.Tensor) -> torch.Tensor:
        return self.project_pieces(self._aux_pieces(states))

    def project_pieces(self, pieces: Sequence[torch.Tensor]) -> torch.Tensor:
        return self._fuse(*pieces)[0] if self._fc else pieces[0]


class Eagle3Head(HeadMethod):
    name = "eagle3"
    title = "EAGLE-3"
    network = Eagle3
    drafter: ClassVar[Any] = EagleDrafter
    overrides = ("rope_theta", *NORM_FLAGS)

    def claims_config(self, config: Settings) -> bool:
        return "eagle3" in architecture(config).lower() or "draft_vocab_size" in config or "eagle_config" in config

    def claims_tensors(self, config: Settings, tensors: Collection[str]) -> bool:
        return holds(tensors, "layers.0.hidden_norm.weight") or holds(tensors, "midlayer.")

    def read_flat(self, spec: HeadSpec, options: Settings, nested: Settings) -> None:
        """We count a layer's input. SpecForge counts its output, and the others do not say which they count."""
        if not options.get("use_aux_hidden_state", bool, True):
            return
        ids = aux_layer_ids(options)
        if options.get("aux_ids_are_inputs", bool, False):  # as in a GGUF
            spec.aux_layers, spec.aux_count = tuple(ids), len(ids) or 3
            return
        certain = spec.format == "SpecForge" and AUX_KEY in nested
        shift = int(certain or ids[:1] == [1])
        spec.aux_layers, spec.aux_count = tuple(k + shift for k in ids), len(ids) or 3
        if ids and not certain:
            meaning = "outputs" if shift else "inputs"
            spec.notes.append(f"layer ids {ids} are taken to mean those layers' {meaning}; --aux-layers overrides that")

    def read_speculators(self, spec: HeadSpec, config: Settings) -> None:
        super().read_speculators(spec, config)
        if spec.method == "eagle3" and "norm_before_residual" not in config:
            spec.norm_before_residual = True
            spec.notes.append("norm_before_residual is not stated; it is taken to be true, as vLLM does")

    def read_fields(self, spec: HeadSpec, config: Settings) -> None:
        for name in NORM_FLAGS:
            setattr(spec, name, config.get(name, bool, getattr(spec, name)))
