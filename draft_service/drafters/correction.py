"""Drafting from a block that ran once, and whose logits a small network then corrects by the tokens on each path."""

from dataclasses import dataclass
from itertools import chain

import numpy as np
import torch

from draft_service.drafters.base.head_drafter import HeadSequence
from draft_service.drafters.dflash import DFlash, DFlashDrafter
from draft_service.tree.growth import TreeBuilder
from draftwire.engine.models.layers.ops import Ops, Rows
from draftwire.engine.sampling.draws import Guesses
from draftwire.packed_trees import Ints


@dataclass(frozen=True)
class Uncorrected:
    """A row for each node whose children are wanted."""

    depths: list[int]  # how many proposed tokens come before
    previous: list[int]  # the token before
    states: torch.Tensor  # [rows, width], of the block's slot
    logits: torch.Tensor  # [rows, vocabulary]
    memory: torch.Tensor  # [rows, memory_size]: what the parent's correction left, and zeros at the root


@dataclass(frozen=True)
class Corrected:
    logits: torch.Tensor
    memory: torch.Tensor
    confidences: torch.Tensor | None = None  # [rows]: that the best token is accepted, if those before it were


class CorrectedBlock(DFlash):
    memory_size = 1  # a program cannot take rows of no width

    def correct(self, rows: Uncorrected) -> Corrected:
        raise NotImplementedError


class CorrectedDrafter(DFlashDrafter):
    """A level of the tree costs one correction, and no pass."""

    head: CorrectedBlock

    def grow_from(self, builder: TreeBuilder, roots: Ints, sequences: list[HeadSequence]) -> None:
        block, predictions = self.run_blocks(sequences), self.head.predictions
        first_rows = builder.without_cache(roots, predictions)
        memories = block.states.new_zeros(0, self.head.memory_size)
        for nodes in chain([roots], self.levels(builder)):
            owners, depths = builder.nodes.owners[nodes], builder.nodes.depths[nodes]
            rows = (first_rows[owners] + depths).tolist()
            if nodes is roots:
                previous = [sequence.tokens[-1] for sequence in sequences]
                memory = memories.new_zeros(len(roots), self.head.memory_size)
            else:
                previous, memory = builder.nodes.tokens[nodes].tolist(), memories[builder.parent_runs(nodes)]
            corrected = self.head.correct(
                Uncorrected(depths.tolist(), self.known(previous), block.states[rows], block.logits[rows], memory)
            )
            memories = torch.cat([memories, corrected.memory])
            builder.add(nodes, _judged(self.guess(builder, nodes, corrected.logits), corrected.confidences))


def _judged(guesses: Guesses, confidences: torch.Tensor | None) -> Guesses:
    """The head's confidence stands for the best guess, and the others share what it leaves."""
    if confidences is None:
        return guesses
    best = confidences.double().cpu().numpy()[:, None]
    scale = (1 - best) / np.maximum(1 - guesses.confidences[:, :1], 1e-9)
    others = np.minimum(scale * guesses.confidences[:, 1:], best)
    return Guesses(guesses.tokens, np.concatenate([best, others], axis=1))


# What a recurrent correction is made of, in the operations that every back end has.


def tanh(ops: Ops[Rows], x: Rows) -> Rows:
    return ops.scale(x, 1.0, cap=1.0)


def thirds(ops: Ops[Rows], x: Rows, width: int) -> list[Rows]:
    return [ops.columns(x, start, start + width) for start in range(0, 3 * width, width)]


def interpolate(ops: Ops[Rows], old: Rows, new: Rows, keep: Rows) -> Rows:
    """sigmoid(keep) of `old`, and the rest of `new`."""
    return ops.add(new, ops.gate(ops.add(old, new, -1.0), keep, "sigmoid"))
