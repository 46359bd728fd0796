"""A small language model with the target's tokenizer."""

import time
from collections.abc import Mapping, Sequence
from functools import partial

from draft_service.drafters.base.neural import (
    CATCH_UP_ROWS,
    MAX_BRANCH_ROWS,
    Forecast,
    NeuralDrafter,
    NeuralDrafting,
    forecasts,
)
from draft_service.tree.growth import Node
from draft_service.tree.outcomes import start_outcomes
from draftwire.engine.runner import Segment
from draftwire.engine.scheduler import Job, run_whole
from draftwire.proposal import Ahead, Budget, Proposal
from draftwire.sampling import Opening
from draftwire.tree import Path, TokenTree

_WORTH_A_ROW = 0.3  # the least chance of reaching a copied token at which it joins a pass


class ModelDrafting(NeuralDrafting):
    """A suffix match is run as extra rows of a pass, so the model checks a whole copied span in one step."""

    def __init__(self, drafter: NeuralDrafter, opening: Opening, vocab_size: int) -> None:
        super().__init__(drafter, opening, vocab_size)
        self._next: Forecast | None = None  # after the trunk, for a second proposal from the same place
        self._budget = Budget()
        self.length = lambda: len(self.tokens)

    def reusable_prefix(self) -> Sequence[int]:
        return self.known(self.tokens[:-1])

    def catch_up(self, budget: Budget) -> Job[Forecast | None]:
        self._budget, backlog = budget, self._take_backlog()
        if budget:
            yield from self._run(backlog, self._copied(Node()))
        elif len(backlog) > CATCH_UP_ROWS:
            yield from run_whole(Segment(self.sequence, backlog[:-1]))
        return self._next

    def extend(self, nodes: Sequence[Node]) -> Job[Sequence[Forecast]]:
        paths = [node.path for node in nodes]
        yield from self._run([], paths, [path for node in nodes for path in self._copied(node)])
        return [self.logits[path] for path in paths if path in self.logits]

    async def prepare(self, ahead: Ahead) -> Mapping[Path, Proposal]:
        info = self.drafter.info
        if not info.drafts_ahead or len(self.tokens) >= info.model.max_model_len:
            return {}
        deadline = time.monotonic() + (ahead.within_ms / 1e3 or float("inf"))
        return await self.run(self._prepare(ahead, deadline), len(self.tokens) + MAX_BRANCH_ROWS)

    def _prepare(self, ahead: Ahead, deadline: float) -> Job[Mapping[Path, Proposal]]:
        budget = self._budget = ahead.budget
        self.children = ahead.outcomes + budget.max_children
        yield from self._run(self._take_backlog(), ahead.tree.paths)
        guess = partial(self.guess, self.children, budget.suffix_matches)
        self.prepared = start_outcomes(ahead, guess, self.drafter.calibration, self.sampler.opening, len(self.tokens))
        steps = 1 + (yield from self.grow(self.prepared, budget, deadline))
        return {growth.assumed: growth.proposal(steps) for growth in self.prepared if growth.first_guess is not None}

    def _take_backlog(self) -> list[int]:
        """Drop the branch, and give the committed tokens that the cache lacks."""
        runner, sequence = self.runner, self.sequence
        # The accepted nodes that were run are already in the cache. The last token runs anew, for its logits.
        runner.commit(sequence, runner.branch(sequence).follow(self.tokens[runner.length(sequence) : -1]))
        return self.known(self.tokens[runner.length(sequence) :])

    def _run(self, backlog: list[int], paths: Sequence[Path], optional: Sequence[Path] = ()) -> Job[None]:
        """One pass, which adds to `logits`. Paths that the cache has no room for are left out."""
        wanted = [*paths, *optional]
        branch = self.as_branch(wanted) or self.as_branch(wanted := [*paths]) or TokenTree()
        if backlog or branch:
            ends = [()] * bool(backlog) + wanted[: len(branch)]
            segment = Segment(self.sequence, backlog, branch, len(ends), draw=self.draw(ends))
            logits = forecasts((yield from run_whole(segment)))
            if backlog:
                self._next = logits.pop(0)
            self.logits.update(zip(wanted, logits, strict=False))
        if self._next is not None:
            self.logits[()] = self._next

    def _copied(self, node: Node) -> list[Path]:
        """The paths that suffix matches lead along from a node, as far as they are likely to be accepted."""
        paths, path, reach = [], node.path, node.reach
        if self._budget.suffix_matches and self.runner.capabilities.trees:
            for _ in range(self._budget.max_depth - 1 - len(node.ranks)):
                token, confidence = next(iter(self.repeats.guesses(path)), (0, 0.0))
                if (reach := reach * confidence) < _WORTH_A_ROW:
                    break
                paths.append(path := (*path, token))
        return paths
