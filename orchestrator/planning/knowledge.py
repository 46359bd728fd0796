"""What all the choices on one kind of target learn together."""

from dataclasses import dataclass, field, replace

from orchestrator.planning.ahead import AheadPolicy
from orchestrator.planning.allowance import Allowance
from orchestrator.planning.experience import Experience
from orchestrator.planning.outlook import Tally
from orchestrator.planning.pass_costs import PassCosts

CLEAR_SPEEDUP = 1.05
_PROBE_SHARE = 0.015
_WAIT_SHARE = 0.015


@dataclass
class Knowledge:
    """About one stream alone. `at` gives the same for more, since little carries over from one load to another."""

    costs: PassCosts
    ahead: AheadPolicy | None
    experience: Experience = field(default_factory=Experience)
    # For proposals that are not waited for: the tokens that they gain, against the passes that they slow.
    probes: Allowance = field(default_factory=lambda: Allowance(_PROBE_SHARE, most_rounds=4))
    late_starter: bool = False  # the drafter was not ready with the latest prompt when the target was
    overhead_ms: float = 1.0  # of a round, on the way to the target and back
    probe_ms: float = 0.0  # the drafter's time for the latest, which may have been the target's too
    # For waiting under load, whose cost shows only once all the streams do it.
    waits: Allowance = field(default_factory=lambda: Allowance(_WAIT_SHARE, most_rounds=10))
    waiting: bool = False
    slowdown: float = 0.0  # of a pass while the drafter works, as a share of its time
    disturbed: int = 0  # how many more rounds may be of passes during which it worked
    rounds: int = 0
    thresholds: tuple[float, ...] = ()  # under load, the streams share them for a pass
    tally: Tally = field(default_factory=Tally)
    _by_load: dict[int, "Knowledge"] = field(default_factory=dict)

    def at(self, streams: int) -> "Knowledge":
        """Loads between two powers of two count as one."""
        level = (streams - 1).bit_length()
        if not level:
            return self
        if level not in self._by_load:
            self._by_load[level] = self._first_guess(streams)
        return self._by_load[level]

    def judge_waiting(self, speedup: float, pass_ms: float) -> bool:
        """Whether the streams should wait for proposals. A change of mind costs them about a pass, so it is rare."""
        if not self.waiting:
            self.waiting = bool(self.waits) and speedup >= CLEAR_SPEEDUP
        elif speedup < 1 or self.waits.debt_ms > pass_ms:
            self.waiting = False
            self.waits.settle(-pass_ms)
        return self.waiting

    def _first_guess(self, streams: int) -> "Knowledge":
        costs, alone = type(self.costs)(self.costs.measured), self.experience
        verify = costs(streams * (1 + alone.nodes)) / costs(streams)
        experience = replace(alone, verify=verify, rounds=Experience.rounds)
        ahead = self.ahead and self.ahead.under_load(streams)
        return Knowledge(costs, ahead, experience, overhead_ms=self.overhead_ms, probe_ms=self.probe_ms)
