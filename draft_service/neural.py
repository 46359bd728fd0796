"""What the drafters that run a network share: an engine that batches their sequences, and the growing of a tree."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from draft_service.agreement import AgreementWatch
from draft_service.calibration import Calibration
from draft_service.growth import Growth, Node
from draftwire.engine.engine import Engine
from draftwire.engine.runner import Logits, Runner
from draftwire.engine.sampler import Sampler
from draftwire.engine.scheduler import Job
from draftwire.hidden_states import HiddenStates
from draftwire.info import DraftInfo, Load
from draftwire.limits import MAX_TREE_NODES
from draftwire.proposal import Budget, Proposal
from draftwire.sampling import Opening
from draftwire.tree import TokenTree

# Without a budget, a backlog shorter than this waits for the next proposal's pass rather than take one of its own.
CATCH_UP_ROWS = 16


def by_depth(logits: Sequence[Logits], nodes: Sequence[Node]) -> Job[Sequence[Logits]]:
    """`extend` for a drafter that guesses every depth at once, whatever the tokens in between."""
    yield from ()
    depth = len(nodes[0].path)
    return [logits[depth]] * len(nodes) if depth < len(logits) else []


class NeuralDrafter:
    def __init__(self, info: DraftInfo, engine: Engine, start: Callable[..., "NeuralDrafting"]) -> None:
        self.info = info
        self.engine = engine
        self.calibration = Calibration()
        self.agreement = AgreementWatch(info.model.name, is_head=bool(info.hidden_state_indices.taps))
        self._start = start

    def open(self, opening: Opening, vocab_size: int) -> "NeuralDrafting":
        return self._start(self, opening, vocab_size)

    def load(self) -> Load:
        return self.engine.load()

    def close(self) -> None:
        self.engine.close()


class NeuralDrafting:
    """One sequence. A method supplies `catch_up` and `extend`, which are jobs for the scheduler."""

    def __init__(self, drafter: NeuralDrafter, opening: Opening, vocab_size: int) -> None:
        self.drafter = drafter
        self.runner: Runner = drafter.engine.runner
        self.sequence = drafter.engine.open()
        self.sampler = Sampler(opening)
        self.tokens = self.sampler.tokens
        self.salt = 0
        self._vocab_size = vocab_size
        self._reserved = 0
        self._growth: Growth | None = None

    def receive(self, states: Sequence[HiddenStates]) -> None:
        """Keep the target's hidden states for the next `catch_up`."""

    def reusable_prefix(self) -> Sequence[int]:
        """The tokens of the slots that may come from the prefix cache."""
        return ()

    def slots(self, budget: Budget) -> int:
        """The cache that a job may need: the trunk, and every node that it may run."""
        return len(self.tokens) + min(budget.max_nodes * min(budget.max_children, budget.max_depth), 2 * MAX_TREE_NODES)

    def catch_up(self, budget: Budget) -> Job[Logits | None]:
        """Bring the cache up to the committed tokens. With a budget, return the next token's logits, if it can."""
        raise NotImplementedError

    def extend(self, nodes: Sequence[Node]) -> Job[Sequence[Logits]]:
        """For each of one level's nodes, the logits of the token after it; or none, when the drafter has no more."""
        raise NotImplementedError

    async def advance(self, tokens: Sequence[int], states: Sequence[HiddenStates], budget: Budget) -> Proposal:
        for token in tokens:
            self.sampler.commit(token)
        if len(self.tokens) >= self.drafter.info.model.max_model_len:
            return Proposal()
        self.receive(states)
        able = self.runner.capabilities
        if not able.trees:
            budget = replace(budget, max_children=1)
        self._reserved = min(self.slots(budget), able.sequence_slots or self.runner.total_slots)
        job = self._propose(tokens, budget)
        return await self.drafter.engine.run(self.sequence, job, self._reserved, self.reusable_prefix, self.salt)

    def close(self) -> None:
        self.drafter.engine.release(self.sequence)

    def known(self, tokens: Sequence[int]) -> list[int]:
        """The tokens, with a stand-in for any id that only the target's padded vocabulary has."""
        size = self.drafter.info.model.vocab_size
        return [token if token < size else 0 for token in tokens]

    def as_branch(self, nodes: Sequence[Node]) -> TokenTree | None:
        """The nodes as the next rows of the runner's branch, unless the cache has no room for them."""
        first = len(self.runner.branch(self.sequence))
        if self.runner.length(self.sequence) + first + len(nodes) > self._reserved:
            return None
        for row, node in enumerate(nodes, first):
            node.row = row
        parents = tuple(node.parent.row for node in nodes if node.parent)
        return TokenTree(tuple(node.path[-1] for node in nodes), parents)

    def _propose(self, committed: Sequence[int], budget: Budget) -> Job[Proposal]:
        if self._growth and committed:
            self._growth.learn(committed)
            self.drafter.agreement.observe(self._growth.first_guess == committed[0])
            self._growth = None
        root = yield from self.catch_up(budget)
        if root is None or not budget:
            return Proposal()
        growth = self._growth = Growth(budget, self.drafter.calibration, self.sampler.opening.stop_token_ids)
        logits: Sequence[Logits] = [root]
        while len(logits):
            rows = zip(growth.frontier, logits, strict=True)
            growth.extend([self.sampler.guess(self._fitted(row), node.path, budget.max_children) for node, row in rows])
            logits = (yield from self.extend(growth.frontier)) if growth.frontier else ()
        return growth.proposal()

    def _fitted(self, logits: Logits) -> Logits:
        """One logit for each of the target's ids, since either vocabulary may be padded."""
        missing = self._vocab_size - len(logits)
        return np.pad(logits, (0, missing), constant_values=-np.inf) if missing > 0 else logits[: self._vocab_size]
