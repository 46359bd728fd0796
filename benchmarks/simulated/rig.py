"""The three programs on one simulated device, and what its passes alone would allow."""

from benchmarks.link import link
from benchmarks.programs import Programs
from benchmarks.simulated import clients, recording
from benchmarks.simulated.devices import DRAFTER, TARGETS
from draftwire.process.options import DEFAULT_DRAFT, DEFAULT_TARGET

_REPLAY = "benchmarks.simulated.replay"
_CAPACITY = "--max-num-seqs=256"


class Rig(Programs):
    def __init__(self, device: str, targets: int = 1) -> None:
        super().__init__()
        self.device = TARGETS[device]
        self.targets = targets
        self.texts = recording.read()
        self._targets = [self.start([_REPLAY, device], f"--model={DEFAULT_TARGET}", _CAPACITY) for _ in range(targets)]
        self._drafter = self.start([_REPLAY, "drafter"], f"--model={DEFAULT_DRAFT}", _CAPACITY)
        self.place()

    def place(self, drafter_ms: float = 0) -> None:
        """From now on the drafter is at this round trip from a new orchestrator."""
        drafter = self._drafter.address
        if drafter_ms:
            drafter = self.enter_context(link(drafter, drafter_ms))
        self._orchestrator = self.orchestrator(",".join(each.address for each in self._targets), drafter, _CAPACITY)

    @property
    def pids(self) -> dict[str, list[int]]:
        targets = [each.pid for each in self._targets]
        return {"orchestrator": [self._orchestrator.pid], "target": targets, "drafter": [self._drafter.pid]}

    def measure(self, streams: int, chain: int | None, seconds: float) -> clients.Reading:
        return clients.measure(self._orchestrator.address, self.texts, streams, chain, seconds, self.pids)

    def allowed(self, streams: int, chain: int) -> float:
        """Tokens a second, if a round took only its pass and the drafter's steps."""
        batch = streams // self.targets
        round_ms = self.device.pass_ms([1 + chain] * batch) + chain * DRAFTER.pass_ms([1] * batch)
        return 1e3 * streams * recording.tokens_a_round(self.texts, chain) / round_ms
