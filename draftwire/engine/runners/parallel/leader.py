"""Rank 0's runner, which has the other ranks repeat whatever changes it."""

from collections.abc import Sequence
from typing import Any

from draftwire.engine.runner import Output, Runner, Segment
from draftwire.engine.runners.parallel.group import Group, end_service
from draftwire.tree import TokenTree


class LeaderRunner:
    """The books are deterministic, so the calls between two passes can wait, and travel with the second."""

    def __init__(self, runner: Runner, group: Group) -> None:
        self.capabilities = runner.capabilities
        self._runner = runner
        self._group = group
        self._calls: list[tuple[str, tuple[Any, ...]]] = []

    @property
    def total_slots(self) -> int:
        return self._runner.total_slots

    @property
    def free_slots(self) -> int:
        return self._runner.free_slots

    def length(self, sequence: int) -> int:
        return self._runner.length(sequence)

    def can_reserve(self, sequence: int, slots: int) -> bool:
        return self._runner.can_reserve(sequence, slots)

    def branch(self, sequence: int) -> TokenTree:
        return self._runner.branch(sequence)

    def open(self, sequence: int, prefix: Sequence[int] = (), salt: int = 0) -> None:
        self._everywhere("open", sequence, tuple(prefix), salt)

    def reserve(self, sequence: int, slots: int) -> None:
        self._everywhere("reserve", sequence, slots)

    def commit(self, sequence: int, path: Sequence[int] = ()) -> None:
        self._everywhere("commit", sequence, tuple(path))

    def stop_sharing(self, sequence: int) -> None:
        self._everywhere("stop_sharing", sequence)

    def release(self, sequence: int) -> None:
        self._everywhere("release", sequence)

    def run(self, segments: Sequence[Segment]) -> list[Output]:
        calls, self._calls = self._calls, []
        try:
            self._group.broadcast([*calls, ("run", (segments,))])
            return self._runner.run(segments)
        except Exception as error:
            end_service(f"a pass failed ({error!r}) and left the ranks out of step")

    def _everywhere(self, method: str, *arguments: Any) -> None:
        getattr(self._runner, method)(*arguments)
        self._calls.append((method, arguments))
