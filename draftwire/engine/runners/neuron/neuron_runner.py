"""The runner over a model that NxD Inference has compiled. Experimental: it has never run on Neuron hardware.

The model has two kinds of call. A *prefill* fills one line of the cache from its start, and gives the last token's
logits. A *step* adds a fixed number of rows to any of the lines. It reads only what its mask says is cached, so a
rollback is no more than another mask in the next step.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from draftwire.engine.backends.compiled_taps import CompiledTaps
from draftwire.engine.runner import Capabilities, Output, Segment
from draftwire.engine.runners.neuron.cache_line import CacheLine
from draftwire.engine.runners.neuron.plan import Plan
from draftwire.engine.runners.unpaged import Held, UnpagedRunner, joined

_CATCH_UP_STEPS = 8  # a longer backlog is quicker to prefill again from the start


@dataclass(frozen=True)
class Result:
    """What a call gives for one sequence."""

    logits: torch.Tensor  # [rows, vocabulary]; of a prefill, only the last token's
    states: torch.Tensor  # [rows with padding, taps, width]
    drafted: Sequence[int] = ()  # the chain of a fused head, whose logits follow those of the call's one row


@dataclass
class Feed:
    """One segment on its way through the model."""

    segment: Segment
    held: Held
    line: CacheLine
    logits: torch.Tensor  # [outputs, vocabulary]
    states: torch.Tensor  # [rows, taps, width]
    last_step: Result | None = None

    def keep_logits(self, rows: Sequence[int], logits: torch.Tensor) -> None:
        """`rows` are counted from the start of the sequence."""
        first = len(self.held) - self.segment.outputs
        for row, values in zip(rows, logits, strict=False):
            if row >= first:
                self.logits[row - first] = values

    def keep_states(self, rows: Sequence[int], states: torch.Tensor) -> None:
        first = len(self.held) - self.segment.rows
        self.states[[row - first for row in rows]] = states[: len(rows)]


class NeuronRunner(UnpagedRunner):
    def __init__(self, model: Any, plan: Plan, vocab_size: int, hidden_size: int) -> None:
        self._model = model
        self._plan = plan
        self._vocab_size = vocab_size
        self._hidden_size = hidden_size
        self._taps = CompiledTaps(plan.taps)
        self._lines: dict[int, CacheLine] = {}  # by sequence
        capabilities = Capabilities(
            trees=plan.trees,
            chunked_prefill=False,
            prefix_reuse=False,
            max_nodes=self._step_rows - 1,
            sequence_slots=plan.longest,
            fixed_shapes=True,
        )
        super().__init__(capabilities, plan.slots * plan.longest)

    @property
    def _step_rows(self) -> int:
        return self._plan.width

    def can_reserve(self, sequence: int, slots: int) -> bool:
        return slots <= self._plan.longest and super().can_reserve(sequence, self._plan.longest)

    def reserve(self, sequence: int, slots: int) -> None:
        if sequence not in self._lines:
            free = set(range(self._plan.slots)) - {line.number for line in self._lines.values()}
            self._lines[sequence] = CacheLine(min(free), self._plan.longest)
            super().reserve(sequence, self._plan.longest)

    def _move_to_trunk(self, sequence: int, path: Sequence[int]) -> None:
        if sequence in self._lines:
            self._lines[sequence].commit(path)

    def release(self, sequence: int) -> None:
        super().release(sequence)
        self._lines.pop(sequence, None)

    @torch.no_grad()
    def run(self, batch: Sequence[Segment]) -> Output:
        feeds = [self._start(segment) for segment in batch]
        # Row i of a full batch goes to line i, whatever seq_ids says.
        unfinished = sorted(feeds, key=lambda feed: feed.line.number)
        while unfinished := [feed for feed in unfinished if feed.line.lacks_some_of(feed.held)]:
            self._step(unfinished)
        return joined([self._output(feed) for feed in feeds])

    def _start(self, segment: Segment) -> Feed:
        held = self._extend(segment)
        logits = torch.empty(segment.outputs, self._vocab_size)
        states = torch.empty(segment.rows, len(self._plan.taps), self._hidden_size)
        feed = Feed(segment, held, self._lines[segment.sequence], logits, states)
        up_to_first_output = min(len(held.trunk), len(held) - segment.outputs + 1)
        if not feed.line.cached or up_to_first_output - feed.line.cached > _CATCH_UP_STEPS * self._step_rows:
            self._prefill(feed, up_to_first_output)
        return feed

    def _prefill(self, feed: Feed, length: int) -> None:
        def call(tokens: list[int], positions: Sequence[int], mask: list[int]) -> Result:
            return self._call([feed.line.number], [tokens], [positions], torch.tensor([mask]), prefill=True)[0]

        tokens, cached = feed.held.trunk[:length], feed.line.cached
        if length > 1:
            for_logits = for_cache = call(tokens, range(length), [1] * length)
        else:
            # The logits are those of the highest position, and padding has position 1. A first token sees only
            # itself, so its position changes its key and not its logits: one call gives each. A fused head's state
            # goes with the logits, to the position that the mask adds up to.
            for_logits = call(tokens * 2, (2, 0), [1, 0])
            for_cache = call(tokens * 2, (0, 1), [1, 1])
        feed.keep_logits([length - 1], for_logits.logits)
        feed.keep_states(range(cached, length), for_cache.states[cached:])
        feed.line.prefill(length)

    def _step(self, feeds: Sequence[Feed]) -> None:
        steps = [feed.line.next_step(feed.held, self._step_rows) for feed in feeds]
        tokens, positions = [], []
        for step in steps:
            # Padding goes on as a chain from the last row, so no row sees it.
            padding = range(1, 1 + self._step_rows - len(step.rows))
            tokens.append(step.tokens + [0] * len(padding))
            positions.append(step.positions + [step.positions[-1] + depth for depth in padding])
        # Of the cached tokens alone, unlike a transformers mask.
        mask = pad_sequence([torch.from_numpy(step.mask) for step in steps], batch_first=True)
        results = self._call([feed.line.number for feed in feeds], tokens, positions, mask, prefill=False)
        for feed, step, result in zip(feeds, steps, results, strict=True):
            feed.keep_logits(step.rows, result.logits)
            feed.keep_states(step.rows, result.states)
            feed.last_step = result

    def _call(
        self,
        lines: list[int],
        tokens: list[list[int]],
        positions: Sequence[Sequence[int]],
        mask: torch.Tensor,
        *,
        prefill: bool,
    ) -> list[Result]:
        reply = self._model(
            input_ids=torch.tensor(tokens),
            position_ids=torch.tensor([list(row) for row in positions]),
            attention_mask=mask,
            seq_ids=torch.tensor(lines),
            sampling_params=torch.ones(len(lines), 3),  # unused, but the default has the wrong shape for a prefill
        )
        return self._unpack(reply, prefill=prefill)

    def _unpack(self, reply: Any, *, prefill: bool) -> list[Result]:
        """As `traced.Tapped` packs them."""
        rows, taps = 1 if prefill else self._step_rows, len(self._plan.taps)
        shape = -1 if taps else self._plan.longest, taps, self._hidden_size
        parts = (packed.tensor_split([rows * self._vocab_size]) for packed in reply.logits)
        return [Result(logits.reshape(rows, -1), states.reshape(shape)) for logits, states in parts]

    def _output(self, feed: Feed) -> Output:
        segment, compiled = feed.segment, self._plan.taps
        granted = self._taps.granted(segment.taps)
        taps = {segment.sequence: feed.states[:, [compiled.index(tap) for tap in granted]]} if granted else {}
        final = feed.states[segment.rows - segment.outputs :, -1] if compiled else torch.empty(segment.outputs, 0)
        return Output(feed.logits, final, taps)
