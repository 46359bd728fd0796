"""Growing a proposal from a drafter's guesses, a level at a time: by confidence, or to a fixed shape."""

from collections.abc import Container, Sequence
from dataclasses import dataclass, field

from draft_service.calibration import Calibration
from draftwire.proposal import Budget, Proposal, RankPath
from draftwire.tree import ROOT, TokenTree

Guesses = Sequence[tuple[int, float]]  # tokens with the drafter's own confidence, the best first

_TYPICAL_CHANCE = 0.75  # of a node's best child, before the step that would tell


@dataclass(eq=False)
class Node:
    parent: "Node | None" = None
    path: tuple[int, ...] = ()  # the tokens from the root to here
    ranks: RankPath = ()
    confidence: float = 1.0  # the drafter's own
    chance: float = 1.0  # calibrated
    reach: float = 1.0  # the product of the chances on the path
    children: list["Node"] = field(default_factory=list)
    row: int = ROOT  # its place in the runner's branch, once the drafter has run it


class Growth:
    """While `frontier` has nodes, hand their guesses to `extend`; then take the `proposal`."""

    def __init__(self, budget: Budget, calibration: Calibration, stop_ids: Container[int]) -> None:
        self._budget = budget
        self._calibration = calibration
        self._stop_ids = stop_ids
        self._shape = set(budget.shape)
        self._shape_parents = {path[:-1] for path in budget.shape}
        self._root = Node()
        self._kept: list[Node] = []
        self.frontier = [self._root] if budget else []

    @property
    def first_guess(self) -> int | None:
        return self._root.children[0].path[0] if self._root.children else None

    def extend(self, guesses: Sequence[Guesses]) -> None:
        budget = self._budget
        for parent, options in zip(self.frontier, guesses, strict=True):
            for rank, (token, confidence) in enumerate(options[: budget.max_children]):
                chance = self._calibration.chance(rank, confidence)
                path, ranks = (*parent.path, token), (*parent.ranks, rank)
                parent.children.append(Node(parent, path, ranks, confidence, chance, parent.reach * chance))
        level = [child for parent in self.frontier for child in parent.children]
        if self._shape:
            self._kept = [*self._kept, *(node for node in level if node.ranks in self._shape)][: budget.max_nodes]
        else:
            # The sort is stable, and a child's reach is at most its parent's, so parents stay in front.
            best = sorted([*self._kept, *level], key=lambda node: -node.reach)[: budget.max_nodes]
            enough = [node.reach >= budget.min_confidence(index) for index, node in enumerate(best)]
            self._kept = best[: [*enough, False].index(False)]
        self.frontier = self._worth_extending(set(level))

    def proposal(self) -> Proposal:
        index = {self._root: ROOT} | {node: i for i, node in enumerate(self._kept)}
        tokens = tuple(node.path[-1] for node in self._kept)
        parents = tuple(index[node.parent] for node in self._kept if node.parent)
        return Proposal(TokenTree(tokens, parents), tuple(node.chance for node in self._kept))

    def learn(self, committed: Sequence[int]) -> None:
        """Tell the calibration how every guess along the true path fared, those left out of the proposal included."""
        node: Node | None = self._root
        for token in committed:
            if node is None:
                break
            for child in node.children:
                self._calibration.observe(child.ranks[-1], child.confidence, child.path[-1] == token)
            node = next((child for child in node.children if child.path[-1] == token), None)

    def _worth_extending(self, level: set[Node]) -> list[Node]:
        budget = self._budget
        open_ends = [
            node
            for node in self._kept
            if node in level and len(node.path) < budget.max_depth and node.path[-1] not in self._stop_ids
        ]
        if self._shape:
            return [node for node in open_ends if node.ranks in self._shape_parents]
        gains = {}
        for node in open_ends:
            hope = node.reach * _TYPICAL_CHANCE
            place = sum(other.reach >= hope for other in self._kept)
            if place < budget.max_nodes and (gain := hope - budget.min_confidence(place)) >= 0:
                gains[node] = gain
        return list(gains) if sum(gains.values()) >= budget.min_step_gain else []
