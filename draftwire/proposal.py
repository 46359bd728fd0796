"""What the orchestrator asks of a drafter, and what it gets back. draft.proto describes each field."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from draftwire.errors import DraftwireError, require
from draftwire.hidden_states import HiddenStates
from draftwire.limits import MAX_TREE_NODES
from draftwire.packed_trees import PackedTrees
from draftwire.sampling import OpenedSequence

RankPath = tuple[int, ...]


@dataclass(frozen=True)
class Budget:
    """Bounds on one tree. The default asks for nothing."""

    max_nodes: int = 0
    max_depth: int = 0
    max_children: int = 1
    shape: tuple[RankPath, ...] = ()
    min_chance: float = 0.0
    tokens_per_ms: float = 0.0
    free_ms: float = 0.0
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

    def validate(self) -> None:
        sizes = (self.max_nodes, self.max_depth, self.max_children, len(self.shape))
        require(max(sizes) <= MAX_TREE_NODES, f"a budget's sizes and ranks are limited to {MAX_TREE_NODES}")
        require(not self or self.max_children > 0, "a budget's max_children must be at least 1")
        require(0 <= self.min_chance <= 1, "a budget's min_chance must be from 0 to 1")
        require(self.tokens_per_ms >= 0 and self.free_ms >= 0, "a budget's price and time must be at least 0")
        paths = set(self.shape)
        require(len(paths) == len(self.shape), "the fixed tree lists a path twice")
        for path in self.shape:
            require(path and min(path) >= 0, f"the fixed tree's path {list(path)} must hold ranks from 0 up")
            require(len(path) == 1 or path[:-1] in paths, f"the fixed tree has {list(path)} without {list(path[:-1])}")


@dataclass(frozen=True)
class Proposals:
    """A tree for each of some sequences, which follows the first `bases` of that sequence's tokens."""

    sequences: list[int]
    bases: list[int]
    trees: PackedTrees

    @classmethod
    def joined(cls, parts: Sequence["Proposals"]) -> "Proposals":
        return cls(
            [sequence for part in parts for sequence in part.sequences],
            [base for part in parts for base in part.bases],
            PackedTrees.joined([part.trees for part in parts]),
        )

    def __len__(self) -> int:
        return len(self.sequences)

    def take(self, indices: Sequence[int]) -> "Proposals":
        sequences = [self.sequences[index] for index in indices]
        return Proposals(sequences, [self.bases[index] for index in indices], self.trees.take(indices))

    def ahead_of(self, sequences: Sequence[int], tokens: Sequence[Sequence[int]]) -> PackedTrees:
        """For each sequence, the part of its last tree here that follows from the `tokens` that it now has."""
        if not self.trees.nodes:
            return PackedTrees.empty(len(sequences))
        places = {sequence: index for index, sequence in enumerate(self.sequences)}
        indices = [places.get(sequence, -1) for sequence in sequences]
        paths = [own[self.bases[index] :] if index >= 0 else () for index, own in zip(indices, tokens, strict=True)]
        return self.trees.take(indices).after(paths)


NO_PROPOSALS = Proposals([], [], PackedTrees.empty(0))


@dataclass(frozen=True)
class Ask:
    sequences: list[int]
    budget: Budget
    verifying: Proposals | None = None


@dataclass(frozen=True)
class ProposeOpen:
    sequence: OpenedSequence
    vocab_size: int  # the target's
    max_read_tokens: int = 0


@dataclass
class ProposeRequest:
    opened: list[ProposeOpen] = field(default_factory=list)
    tokens: dict[int, list[int]] = field(default_factory=dict)  # newly committed, by sequence
    hidden_states: list[tuple[int, HiddenStates]] = field(default_factory=list)  # each after its sequence
    asks: list[Ask] = field(default_factory=list)
    closed: list[int] = field(default_factory=list)


@dataclass
class ProposeReply:
    proposals: Proposals = NO_PROPOSALS
    compute_ms: float = 0.0
    errors: dict[int, DraftwireError] = field(default_factory=dict)  # by sequence
