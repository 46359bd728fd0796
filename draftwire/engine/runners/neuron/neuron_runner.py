"""The runner over a model that NxD Inference has compiled. Experimental: it has never run on Neuron hardware.

The model has two kinds of call. A *prefill* fills one slot from its start, and gives the last token's logits. A *step*
adds a fixed number of tokens to any of the slots. It writes them at their positions and reads what its mask says is
cached, so a rollback is no more than a smaller number in the next step.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from draftwire.engine.runner import NO_LOGITS, Capabilities, Output, Segment
from draftwire.engine.runners.neuron.plan import Plan
from draftwire.engine.runners.unpaged import UnpagedRunner
from draftwire.hidden_states import FINAL_NORM

log = logging.getLogger(__name__)

_CATCH_UP_STEPS = 8  # a longer backlog is quicker to prefill again from the start


@dataclass
class _Feed:
    """One segment on its way through the model."""

    segment: Segment
    slot: int
    tokens: list[int]  # the whole sequence, the segment's included
    cached: int
    logits: list[torch.Tensor] = field(default_factory=list)  # [rows, vocabulary] each, for the newest rows
    states: list[torch.Tensor] = field(default_factory=list)  # [rows, taps, width] each


class NeuronRunner(UnpagedRunner):
    def __init__(self, model: Any, plan: Plan, vocab_size: int, hidden_size: int) -> None:
        capabilities = Capabilities(
            trees=False,
            chunked_prefill=False,
            prefix_reuse=False,
            max_nodes=plan.width - 1,
            sequence_slots=plan.longest,
        )
        super().__init__(capabilities, plan.slots * plan.longest)
        self._model = model
        self._plan = plan
        self._vocab_size = vocab_size
        self._hidden_size = hidden_size
        self._slots: dict[int, int] = {}  # by sequence
        self._missed_taps: set[tuple[int, ...]] = set()

    def can_reserve(self, sequence: int, slots: int) -> bool:
        return slots <= self._plan.longest and super().can_reserve(sequence, self._plan.longest)

    def reserve(self, sequence: int, slots: int) -> None:
        if sequence not in self._slots:
            self._slots[sequence] = min(set(range(self._plan.slots)) - set(self._slots.values()))
            super().reserve(sequence, self._plan.longest)

    def release(self, sequence: int) -> None:
        super().release(sequence)
        self._slots.pop(sequence, None)

    @torch.no_grad()
    def run(self, segments: Sequence[Segment]) -> list[Output]:
        feeds = []
        for segment in segments:
            held = self._extend(segment)
            tokens = [*held.trunk, *held.branch.tokens]
            feeds.append(feed := _Feed(segment, self._slots[segment.sequence], tokens, len(tokens) - segment.rows))
            up_to_first_output = len(tokens) - max(segment.outputs - 1, 0)
            if not feed.cached or up_to_first_output - feed.cached > _CATCH_UP_STEPS * self._plan.width:
                self._prefill(feed, up_to_first_output)
        while unfinished := [feed for feed in feeds if feed.cached < len(feed.tokens)]:
            # Row i of a full batch goes to slot i, whatever seq_ids says.
            self._step(sorted(unfinished, key=lambda feed: feed.slot))
        return [self._output(feed) for feed in feeds]

    def _prefill(self, feed: _Feed, length: int) -> None:
        def call(tokens: list[int], positions: Sequence[int]) -> tuple[torch.Tensor, torch.Tensor]:
            logits, states = self._call([feed.slot], [tokens], [positions], torch.ones(1, len(tokens)), 1)
            return logits[0], states[0, feed.cached : length]

        if length > 1:
            logits, states = call(feed.tokens[:length], range(length))
        else:
            # The logits are those of the highest position, and padding has position 1. A first token sees only
            # itself, so its position changes its key and not its logits: one call gives each.
            logits, _ = call(feed.tokens[:1] * 2, (2, 0))
            _, states = call(feed.tokens[:1] * 2, (0, 1))
        feed.logits.append(logits)
        feed.states.append(states)
        feed.cached = length

    def _step(self, feeds: Sequence[_Feed]) -> None:
        width = self._plan.width
        pieces = [feed.tokens[feed.cached : feed.cached + width] for feed in feeds]
        cached = torch.tensor([[feed.cached] for feed in feeds])
        logits, states = self._call(
            [feed.slot for feed in feeds],
            [piece + [0] * (width - len(piece)) for piece in pieces],
            [range(feed.cached, feed.cached + width) for feed in feeds],
            torch.arange(int(cached.max())) < cached,  # the cached tokens alone, unlike a transformers mask
            width,
        )
        for row, (feed, piece) in enumerate(zip(feeds, pieces, strict=True)):
            feed.logits.append(logits[row, : len(piece)])
            feed.states.append(states[row, : len(piece)])
            feed.cached += len(piece)

    def _call(
        self,
        slots: list[int],
        tokens: list[list[int]],
        positions: Sequence[Sequence[int]],
        mask: torch.Tensor,
        logit_rows: int,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """[batch, logit_rows, vocabulary] logits, and [batch, positions with padding, taps, width] states."""
        batch, taps = len(slots), len(self._plan.taps)
        packed = self._model(
            input_ids=torch.tensor(tokens),
            position_ids=torch.tensor([list(row) for row in positions]),
            attention_mask=mask.long(),
            seq_ids=torch.tensor(slots),
            sampling_params=torch.ones(batch, 3),  # unused, but the default has the wrong shape for a prefill
        ).logits
        logits, states = packed.tensor_split([logit_rows * self._vocab_size], dim=1)
        shape = batch, -1 if taps else 0, taps, self._hidden_size
        return logits.reshape(batch, logit_rows, -1), states.reshape(shape)

    def _output(self, feed: _Feed) -> Output:
        segment, compiled = feed.segment, self._plan.taps
        logits = torch.cat(feed.logits)[-segment.outputs :].numpy() if segment.outputs else NO_LOGITS
        states, taps = torch.cat(feed.states), None
        if not set(segment.taps) <= set(compiled):
            self._warn_of(segment.taps)
        elif segment.taps:
            taps = states[:, [compiled.index(tap) for tap in segment.taps]]
        final = states[segment.rows - segment.outputs :, -1] if compiled else torch.empty(segment.outputs, 0)
        return Output(segment.rows, logits, final, taps)

    def _warn_of(self, taps: tuple[int, ...]) -> None:
        """Failing the round would let a drafter stop the text, so it only goes without its states."""
        if taps not in self._missed_taps:
            self._missed_taps.add(taps)
            layers = ",".join(str(tap) for tap in taps if tap != FINAL_NORM)
            log.warning("the drafter cannot draft until this target is started with --neuron-aux-layers %s", layers)
