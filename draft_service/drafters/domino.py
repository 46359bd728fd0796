"""Domino: DFlash's block, corrected by a GRU that has read the tokens before each slot."""

from collections.abc import Collection

import torch

from draft_service.drafters.base.head_parts import HeadParts
from draft_service.drafters.base.method import holds, matrix_shape
from draft_service.drafters.base.spec import HeadSpec
from draft_service.drafters.correction import (
    Corrected,
    CorrectedBlock,
    CorrectedDrafter,
    Uncorrected,
    interpolate,
    tanh,
    thirds,
)
from draft_service.drafters.dflash import DFlashHead
from draftwire.engine.models.layers.ops import Ops, Rows
from draftwire.engine.weights.settings import Settings


class Domino(CorrectedBlock):
    def __init__(self, parts: HeadParts) -> None:
        super().__init__(parts)
        loader, checkpoint, width = parts.loader, parts.checkpoint, parts.loader.config.hidden_size
        size = self.memory_size = matrix_shape(checkpoint, "prefix_gru.hh.weight")[1]
        inner = matrix_shape(checkpoint, "embed_proj.0.weight")[0]
        self._uncorrected = parts.spec.options.get("pure_draft_prefix_len", int, 0)
        self._from_token = loader.matrix({"prefix_gru.ih": 3 * size}, width)
        self._from_memory = loader.matrix({"prefix_gru.hh": 3 * size}, size)
        self._down = loader.matrix({"embed_proj.0": inner}, width + size)
        self._bias = parts.onto_vocabulary(checkpoint.take("embed_proj.2.weight", parts.spec.draft_vocab_size, inner))
        self._step = parts.backend.compile(self.step)

    def step(self, ops: Ops[Rows], state: Rows, embedding: Rows, memory: Rows) -> list[Rows]:
        """The vector that biases the logits, and the GRU's next state."""
        reset, keep, new = thirds(ops, ops.linear(embedding, self._from_token), self.memory_size)
        old_reset, old_keep, old = thirds(ops, ops.linear(memory, self._from_memory), self.memory_size)
        candidate = tanh(ops, ops.add(new, ops.gate(old, ops.add(reset, old_reset), "sigmoid")))
        memory = interpolate(ops, memory, candidate, ops.add(keep, old_keep))
        inner = ops.linear(ops.concat(state, memory), self._down)
        return [ops.gate(inner, inner, "sigmoid"), memory]

    def correct(self, rows: Uncorrected) -> Corrected:
        vector, memory = self._step(rows.states, self.embed(rows.previous), rows.memory)
        is_early = torch.tensor(rows.depths, device=rows.logits.device)[:, None] < self._uncorrected
        return Corrected(rows.logits.where(is_early, rows.logits + self._bias(vector)), memory)


class DominoHead(DFlashHead):
    name = "domino"
    title = "Domino"
    network = Domino
    drafter = CorrectedDrafter
    renames = {**DFlashHead.renames, r"^prefix_gru\.weight_(ih|hh)_l0$": r"prefix_gru.\1.weight"}  # noqa: RUF012
    in_speculators = False

    def claims_config(self, config: Settings) -> bool:
        return self.flat_options(config).get("projector_type", str, "") == self.name

    def claims_tensors(self, config: Settings, tensors: Collection[str]) -> bool:
        return holds(tensors, ("prefix_gru.", "logit_head.prefix_gru.")) or self.claims_config(config)

    def is_shifted(self, spec: HeadSpec, config: Settings) -> bool:
        return config.get("shift_label", bool, False)
