"""One target replica's planner, which aims at the most tokens a second. docs/planner.md works through a round."""

from dataclasses import dataclass
from math import log2

import numpy as np

from draftwire.info import TargetInfo
from draftwire.limits import MAX_WAIT_MS
from draftwire.packed_trees import Floats, Ints, PackedTrees, ranks_within
from draftwire.proposal import Budget
from draftwire.tree import ROOT
from draftwire.verification import PassResult
from orchestrator.options import RoundOptions
from orchestrator.planning.overlap import Mode, ModeChooser
from orchestrator.planning.pass_costs import CompiledCosts, PassCosts, RowCosts

_MOST_NODES, _MOST_CHILDREN = 31, 4
_LEAST_CHANCE = 0.03  # that is worth the programs' own time for a node
_OFFER_MARGIN = 0.8  # the drafter offers a little more than the cut is likely to take
_BEST_CASE = {1: 1.75, 3: 2.9, 5: 3.6}  # the tokens in a round that a good drafter gives, by its nodes
_LEAST_PROMISE = 1.15  # the speed-up of such passes alone, below which drafting and messages would take it all
_FARTHEST = 2.0  # passes of round trip, beyond which waiting is not tried
_FARTHEST_AHEAD = 1.5  # and beyond which a drafter that works ahead is not waited for either
_JITTER_MS = 10.0
_WEIGHT = 0.1  # of the latest round, in a running mean
_TRUST_MEMORY, _TRUST_PRIOR = 0.99, 20.0
_FEW_TOKENS = 1.2  # in a round


@dataclass(frozen=True)
class SpeedupEstimate:
    speedup: float | None = None  # over plain decoding, once there is something to go by
    resting: str = ""  # why rounds have no proposal, if they have none


