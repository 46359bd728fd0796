"""Closing a model's thinking at its budget. The state follows from the committed tokens, so no proposal can move it."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from draftwire.engine.sampling.draws import Constraint
from draftwire.sampling import ThinkingBudget
from draftwire.spelling import Spelling


class ThinkingLimit:
    """A constraint that leaves the model to its grammar, if it has one, until the budget is spent.

    It looks for the markers in the output's bytes, since those that are plain text can be cut into tokens in many ways.
    """

    def __init__(self, budget: ThinkingBudget, spelling: Spelling, grammar: Constraint | None = None) -> None:
        self._budget = budget
        self._spelling = spelling
        self._grammar = grammar
        self._open, self._close = self._spell(budget.open).strip(), self._spell(budget.close).strip()
        self._state: Literal["possible", "begun", "over"] = "begun" if budget.begun else "possible"
        self._tail = b""  # as much of the output's end as may be the start of a marker
        self._spent = 0
        self._forced: list[int] = []
        self._closed_before = False
        self._close_if_spent()

    def allowed(self) -> NDArray[np.bool_]:
        size = len(self._spelling.tokens)
        allowed = self._grammar.allowed() if self._grammar else np.ones(size, np.bool_)
        # A grammar may first need the rest of a character.
        if self._forced and allowed[self._forced[0]]:
            allowed = np.zeros(size, np.bool_)
            allowed[self._forced[0]] = True
        return allowed

    def commit(self, token: int) -> None:
        if self._grammar:
            self._grammar.commit(token)
        if self._forced and token == self._forced[0]:
            del self._forced[0]
        elif self._state == "begun":
            self._spent += 1
        if self._state != "over":
            self._read(self._spell([token]))
            self._close_if_spent()

    def _read(self, piece: bytes) -> None:
        text, may_repeat = self._tail + piece, bool(self._budget.answer)
        if self._state == "begun":
            if self._close in text:
                self._state = "possible" if may_repeat else "over"
                text = text.partition(self._close)[2]
        elif self._open in text and (may_repeat or text.lstrip().startswith(self._open)):
            self._state = "begun"
        elif not may_repeat and not self._open.startswith(text.lstrip()):
            self._state = "over"  # the answer has begun
        self._tail = text[-max(len(self._open), len(self._close)) :]

    def _close_if_spent(self) -> None:
        if self._state != "begun" or self._spent < self._budget.tokens or self._forced:
            return
        self._forced = [*self._budget.close, *self._budget.resume]
        # The first time the model may still choose a tool call. If it only starts to think again, it must answer.
        if self._closed_before:
            self._forced += self._budget.answer
        self._closed_before = True

    def _spell(self, tokens: Sequence[int]) -> bytes:
        """No text has the byte 0xFF, so a model that spells out a special token has not written it."""
        pieces, special = self._spelling.tokens, self._spelling.special_ids
        return b"".join(b"\xff" + pieces[token] if token in special else pieces[token] for token in tokens)
