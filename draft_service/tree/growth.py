"""Growing a proposal from a drafter's guesses: by confidence, or to a fixed shape."""

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field

from draft_service.tree.calibration import Calibration
from draftwire.proposal import Budget, Proposal, RankPath
from draftwire.tree import ROOT, Path, TokenTree

Guesses = Sequence[tuple[int, float]]  # tokens with the drafter's own confidence, the best first

_TYPICAL_CHANCE = 0.75  # of a node's best child, before the step that would tell


@dataclass(eq=False)
class Node:
    parent: "Node | None" = None
    path: Path = ()  # the tokens from the last committed one to here
    ranks: RankPath = ()  # from the tree's root
    confidence: float = 1.0  # the drafter's own
    chance: float = 1.0  # calibrated
    reach: float = 1.0  # the product of the chances from the root
    children: list["Node"] = field(default_factory=list)
    calibration: Calibration | None = None  # of the children; None until they have been guessed


class Growth:
    """One tree. Its root is the last committed token, or the last of those `assumed` to follow it."""

    def __init__(self, budget: Budget, stop_ids: Container[int], assumed: Path = ()) -> None:
        self.assumed = assumed
        self._budget = budget
        self._stop_ids = stop_ids
        self._shape = set(budget.shape)
        self._shape_parents = {path[:-1] for path in budget.shape}
        self._root = Node(path=assumed)
        self._kept: list[Node] = []

    @property
    def first_guess(self) -> int | None:
        return self._root.children[0].path[-1] if self._root.children else None

    def exhaust(self, guess: Callable[[Path], Guesses | None], calibration: Calibration) -> None:
        """Grow wherever `guess` has an answer, until there is no such place left."""
        while found := [(node, guesses) for node in self._open_ends() if (guesses := guess(node.path)) is not None]:
            for parent, guesses in found:
                parent.calibration = calibration
                for rank, (token, confidence) in enumerate(guesses[: self._budget.max_children]):
                    chance = calibration.chance(rank, confidence)
                    path, ranks = (*parent.path, token), (*parent.ranks, rank)
                    parent.children.append(Node(parent, path, ranks, confidence, chance, parent.reach * chance))
            self._keep_best([child for parent, _ in found for child in parent.children])

    def worth_a_step(self) -> list[Node]:
        """The nodes whose children are worth a pass of the drafter's model."""
        budget, open_ends = self._budget, self._open_ends()
        if self._shape or self._root in open_ends:
            return open_ends
        gains = {}
        for node in open_ends:
            hope = node.reach * _TYPICAL_CHANCE
            place = sum(other.reach >= hope for other in self._kept)
            if place < budget.max_nodes and (gain := hope - budget.min_confidence(place)) >= 0:
                gains[node] = gain
        return list(gains) if sum(gains.values()) >= budget.min_step_gain else []

    def proposal(self, steps: int = 0) -> Proposal:
        index = {self._root: ROOT} | {node: i for i, node in enumerate(self._kept)}
        tokens = tuple(node.path[-1] for node in self._kept)
        parents = tuple(index[node.parent] for node in self._kept if node.parent)
        return Proposal(TokenTree(tokens, parents), tuple(node.chance for node in self._kept), steps)

    def learn(self, committed: Sequence[int]) -> None:
        """Tell the calibration how every guess along the true path fared, those left out of the proposal included."""
        node: Node | None = self._root
        for token in committed:
            if not node or not node.calibration:
                break
            for child in node.children:
                node.calibration.observe(child.ranks[-1], child.confidence, child.path[-1] == token)
            node = next((child for child in node.children if child.path[-1] == token), None)

    def _keep_best(self, new: list[Node]) -> None:
        budget = self._budget
        if self._shape:
            self._kept = [*self._kept, *(node for node in new if node.ranks in self._shape)][: budget.max_nodes]
            return
        # The sort is stable, and a child's reach is at most its parent's, so parents stay in front.
        best = sorted([*self._kept, *new], key=lambda node: -node.reach)[: budget.max_nodes]
        enough = [node.reach >= budget.min_confidence(index) for index, node in enumerate(best)]
        self._kept = best[: [*enough, False].index(False)]

    def _open_ends(self) -> list[Node]:
        if not self._root.calibration:
            return [self._root] if self._budget else []
        return [
            node
            for node in self._kept
            if not node.calibration
            and len(node.ranks) < self._budget.max_depth
            and node.path[-1] not in self._stop_ids
            and (not self._shape or node.ranks in self._shape_parents)
        ]
