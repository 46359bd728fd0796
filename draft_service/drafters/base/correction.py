"""Drafting from a block that ran once, and whose logits a small network then corrects by the tokens on each path."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from draft_service.drafters.base.neural import NeuralDrafter
from draft_service.drafters.dflash import DFlash, DFlashDrafting
from draft_service.tree.growth import Guesses, Node
from draftwire.engine.runner import Logits, Output
from draftwire.engine.scheduler import Job
from draftwire.hidden_states import HiddenStates
from draftwire.proposal import Budget, Proposal
from draftwire.sampling import Opening
from draftwire.tree import Path


@dataclass(frozen=True)
class Uncorrected:
    """A row for each node whose children are wanted."""

    depths: list[int]  # how many proposed tokens come before
    previous: list[int]  # the token before
    states: torch.Tensor  # [rows, width], of the block's slot
    logits: torch.Tensor  # [rows, vocabulary], on the host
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


class CorrectedDrafting(DFlashDrafting):
    """A level of the tree costs one correction, and no pass."""

    _head: CorrectedBlock
    _block: Output

    def __init__(self, drafter: NeuralDrafter, opening: Opening, vocab_size: int, head: CorrectedBlock) -> None:
        super().__init__(drafter, opening, vocab_size, head)
        self._memories: dict[Path, torch.Tensor] = {}
        self._confidences: dict[Path, float] = {}

    async def advance(self, tokens: Sequence[int], states: Sequence[HiddenStates], budget: Budget) -> Proposal:
        """The planner prices a step as a pass, so to it the corrections are part of the block's one step."""
        proposal = await super().advance(tokens, states, replace(budget, min_step_gain=0.0))
        return replace(proposal, steps=min(proposal.steps, 1))

    def draw_by_depth(self, depths: int) -> None:
        """A correction needs whole logits, so no device guesses from the block."""

    def take_block(self, block: Output) -> Logits:
        self._block, self._memories, self._confidences = block, {}, {}
        return self._correct([()], block.states.new_zeros(1, self._head.memory_size))[0]

    def extend(self, nodes: Sequence[Node]) -> Job[Sequence[Logits]]:
        yield from ()
        paths = [node.path for node in nodes]
        if max(map(len, paths)) >= self._head.predictions:
            return []
        return self._correct(paths, torch.stack([self._memories[path[:-1]] for path in paths]))

    def judged(self, guesses: Guesses, path: Path) -> Guesses:
        """The head's confidence stands for the best guess, and the others share what it leaves."""
        if path not in self._confidences or not guesses:
            return guesses
        confidence, (best, own), *others = self._confidences[path], *guesses
        scale = (1 - confidence) / max(1 - own, 1e-9)
        return [(best, confidence), *((token, min(scale * each, confidence)) for token, each in others)]

    def _correct(self, paths: Sequence[Path], memory: torch.Tensor) -> list[Logits]:
        depths = [len(path) for path in paths]
        previous = self.known([(path or self.tokens)[-1] for path in paths])
        logits = torch.from_numpy(self._block.logits[depths])
        corrected = self._head.correct(Uncorrected(depths, previous, self._block.states[depths], logits, memory))
        self._memories.update(zip(paths, corrected.memory, strict=True))
        if corrected.confidences is not None:
            self._confidences.update(zip(paths, corrected.confidences.tolist(), strict=True))
        return list(corrected.logits.numpy())
