"""One tree of tokens, as a runner takes it. Between the programs, trees travel packed: see packed_trees.py."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache

from draftwire.errors import require

ROOT = -1


@dataclass(slots=True, unsafe_hash=True)  # it never changes, but a frozen one takes three times as long to make
class TokenTree:
    """Parents come before their children. `ROOT` is the last committed token."""

    tokens: tuple[int, ...] = ()
    parents: tuple[int, ...] = ()

    @classmethod
    def chain(cls, tokens: Sequence[int]) -> "TokenTree":
        return cls(tuple(tokens), tuple(range(ROOT, len(tokens) - 1)))

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def depths(self) -> tuple[int, ...]:
        return depths_of(self.parents)

    @property
    def is_chain(self) -> bool:
        return is_chain(self.parents)

    def tokens_to(self, node: int) -> list[int]:
        """Those on the path to a node, its own included."""
        return [self.tokens[each] for each in path_to(node, self.parents)]

    def follow(self, tokens: Sequence[int]) -> list[int]:
        """The nodes of the longest path that spells a beginning of `tokens`."""
        path: list[int] = []
        last = ROOT
        for node, parent in enumerate(self.parents):
            if parent == last and len(path) < len(tokens) and self.tokens[node] == tokens[len(path)]:
                path.append(node)
                last = node
        return path


NO_TREE = TokenTree()


@lru_cache(1024)  # small trees come in few shapes
def depths_of(parents: tuple[int, ...]) -> tuple[int, ...]:
    """How many tokens are on the path to each node, its own included."""
    depths: list[int] = []
    for parent in parents:
        if not ROOT <= parent < len(depths):
            raise ValueError("a branch node must come after its parent")
        depths.append(1 if parent == ROOT else depths[parent] + 1)
    return tuple(depths)


def path_to(node: int, parents: Sequence[int]) -> list[int]:
    """The node's ancestors from the top down, and then the node. Empty for ROOT."""
    path = []
    while node != ROOT:
        path.append(node)
        node = parents[node]
    return path[::-1]


def is_chain(parents: tuple[int, ...]) -> bool:
    return not parents or depths_of(parents)[-1] == len(parents)


def validate_tokens(tokens: Iterable[int], vocab_size: int, where: str) -> None:
    stray = next((token for token in tokens if not 0 <= token < vocab_size), None)
    require(stray is None, f"token id {stray} in {where} is outside the vocabulary of {vocab_size}")
