"""A sequence that does not wait for its orchestrator: rounds steer it, and it runs passes as far as they allow."""

import asyncio
from collections.abc import Callable
from typing import TYPE_CHECKING, NoReturn

from draftwire.errors import OutOfStepError, require
from draftwire.hidden_states import HiddenStateIndices
from draftwire.limits import MAX_LEAD
from draftwire.tree import NO_TREE, TokenTree
from draftwire.verdict import Verdict

if TYPE_CHECKING:
    from target_service.verification import Verification


class Lead:
    """The event loop writes what steers it, each a whole value, and the engine's thread reads them between passes."""

    def __init__(self, verification: "Verification") -> None:
        self._verification = verification
        self._limit = 0  # a pass may start while no more tokens than this are committed
        self._indices = HiddenStateIndices()
        self._proposal = 0, NO_TREE  # with the number of tokens that it follows
        self._steered = asyncio.Event()

    def steer(self, committed: int, tree: TokenTree, indices: HiddenStateIndices, lead: int) -> None:
        known = len(self._verification.tokens)
        if committed > known:
            raise OutOfStepError(f"the round says that {committed} tokens are committed, but only {known} are")
        require(lead <= MAX_LEAD, f"the lead is limited to {MAX_LEAD} tokens")
        self._verification.validate(tree, indices)
        if tree:  # a round that only extends the lead leaves a late proposal in place
            self._proposal = committed, tree
        self._indices = indices
        self._limit = committed + lead
        self._steered.set()

    async def run(self, on_verdict: Callable[[Verdict], None]) -> NoReturn:
        while True:
            self._steered.clear()
            await self._verification.run_while(self._next_pass, on_verdict)
            await self._steered.wait()

    def _next_pass(self) -> tuple[TokenTree, HiddenStateIndices] | None:
        tokens = self._verification.tokens
        if len(tokens) > self._limit or self._verification.finished:
            return None
        base, tree = self._proposal
        if len(tokens) - base >= len(tree):
            tree = NO_TREE
        elif len(tokens) > base:
            tree = tree.subtree(tree.below(tokens[base:]))
        return tree, self._indices
