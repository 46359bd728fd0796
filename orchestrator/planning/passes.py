"""The target's passes as a number of streams share them: what they cost, and what each one teaches."""

from draftwire.info import TargetInfo
from orchestrator.planning.knowledge import Knowledge
from orchestrator.planning.tree_size import least_chances
from orchestrator.round import Round

_FULL_PASS = 1.7  # when one node for each stream makes a pass this much longer, no drafter is good enough
_OVERHEAD_WEIGHT = 0.04
_OVERHEAD_FORGETTING = 0.02
_SLOWDOWN_WEIGHT = 0.2
_FORGETTING = 0.001  # of the slowdown, in each pass that says nothing of it
_PLAIN_PASSES_FIRST = 3
_WITNESSES = 4  # of a pass; a report from every stream would only cost time


class Passes:
    def __init__(self, target: TargetInfo, knowledge: Knowledge, streams: int) -> None:
        self.streams = streams
        self.shared = knowledge.at(streams)
        self.leads = "lead" in target.features
        self._most_nodes = target.max_tree_nodes
        self._fixed_shapes = "fixed_shapes" in target.features
        self._stride = max(streams // _WITNESSES, 1)

    def ms(self, nodes: float) -> float:
        """If every stream has this many nodes."""
        return self.shared.costs(self._as_compiled(self.streams * (1 + nodes)))

    def plain_round_ms(self) -> float:
        return self.ms(0) if self.leads else self.ms(0) + self.shared.overhead_ms

    def is_full(self) -> bool:
        if self._fixed_shapes and self._most_nodes:  # only plain passes can show what one costs at this load
            return self.streams > 1 and self.shared.rounds < _PLAIN_PASSES_FIRST * self.streams
        return not self._most_nodes or self.ms(1) >= _FULL_PASS * self.ms(0)

    def least_chances(self, tokens_per_ms: float) -> tuple[float, ...]:
        """`tokens_per_ms` is of one stream."""
        shared, streams = self.shared, self.streams
        if streams == 1 or not shared.thresholds:
            others = (streams - 1) * (1 + shared.experience.nodes)

            def pass_ms(nodes: int) -> float:
                return 0.0 if self._fixed_shapes else shared.costs(others + 1 + nodes)

            shared.thresholds = least_chances(pass_ms, self._most_nodes, streams * tokens_per_ms)
        return shared.thresholds

    def observe(self, round: Round, plain_ms: float, probing: bool, drafting: bool) -> bool:
        """Says whether anything was learnt. `drafting` is whether the drafter is still at work on a probe."""
        shared, verdict, streams = self.shared, round.verdict, self.streams
        shared.rounds += 1
        shared.disturbed = 2 * streams - 1 if drafting else max(shared.disturbed - 1, 0)
        if not shared.rounds % streams:
            shared.thresholds = ()
        if not round.offer and len(verdict.tokens) > 1:
            shared.probes.settle((len(verdict.tokens) - 1) * plain_ms / streams)
        if (shared.rounds + shared.rounds // streams) % self._stride:  # the witnesses change with every pass
            return False
        share = self._stride / streams  # of the pass, that this report stands for
        shared.probes.pass_round(plain_ms, 1 / share)
        shared.waits.pass_round(plain_ms, 1 / share)
        if not round.led:
            self._observe_overhead(round)
        elif streams > 1:  # it grows with the trees, so what larger ones once took must not rule out waiting for ever
            shared.overhead_ms *= 1 - _OVERHEAD_FORGETTING * share
        if not (verdict.prefill_rows and self._fixed_shapes):
            self._observe_time(round, probing, share)
        return True

    def _observe_overhead(self, round: Round) -> None:
        shared = self.shared
        overhead_ms = max(round.verify_ms - round.verdict.queue_ms - round.verdict.compute_ms, 0.0)
        weight = max(self._stride / shared.rounds, _OVERHEAD_WEIGHT)
        shared.overhead_ms += weight * (min(overhead_ms, 4 * shared.overhead_ms + 1) - shared.overhead_ms)

    def _observe_time(self, round: Round, probing: bool, share: float) -> None:
        shared, verdict, streams = self.shared, round.verdict, self.streams
        rows = verdict.pass_rows or 1 + len(round.proposal.tree)
        expected_ms = shared.costs(self._as_compiled(rows))
        if shared.ahead:
            shared.ahead.observe(round, expected_ms, streams)
        # All the streams pay for a probe's rows, and for its drafting if that shares the cores.
        has_late_nodes = round.led and rows > streams + verdict.prefill_rows
        if not round.offer and (probing or shared.disturbed or has_late_nodes):
            plain_ms = shared.costs(streams + verdict.prefill_rows) if verdict.prefill_rows else self.ms(0)
            caused_ms = verdict.compute_ms
            # Beyond the drafter's time, it is the machine's unevenness. Under load, it may be a new stream's prompt.
            if shared.probe_ms and (streams == 1 or not shared.disturbed):
                caused_ms = min(caused_ms, expected_ms + shared.probe_ms)
            shared.probes.settle(-share * min(max(caused_ms - plain_ms, 0.0), 2 * plain_ms))
            slowdown = min(max(caused_ms / expected_ms - 1, 0.0), 2.0)
            shared.slowdown += _SLOWDOWN_WEIGHT * share * (slowdown - shared.slowdown)
        else:
            shared.slowdown *= 1 - _FORGETTING * share
        # A disturbed pass can only have been slowed, so it still shows a cost that is too high.
        if not shared.disturbed or verdict.compute_ms < expected_ms:
            shared.costs.observe(self._as_compiled(rows), verdict.compute_ms, share)

    def _as_compiled(self, rows: float) -> float:
        """A runner with fixed shapes has two costs, plain and full, which it timed with one sequence."""
        if not self._fixed_shapes:
            return rows
        return 1 if rows <= self.streams else 1 + self._most_nodes
