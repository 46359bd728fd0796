"""The three programs on one simulated device, and what its passes alone would allow."""

from dataclasses import replace

from benchmarks.link import link
from benchmarks.programs import Programs
from benchmarks.simulated import clients, recording
from benchmarks.simulated.devices import DRAFTER, TARGETS
from draftwire.process.options import DEFAULT_DRAFT, DEFAULT_TARGET

_REPLAY = "benchmarks.simulated.replay"


class Rig(Programs):
    def __init__(self, device: str) -> None:
        super().__init__()
        self.device = TARGETS[device]
        self.texts = recording.read()
        self._target = self.start([_REPLAY, device], f"--model={DEFAULT_TARGET}")
        self._drafter = self.start([_REPLAY, "drafter"], f"--model={DEFAULT_DRAFT}")
        self._orchestrator = self.orchestrator(self._target.address, self._drafter.address)

    def move_target(self, round_trip_ms: float) -> None:
        """From now on it is that far from the orchestrator."""
        self._target = replace(self._target, address=self.enter_context(link(self._target.address, round_trip_ms)))
        self._orchestrator = self.orchestrator(self._target.address, self._drafter.address)

    @property
    def pids(self) -> dict[str, int]:
        return {"orchestrator": self._orchestrator.pid, "target": self._target.pid, "drafter": self._drafter.pid}

    def measure(self, streams: int, chain: int | None, seconds: float) -> clients.Reading:
        return clients.measure(self._orchestrator.address, self.texts, streams, chain, seconds, self.pids)

    def allowed(self, streams: int, chain: int) -> float:
        """Tokens a second, if a round took only its pass and the drafter's steps."""
        round_ms = self.device.pass_ms([1 + chain] * streams) + chain * DRAFTER.pass_ms([1] * streams)
        return 1e3 * streams * recording.tokens_a_round(self.texts, chain) / round_ms
