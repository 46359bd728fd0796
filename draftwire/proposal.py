"""What the orchestrator asks of a drafter, and what it gets back."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from draftwire.errors import require
from draftwire.limits import MAX_OUTCOMES, MAX_TREE_NODES
from draftwire.tree import NO_TREE, ROOT, TokenTree

RankPath = tuple[int, ...]


@dataclass(frozen=True)
class Budget:
    """Bounds on one proposal, as in draft.proto. The default asks for nothing."""

    max_nodes: int = 0
    max_depth: int = 0
    max_children: int = 1
    min_confidences: tuple[float, ...] = ()
    shape: tuple[RankPath, ...] = ()
    min_step_gain: float = 0.0
    suffix_matches: bool = False

    @classmethod
    def fixed(cls, shape: Sequence[Sequence[int]]) -> "Budget":
        paths = tuple(tuple(path) for path in shape)
        widest = 1 + max((rank for path in paths for rank in path), default=0)
        return cls(len(paths), max(map(len, paths), default=0), widest, shape=paths)

    @classmethod
    def chain(cls, length: int) -> "Budget":
        return cls(length, length)

    def __bool__(self) -> bool:
        return self.max_nodes > 0 and self.max_depth > 0

    def within(self, depth: int) -> "Budget":
        return self if self.max_depth <= depth else replace(self, max_depth=depth)

    def min_confidence(self, index: int) -> float:
        """The least path confidence of the tree's `index`-th best node."""
        return self.min_confidences[min(index, len(self.min_confidences) - 1)] if self.min_confidences else 0.0

    def validate(self) -> None:
        sizes = (self.max_nodes, self.max_depth, self.max_children, len(self.min_confidences), len(self.shape))
        require(max(sizes) <= MAX_TREE_NODES, f"a budget's sizes and ranks are limited to {MAX_TREE_NODES}")
        require(not self or self.max_children > 0, "a budget's max_children must be at least 1")
        require(all(0 <= value <= 1 for value in self.min_confidences), "a budget's confidences must be from 0 to 1")
        require(self.min_step_gain >= 0, "a budget's min_step_gain must be at least 0")
        paths = set(self.shape)
        require(len(paths) == len(self.shape), "the fixed tree lists a path twice")
        for path in self.shape:
            require(path and min(path) >= 0, f"the fixed tree's path {list(path)} must hold ranks from 0 up")
            require(len(path) == 1 or path[:-1] in paths, f"the fixed tree has {list(path)} without {list(path[:-1])}")


NO_BUDGET = Budget()


@dataclass(frozen=True)
class Ahead:
    """Asks for the next round's proposals while the target verifies `tree`, as in draft.proto."""

    tree: TokenTree
    budget: Budget
    outcomes: int
    within_ms: float = 0.0

    def validate(self, vocab_size: int) -> None:
        self.tree.validate(vocab_size, MAX_TREE_NODES)
        self.budget.validate()
        require(1 <= self.outcomes <= MAX_OUTCOMES, f"the outcomes to draft ahead for must be from 1 to {MAX_OUTCOMES}")
        require(self.within_ms >= 0, "the time to draft ahead in must be at least 0")


@dataclass(frozen=True)
class Proposal:
    """A tree, with the drafter's estimate for each node that it is accepted if its parent is."""

    tree: TokenTree = field(default_factory=TokenTree)
    confidences: tuple[float, ...] = ()
    steps: int = 0  # of the drafter's model, in making it

    @cached_property
    def path_confidences(self) -> list[float]:
        """The estimate for each node that the accepted path reaches it."""
        reached: list[float] = []
        for parent, confidence in zip(self.tree.parents, self.confidences, strict=True):
            reached.append(confidence * (1.0 if parent == ROOT else reached[parent]))
        return reached

    def best_first(self) -> list[int]:
        """The nodes by falling path confidence, so that each beginning of the list is a tree."""
        return sorted(range(len(self.tree)), key=lambda node: -self.path_confidences[node])

    def depth_first(self, nodes: Sequence[int]) -> list[int]:
        """The nodes of a tree, each followed by its descendants. Siblings keep the order given."""
        places: dict[int, tuple[int, ...]] = {ROOT: ()}
        for index, node in enumerate(nodes):
            places[node] = (*places[self.tree.parents[node]], index)
        return sorted(nodes, key=places.__getitem__)

    def subtree(self, nodes: Sequence[int]) -> "Proposal":
        return Proposal(self.tree.subtree(nodes), tuple(self.confidences[node] for node in nodes), self.steps)

    def validate(self, vocab_size: int, max_nodes: int) -> None:
        self.tree.validate(vocab_size, max_nodes)
        require(len(self.confidences) == len(self.tree), "the proposal does not have one confidence for each node")
        require(all(0 <= value <= 1 for value in self.confidences), "the proposal has a confidence outside 0 to 1")


NO_PROPOSAL = Proposal(NO_TREE)
