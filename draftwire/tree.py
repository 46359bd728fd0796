"""The token tree, which is the only shape that a proposal has."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from draftwire.errors import InvalidRequestError, require

ROOT = -1

Path = tuple[int, ...]  # the tokens that lead to a node, its own included


@dataclass(frozen=True)
class TokenTree:
    """Parents come before their children. `ROOT` is the last committed token."""

    tokens: tuple[int, ...] = ()
    parents: tuple[int, ...] = ()

    @classmethod
    def chain(cls, tokens: Sequence[int]) -> "TokenTree":
        return cls(tuple(tokens), tuple(range(ROOT, len(tokens) - 1)))

    def __len__(self) -> int:
        return len(self.tokens)

    @cached_property
    def depths(self) -> list[int]:
        """How many tokens are on the path to each node, its own included."""
        depths: list[int] = []
        for parent in self.parents:
            depths.append(1 if parent == ROOT else depths[parent] + 1)
        return depths

    @cached_property
    def paths(self) -> list[Path]:
        paths: list[Path] = []
        for parent, token in zip(self.parents, self.tokens, strict=True):
            paths.append((token,) if parent == ROOT else (*paths[parent], token))
        return paths

    @cached_property
    def _children(self) -> dict[tuple[int, int], int]:
        return {edge: node for node, edge in enumerate(zip(self.parents, self.tokens, strict=True))}

    @property
    def is_chain(self) -> bool:
        return all(parent == node - 1 for node, parent in enumerate(self.parents))

    def child(self, parent: int, token: int) -> int | None:
        return self._children.get((parent, token))

    def follow(self, tokens: Iterable[int]) -> list[int]:
        """The nodes of the longest path that spells a beginning of `tokens`."""
        path: list[int] = []
        for token in tokens:
            if (node := self.child(path[-1] if path else ROOT, token)) is None:
                break
            path.append(node)
        return path

    def subtree(self, nodes: Sequence[int]) -> "TokenTree":
        """These nodes in this order, parents first. A node whose parent is left out hangs from the root."""
        renumbered = {node: index for index, node in enumerate(nodes)}
        parents = [renumbered.get(self.parents[node], ROOT) for node in nodes]
        return TokenTree(tuple([self.tokens[node] for node in nodes]), tuple(parents))

    def below(self, tokens: Sequence[int]) -> list[int]:
        """The nodes that still lie ahead once `tokens` are committed: none, unless a path spells them."""
        path = self.follow(tokens)
        if len(path) < len(tokens):
            return []
        inside = {path[-1] if path else ROOT}
        nodes = []
        for node, parent in enumerate(self.parents):
            if parent in inside:
                inside.add(node)
                nodes.append(node)
        return nodes

    def validate(self, vocab_size: int, max_nodes: int) -> None:
        require(
            len(self.tokens) == len(self.parents),
            f"the tree has {len(self.tokens)} tokens but {len(self.parents)} parents",
        )
        require(len(self) <= max_nodes, f"the tree has {len(self)} nodes; the limit is {max_nodes}")
        for node, parent in enumerate(self.parents):
            if not ROOT <= parent < node:
                raise InvalidRequestError(f"tree node {node} has parent {parent}, which is not -1 or an earlier node")
        validate_tokens(self.tokens, vocab_size, "the tree")
        require(len(self._children) == len(self), "two siblings in the tree hold the same token")


NO_TREE = TokenTree()


def validate_tokens(tokens: Iterable[int], vocab_size: int, where: str) -> None:
    stray = next((token for token in tokens if not 0 <= token < vocab_size), None)
    require(stray is None, f"token id {stray} in {where} is outside the vocabulary of {vocab_size}")
