"""Keeps a suspect's first passes apart from all other prompts, so that a crash has one culprit.

When a target dies, all its sequences move to the next, the one that killed it among them. Were they to start there
together, the second death would fall on all of them alike. Sequences that are past their prompts run on.
"""

import time
from collections import deque

from draftwire.limits import SUSPECT_PASSES
from draftwire.verification import VerifyReply
from target_service.sequence import TargetSequence

_PATIENCE_SECONDS = 10.0  # how long new sequences may be held up for a suspect that is given no limit


class Quarantine:
    def __init__(self) -> None:
        self._waiting: deque[TargetSequence] = deque()  # first come, first served
        self._starting: list[TargetSequence] = []
        self._suspect: TargetSequence | None = None
        self._deadline = 0.0
        self._passes = 0  # that the suspect had when its deadline was set

    @property
    def has_waiting(self) -> bool:
        return bool(self._waiting)

    def add(self, sequence: TargetSequence) -> None:
        self._waiting.append(sequence)

    def overdue_suspect(self) -> TargetSequence | None:
        suspect = self._suspect
        if not suspect or suspect.ended or suspect.passes >= SUSPECT_PASSES:
            self._suspect = None
        elif suspect.busy or suspect.is_due or suspect.passes != self._passes:  # a pass may take any time
            self._extend_deadline(suspect)
        elif time.monotonic() > self._deadline:
            self._suspect = None
            return suspect
        return None

    def admit(self) -> None:
        """Let in whichever sequences may start now."""
        self._starting = [each for each in self._starting if not each.passes and not each.ended]
        while self._waiting and not self._suspect:
            sequence = self._waiting[0]
            if sequence.suspect and not sequence.ended:
                if any(each.is_due or each.busy for each in self._starting):
                    return
                self._suspect = sequence
                self._extend_deadline(sequence)
                sequence.caller.send(VerifyReply(admitted=[sequence.id]))
            sequence.admitted = True
            self._starting.append(self._waiting.popleft())

    def _extend_deadline(self, suspect: TargetSequence) -> None:
        self._deadline, self._passes = time.monotonic() + _PATIENCE_SECONDS, suspect.passes
