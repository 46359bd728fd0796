"""An orchestrator's stream, as the engine's thread sees it."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from draftwire.hidden_states import HiddenStates
from draftwire.verification import VerifyReply


@dataclass(eq=False)
class Caller:
    send: Callable[[VerifyReply], None]
    send_prompt_states: Callable[[int, HiddenStates | None], None]  # None ends them
    round: int = 0
    wait_seconds: float = 0.0  # for the next round, after the first pass of this one
    wait_until: float = 0.0

    def begin_round(self, round: int, wait_seconds: float) -> None:
        self.round, self.wait_seconds, self.wait_until = round, wait_seconds, 0.0

    def start_waiting(self) -> None:
        """Only the first time in each round."""
        if self.wait_seconds:
            self.wait_until, self.wait_seconds = time.monotonic() + self.wait_seconds, 0.0
