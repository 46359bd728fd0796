"""What the drafters that run a network share: an engine that batches their sequences, and the growing of a tree."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeVar

import numpy as np

from draft_service.tree.agreement import AgreementWatch
from draft_service.tree.blend import Blend, Rival
from draft_service.tree.calibration import Calibration
from draft_service.tree.growth import Growth, Guesses, Node
from draft_service.tree.repeats import Repeats
from draftwire.engine.engine import Engine
from draftwire.engine.health import Watchdog
from draftwire.engine.runner import Draw, Logits, Output, Runner
from draftwire.engine.sampling.sampler import UNKNOWN, Sampler
from draftwire.engine.scheduler import Job
from draftwire.hidden_states import HiddenStates
from draftwire.info import DraftInfo, Load
from draftwire.limits import MAX_TREE_NODES
from draftwire.proposal import Ahead, Budget, Proposal
from draftwire.sampling import Opening
from draftwire.tree import ROOT, Path, TokenTree

T = TypeVar("T")
Forecast = Logits | Guesses  # of one token: its logits, or the guesses that a device has already made from them

# Without a budget, a backlog shorter than this waits for the next proposal's pass rather than take one of its own.
CATCH_UP_ROWS = 16
MAX_BRANCH_ROWS = 2 * MAX_TREE_NODES
_LEAST_GUESSES = 4  # from a device, since a second proposal from the same place may be allowed more children


def forecasts(output: Output) -> list[Forecast]:
    return list(output.logits if output.guesses is None else output.guesses)


class NeuralDrafter:
    def __init__(
        self, info: DraftInfo, engine: Engine, start: Callable[..., "NeuralDrafting"], pass_timeout: float | None = None
    ) -> None:
        self.info = info
        self.engine = engine
        self.watchdog = Watchdog(engine, pass_timeout)
        self.calibration = Calibration()
        self.match_calibration = Calibration()  # for suffix matches that no model has seen
        self.blend = Blend()
        self.agreement = AgreementWatch(info.model.name, is_head=bool(info.hidden_state_indices.taps))
        self._start = start

    def open(self, opening: Opening, vocab_size: int) -> "NeuralDrafting":
        return self._start(self, opening, vocab_size)

    def load(self) -> Load:
        return self.engine.load()

    def close(self) -> None:
        self.engine.close()


class NeuralDrafting:
    """One sequence. A method supplies `catch_up`, and `extend` unless it guesses every depth at once."""

    def __init__(self, drafter: NeuralDrafter, opening: Opening, vocab_size: int) -> None:
        self.drafter = drafter
        self.runner: Runner = drafter.engine.runner
        self.sequence = drafter.engine.open()
        self.sampler = Sampler(opening)
        self.tokens = self.sampler.tokens
        self.repeats = Repeats(self.tokens, opening=opening)
        self.salt = opening.salt
        self.length: Callable[[], int] | None = None  # in a draft model's own tokens; LongRoPE picks its factors by it
        self.rows: dict[Path, int] = {}  # of the paths that this job has put in the runner's branch
        self.logits: dict[Path, Forecast] = {}  # of the token after each path that this job has run
        self.by_depth: Sequence[Forecast] = ()  # from a method that guesses whatever the tokens in between
        self.prepared: Sequence[Growth] = ()  # from the outcomes that were expected
        self.children = 1  # the most guesses that this job will want after any path
        self._vocab_size = vocab_size
        self._reserved = 0
        self._growth: Growth | None = None  # from the last committed token
        self._rivals: dict[Path, Rival] = {}

    def receive(self, states: Sequence[HiddenStates]) -> None:
        """Keep the target's hidden states for the next `catch_up`."""

    def reusable_prefix(self) -> Sequence[int]:
        """The tokens of the slots that may come from the prefix cache."""
        return ()

    def slots(self, budget: Budget) -> int:
        """The cache that a job may need: the trunk, and every node that it may run."""
        return len(self.tokens) + min(budget.max_nodes * min(budget.max_children, budget.max_depth), MAX_BRANCH_ROWS)

    def catch_up(self, budget: Budget) -> Job[Forecast | None]:
        """Bring the cache up to the committed tokens. With a budget, return the next token's forecast, if it can."""
        raise NotImplementedError

    def extend(self, nodes: Sequence[Node]) -> Job[Sequence[Forecast]]:
        """For each node, the forecast of the token after it; or none, when the drafter has no more."""
        yield from ()
        return []

    async def advance(self, tokens: Sequence[int], states: Sequence[HiddenStates], budget: Budget) -> Proposal:
        for token in tokens:
            self.sampler.commit(token)
        if len(self.tokens) >= self.drafter.info.model.max_model_len:
            return Proposal()
        await self.repeats.catch_up()
        self.receive(states)
        if not self.runner.capabilities.trees:
            budget = replace(budget, max_children=1)
        return await self.run(self._propose(tuple(tokens), budget), self.slots(budget))

    async def prepare(self, ahead: Ahead) -> Mapping[Path, Proposal]:
        """A head has nothing to go on until the target has finished."""
        return {}

    def close(self) -> None:
        self.drafter.engine.release(self.sequence)

    async def run(self, job: Job[T], slots: int) -> T:
        self._reserved = min(slots, self.runner.capabilities.sequence_slots or self.runner.total_slots)
        try:
            return await self.drafter.engine.run(
                self.sequence, job, self._reserved, self.reusable_prefix, self.salt, length=self.length
            )
        finally:
            self.rows, self.logits = {}, {}

    def known(self, tokens: Sequence[int]) -> list[int]:
        """The tokens, with a stand-in for any id that only the target's padded vocabulary has."""
        size = self.drafter.info.model.vocab_size
        return [token if token < size else 0 for token in tokens]

    def as_branch(self, paths: Sequence[Path]) -> TokenTree | None:
        """The paths' last tokens as the next rows of the runner's branch, unless the cache has no room for them."""
        if len(self.tokens) + len(self.rows) + len(paths) > self._reserved:
            return None
        self.rows.update({path: row for row, path in enumerate(paths, len(self.rows))})
        parents = tuple(self.rows[path[:-1]] if len(path) > 1 else ROOT for path in paths)
        return TokenTree(tuple(self.known([path[-1] for path in paths])), parents)

    def draw(self, paths: Sequence[Path]) -> Draw | None:
        """For a segment with an output after each path, so that a runner that can will guess on its device."""
        if not self.runner.capabilities.full_sampling:
            return None
        return replace(self.sampler.draw(paths), guesses=max(self.children, _LEAST_GUESSES))

    def draw_by_depth(self, depths: int) -> Draw | None:
        return self.draw([(UNKNOWN,) * depth for depth in range(depths)])

    def guess(self, count: int, matches: bool, path: Path) -> Guesses | None:
        """What may follow a path, if it has been run."""
        forecast = self.by_depth[len(path)] if len(path) < len(self.by_depth) else self.logits.get(path)
        if forecast is None:
            return None
        guesses = self.judged(self._best(forecast, path, count), path)
        if matches and (copied := self.repeats.guesses(path)):
            rival = self._rivals[path] = Rival.of(copied[0], guesses)
            return self.drafter.blend.mix(guesses, rival)
        return guesses

    def judged(self, guesses: Guesses, path: Path) -> Guesses:
        """For a head that estimates its own acceptance."""
        return guesses

    def grow(self, growths: Sequence[Growth], budget: Budget, deadline: float = float("inf")) -> Job[int]:
        """Grow the trees together, and return the number of steps. `deadline` is a `time.monotonic()`."""
        guess, steps, stepped_at = partial(self.guess, budget.max_children, budget.suffix_matches), 0, time.monotonic()
        while True:
            for growth in growths:
                growth.exhaust(guess, self.drafter.calibration)
            nodes, now = [node for growth in growths for node in growth.worth_a_step()], time.monotonic()
            out_of_time = steps and now + (now - stepped_at) > deadline
            if not nodes or out_of_time or not len(logits := (yield from self.extend(nodes))):
                break
            self.logits.update(zip((node.path for node in nodes), logits, strict=True))
            steps, stepped_at = steps + 1, now
        if budget.suffix_matches:  # a copied span goes on where the model has stopped
            for growth in growths:
                growth.exhaust(self.repeats.guesses, self.drafter.match_calibration)
        return steps

    def _propose(self, committed: Path, budget: Budget) -> Job[Proposal]:
        if committed:
            self._learn(committed)
        self.children = budget.max_children
        root = yield from self.catch_up(budget)
        if root is None or not budget:
            return Proposal()
        self.logits[()] = root
        growth = self._growth = Growth(budget, self.sampler.opening.stop_token_ids)
        return growth.proposal(1 + (yield from self.grow([growth], budget)))

    def _learn(self, committed: Path) -> None:
        if self._growth:
            self._growth.learn(committed)
            self.drafter.agreement.observe(self._growth.first_guess == committed[0])
        for path, rival in self._rivals.items():
            if len(path) < len(committed) and path == committed[: len(path)]:
                self.drafter.blend.observe(rival, committed[len(path)])
        self._growth = next((growth for growth in self.prepared if growth.assumed == committed), None)
        self.prepared, self._rivals = (), {}

    def _best(self, forecast: Forecast, path: Path, count: int) -> Guesses:
        if isinstance(forecast, np.ndarray):
            return self.sampler.guess(self._fitted(forecast), path, count)
        return [(token, confidence) for token, confidence in forecast if token < self._vocab_size][:count]

    def _fitted(self, logits: Logits) -> Logits:
        """One logit for each of the target's ids, since either vocabulary may be padded."""
        missing = self._vocab_size - len(logits)
        return np.pad(logits, (0, missing), constant_values=-np.inf) if missing > 0 else logits[: self._vocab_size]