class Planner:
    def __init__(self, target: TargetInfo, options: RoundOptions) -> None:
        self.target = target
        self.target_round_trip_ms = self.drafter_round_trip_ms = 0.0
        self._options = options
        self._bounds = options.fixed_budget() or Budget(_MOST_NODES, _MOST_NODES, _MOST_CHILDREN)
        self._max_nodes = min(self._bounds.max_nodes, target.max_tree_nodes)
        measured = target.pass_costs or ((1, 1.0),)
        self._costs: PassCosts = CompiledCosts(measured) if target.fixed_shapes else RowCosts(measured)
        self._choosers: dict[int, ModeChooser] = {}  # by the load
        self._nodes = 0.0  # in a usual pass, for each sequence
        self._tokens = _FEW_TOKENS  # likewise, when there are proposals
        self._claimed = self._accepted = 0.0
        self._latency_ms = self._transit_ms = 0.0  # of a proposal: in all, and outside the drafter
        self.set_load(1)

    @property
    def mode(self) -> Mode:
        return self._chooser.mode

    @property
    def could_draft(self) -> bool:
        """At this load."""
        return self._modes != [Mode.PLAIN]

    def budget(self) -> Budget:
        """What the drafter is to offer: a little more than `cut` will keep."""
        sequences, nodes = self._sequences, self._nodes * self._sequences
        pass_ms = self._costs.ms(sequences, nodes)
        # A curve may have a step in it, or level off, so a row is priced by the cheaper of two ways to add some.
        row_ms = min((self._costs.ms(sequences, nodes + more) - pass_ms) / more for more in (sequences, 4 * sequences))
        least_chance = self._rate * row_ms * _OFFER_MARGIN / self._trust
        is_ahead = self.mode == Mode.AHEAD
        # Ahead, the nodes also have to cover the several ways in which the running pass may end.
        max_nodes = _MOST_NODES + self._max_nodes if is_ahead else self._max_nodes
        return Budget(
            max_nodes=max_nodes,
            max_depth=max_nodes,
            max_children=self._bounds.max_children if self.target.trees else 1,
            min_chance=min(max(least_chance, _LEAST_CHANCE), 0.9),
            tokens_per_ms=self._rate / self._sequences / self._trust,
            free_ms=max(pass_ms - self._transit_ms - self.target_round_trip_ms, 0.0) if is_ahead else 0.0,
            suffix_matches=self.target.trees,
        )

    def cut(self, trees: PackedTrees, verifying: PackedTrees | None) -> PackedTrees:
        """Sort all nodes by chance, and cut where the expected tokens, less those that their time is worth, peak.

        With `verifying`, the target is in a pass with those trees, and a node counts only if that ends above it.
        """
        if not trees.nodes:
            return trees
        tokens, rows = trees.chances * self._trust, np.ones(trees.nodes)
        if verifying is not None:
            rows = self._chances_of_use(trees, verifying)
        elif trees.counts.max() > self._max_nodes:
            rows = rows * (ranks_within(trees.owners, trees.chances) < self._max_nodes)
        useful = rows.nonzero()[0]
        order = useful[(-tokens[useful] / rows[useful]).argsort(kind="stable")]
        share = len(trees) / self._sequences  # the pass's other sequences are taken to be like these
        ms = self._costs.curve(self._sequences, np.append(0, rows[order].cumsum() / share))
        gains = np.append(0, tokens[order].cumsum() / share) - self._rate * ms
        kept = np.zeros(trees.nodes, bool)
        kept[order[: gains.argmax()]] = True
        return trees.select(kept if verifying is None else trees.with_ancestors(kept))

    def wait_ms(self, mode: Mode) -> float:
        """How long the target is to wait for the next round's proposals."""
        pass_ms = self._costs.ms(self._sequences, self._nodes * self._sequences)
        round_ms = self._latency_ms + self.target_round_trip_ms
        if mode == Mode.WAIT:
            timeout = self._options.draft_timeout
            return min(2 * round_ms + pass_ms + _JITTER_MS if timeout is None else 1e3 * timeout, MAX_WAIT_MS)
        if mode == Mode.AHEAD and self._transit_ms + self.target_round_trip_ms < _FARTHEST_AHEAD * pass_ms:
            return min(2 * max(round_ms - pass_ms, 0) + pass_ms / 2, MAX_WAIT_MS)
        return 0.0

    def first_wait_ms(self, shares_cores: bool) -> float:
        """For a lone sequence's first proposal. Plain passes would only slow a drafter that shares their cores."""
        if shares_cores and self._sequences == 1 and self._options.draft_timeout is None:
            return MAX_WAIT_MS
        return self.wait_ms(Mode.WAIT)

    def observe_proposals(self, latency_ms: float | None, compute_ms: float) -> None:
        """`latency_ms` is None if the drafter first had a prompt to run."""
        self._chooser.has_proposals = True
        transit_ms = self.drafter_round_trip_ms if latency_ms is None else max(latency_ms - compute_ms, 0.0)
        weight = _WEIGHT if self._latency_ms else 1.0
        self._transit_ms += weight * (transit_ms - self._transit_ms)
        self._latency_ms += weight * (transit_ms + compute_ms - self._latency_ms)

    def observe(self, result: PassResult, is_planned: bool, has_new_prompts: bool = False) -> None:
        """A pass without prompts.

        The flags say that most of its sequences are the planner's to decide for, and that most are new to the drafter.
        """
        timing, trees = result.timing, result.verified.trees
        if not timing:
            return
        self.set_load(timing.sequences)
        # The drafter's work may slow a pass down, which must count against that mode.
        may_overlap = self.mode == Mode.AHEAD or (self.mode == Mode.WAIT and has_new_prompts)
        if not may_overlap or self._options.draft_ahead or not is_planned:
            self._costs.observe(timing.sequences, timing.nodes, timing.compute_ms)
        if not is_planned:
            return
        tokens = sum(map(len, result.tokens)) / len(result.tokens)
        accepted = sum([len(nodes) - (nodes[-1] == ROOT) for nodes in result.nodes]) if trees.nodes else 0
        self._claimed = _TRUST_MEMORY * self._claimed + sum(trees.chances.tolist())
        self._accepted = _TRUST_MEMORY * self._accepted + accepted
        if self.mode != Mode.PLAIN and self._chooser.has_proposals and not has_new_prompts:
            self._nodes += 3 * _WEIGHT * (timing.nodes / timing.sequences - self._nodes)
            self._tokens += _WEIGHT * (tokens - self._tokens)
        self._chooser.observe(tokens * self._plain_ms, timing.idle_ms + timing.compute_ms, has_new_prompts)
        self._choose_mode()

    def set_load(self, sequences: int) -> None:
        """How many sequences share the target's passes."""
        self._sequences = sequences
        self._plain_ms = self._costs.ms(sequences, 0)
        self._modes = self._possible_modes()
        level = round(log2(sequences))
        if level not in self._choosers:
            self._choosers[level] = ModeChooser(is_lone=sequences == 1)
        self._chooser = self._choosers[level]
        self._choose_mode()

    def estimate(self) -> SpeedupEstimate:
        if not self._max_nodes:
            return SpeedupEstimate(1.0, "the target verifies no proposals")
        if not self.could_draft:
            return SpeedupEstimate(1.0, f"{self._sequences} streams leave no room in the target's passes")
        plain = self._chooser.speedup(Mode.PLAIN) or 1.0
        drafted = max(map(self._chooser.speedup, (Mode.WAIT, Mode.AHEAD)))
        if not drafted:
            return SpeedupEstimate()
        if drafted > plain:
            return SpeedupEstimate(drafted / plain)
        if self.drafter_round_trip_ms > self._plain_ms / 2:
            return SpeedupEstimate(1.0, f"the drafter is {self.drafter_round_trip_ms:.0f} ms away")
        if self._tokens < _FEW_TOKENS:
            return SpeedupEstimate(1.0, "too few of the drafter's tokens are accepted")
        return SpeedupEstimate(1.0, "drafting and verifying take more time than the accepted tokens save")

    @property
    def _rate(self) -> float:
        """Tokens a millisecond, of all the sequences together: what the target's time is worth."""
        return max(self._chooser.speedup(), 1.0) * self._sequences / self._plain_ms

    @property
    def _trust(self) -> float:
        """The share of the tokens that the drafter's chances promised, which the target went on to accept."""
        return min((self._accepted + _TRUST_PRIOR) / (self._claimed + _TRUST_PRIOR), 1.0)

    def _choose_mode(self) -> None:
        # Working ahead saves only time, so it cannot help a drafter that gets few tokens when it is waited for.
        gains_little = Mode.WAIT in self._modes and self._tokens < _FEW_TOKENS
        self._chooser.choose(self._modes, not_worth_trying=Mode.AHEAD if gains_little else None)

    def _possible_modes(self) -> list[Mode]:
        if not self._max_nodes or self.target.fused_head:
            return [Mode.PLAIN]
        if self._options.draft_ahead:
            return [Mode.AHEAD]
        passes = {
            tokens: self._costs.ms(self._sequences, nodes * self._sequences) for nodes, tokens in _BEST_CASE.items()
        }
        if all(tokens * self._plain_ms < _LEAST_PROMISE * ms for tokens, ms in passes.items()):
            return [Mode.PLAIN]
        modes = [Mode.PLAIN]
        if self.drafter_round_trip_ms + self.target_round_trip_ms < _FARTHEST * self._plain_ms + _JITTER_MS:
            modes.append(Mode.WAIT)
        if self._options.draft_ahead is None:
            modes.append(Mode.AHEAD)
        return modes

    def _chances_of_use(self, trees: PackedTrees, verifying: PackedTrees) -> Floats:
        """That each node is in the next pass. The running one ends on an *outcome*: a token just outside its tree."""
        is_verified = trees.find_in(verifying) >= 0
        is_outcome = ~is_verified & trees.of_parents(is_verified, True)
        outcomes: Ints = trees.along_paths(is_outcome * np.arange(trees.nodes))
        is_beyond = ~is_verified & ~is_outcome
        # Each outcome's own node has the first rank in its group.
        is_beyond &= ranks_within(np.where(is_verified, -1, outcomes), trees.chances) <= self._max_nodes
        return np.where(is_beyond, trees.chances[outcomes], 0.0)
