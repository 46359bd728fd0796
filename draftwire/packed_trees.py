"""The trees of a whole batch in four arrays, so that an operation costs about as much for a hundred as for one."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from draftwire.tree import NO_TREE, ROOT, TokenTree

Ints = NDArray[np.int64]
Floats = NDArray[np.float64]
Bools = NDArray[np.bool_]

NO_INTS: Ints = np.empty(0, np.int64)
NO_FLOATS: Floats = np.empty(0, np.float64)

_TINY = 1e-30
_ODD_NUMBERS = 0x2545F4914F6CDD1D, 0x5851F42D4C957F2D  # for hashing


def ints(values: Sequence[int]) -> Ints:
    return np.array(values, np.int64)


def ranks_within(groups: Ints, scores: Floats) -> Ints:
    """Each item's place in its group, from 0 for the highest score. Of two equal scores the earlier is first."""
    order = np.lexsort((-scores, groups))
    in_order = groups[order]
    ranks = np.empty_like(order)
    ranks[order] = np.arange(len(order)) - in_order.searchsorted(in_order)
    return ranks


@dataclass(frozen=True, eq=False)
class PackedTrees:
    """The nodes lie tree after tree, and parents come before their children."""

    counts: Ints  # [trees]
    tokens: Ints  # [nodes]
    parents: Ints  # [nodes]: counted within the node's own tree, or ROOT
    chances: Floats  # [nodes]: that the accepted path reaches the node

    @classmethod
    def empty(cls, trees: int) -> "PackedTrees":
        return cls(np.zeros(trees, np.int64), NO_INTS, NO_INTS, NO_FLOATS)

    @classmethod
    def of(cls, trees: Sequence[TokenTree]) -> "PackedTrees":
        """With every chance 1."""
        tokens = ints([token for tree in trees for token in tree.tokens])
        parents = ints([parent for tree in trees for parent in tree.parents])
        return cls(ints([len(tree) for tree in trees]), tokens, parents, np.ones(len(tokens)))

    @classmethod
    def joined(cls, parts: Sequence["PackedTrees"]) -> "PackedTrees":
        if len(parts) == 1:
            return parts[0]
        return cls(
            np.concatenate([part.counts for part in parts]),
            np.concatenate([part.tokens for part in parts]),
            np.concatenate([part.parents for part in parts]),
            np.concatenate([part.chances for part in parts]),
        )

    @classmethod
    def from_links(
        cls, trees: int, owners: Ints, tokens: Ints, links: Ints, chances: Floats
    ) -> tuple["PackedTrees", Ints]:
        """Pack nodes that are in any order with parents first. Also gives the order in which they now lie."""
        order = owners.argsort(kind="stable")
        counts = np.bincount(owners, minlength=trees)
        places = np.full(len(order) + 1, ROOT)  # a link of ROOT reads the last
        places[order] = np.arange(len(order)) - (counts.cumsum() - counts).repeat(counts)
        return cls(counts, tokens[order], places[links[order]], chances[order]), order

    def __len__(self) -> int:
        return len(self.counts)

    @property
    def nodes(self) -> int:
        return len(self.tokens)

    @cached_property
    def owners(self) -> Ints:
        """Each node's tree."""
        return np.arange(len(self.counts)).repeat(self.counts)

    @cached_property
    def starts(self) -> Ints:
        """Each tree's first node."""
        starts: Ints = self.counts.cumsum() - self.counts
        return starts

    @cached_property
    def links(self) -> Ints:
        """Each node's parent, counted among all the nodes, or ROOT."""
        return np.where(self.parents == ROOT, ROOT, self.parents + self.starts[self.owners])

    @cached_property
    def depths(self) -> Ints:
        """How many tokens are on the path to each node, its own included."""
        return self.along_paths(np.ones(self.nodes, np.int64))

    def along_paths(self, values: NDArray[Any], combine: np.ufunc = np.add) -> NDArray[Any]:
        """Each node's value, combined with those of all its ancestors."""
        totals = _with_root(values, combine.identity)
        for ancestors in self._ancestors:
            totals = combine(totals, totals[ancestors])
        return totals[:-1]

    def of_parents(self, values: NDArray[Any], at_root: float) -> NDArray[Any]:
        """The value of each node's parent."""
        return _with_root(values, at_root)[self.links]

    def unpacked(self) -> list[TokenTree]:
        if not self.nodes:
            return [NO_TREE] * len(self)
        tokens, parents = tuple(self.tokens.tolist()), tuple(self.parents.tolist())
        spans = zip(self.starts.tolist(), self.counts.cumsum().tolist(), strict=True)
        return [TokenTree(tokens[start:end], parents[start:end]) for start, end in spans]

    def take(self, trees: Sequence[int]) -> "PackedTrees":
        """These trees in this order. An index of -1 gives an empty one."""
        if not self.nodes:
            return PackedTrees.empty(len(trees))
        if list(trees) == list(range(len(self))):
            return self
        wanted = ints(trees)
        counts = _with_root(self.counts, 0)[wanted]
        nodes = np.arange(counts.sum()) + (self.starts[wanted] - counts.cumsum() + counts).repeat(counts)
        return PackedTrees(counts, self.tokens[nodes], self.parents[nodes], self.chances[nodes])

    def replaced(self, places: Sequence[int], others: "PackedTrees") -> "PackedTrees":
        """With `others` in these places, which ascend."""
        if len(places) == len(self):
            return others
        order = np.arange(len(self))
        order[places] = len(self) + np.arange(len(places))
        return PackedTrees.joined([self, others]).take(order.tolist())

    def select(self, kept: Bools) -> "PackedTrees":
        """A node whose parent is left out hangs from the root."""
        if kept.all():
            return self
        links = _with_root(np.where(kept, kept.cumsum() - 1, ROOT), ROOT)[self.links[kept]]
        return PackedTrees.from_links(len(self), self.owners[kept], self.tokens[kept], links, self.chances[kept])[0]

    def with_ancestors(self, kept: Bools) -> Bools:
        marked = _with_root(kept, False)
        for ancestors in self._ancestors:
            marked[ancestors[marked]] = True
        return marked[:-1]

    def within(self, max_nodes: Ints, max_depths: Ints) -> "PackedTrees":
        """The likeliest nodes that keep to each tree's limits."""
        trees = self
        if (trees.counts > max_depths).any():
            trees = trees.select(trees.depths <= max_depths[trees.owners])
        if (trees.counts > max_nodes).any():
            trees = trees.select(ranks_within(trees.owners, trees.chances) < max_nodes[trees.owners])
        return trees

    def agreeing(self, paths: Sequence[Sequence[int]]) -> tuple[Bools, Ints]:
        """Set each tree against the tokens that really followed its root.

        Gives whether each node's path agrees with them as far as both go, and by how many tokens it is the longer.
        """
        lengths = ints([len(path) for path in paths])
        followed = ints([*chain.from_iterable(paths), 0])
        beyond = self.depths - lengths[self.owners]
        places = lengths.cumsum()[self.owners] + np.minimum(beyond, 0) - 1
        right = (beyond > 0) | (followed[places] == self.tokens)
        return self.along_paths(right, np.logical_and), beyond

    def after(self, paths: Sequence[Sequence[int]]) -> "PackedTrees":
        """What is left of each tree once its path has been committed, with the chances that it now has."""
        if not self.nodes or not any(paths):
            return self
        agrees, beyond = self.agreeing(paths)
        new_roots = agrees & (beyond == 0)
        root_chances = np.ones(len(self))
        root_chances[self.owners[new_roots]] = np.maximum(self.chances[new_roots], _TINY)
        rescaled = self.chances / root_chances[self.owners]
        return self.with_chances(rescaled).select(agrees & (beyond > 0))

    def with_chances(self, chances: Floats) -> "PackedTrees":
        trees = PackedTrees(self.counts, self.tokens, self.parents, chances)
        vars(trees).update(vars(self), chances=chances)  # what has been worked out about the shape still holds
        return trees

    def find_in(self, other: "PackedTrees") -> Ints:
        """For each node, the node of `other` that has the same path in the same tree, or -1."""
        if not other.nodes:
            return np.full(self.nodes, -1)
        order = other._path_hashes.argsort()
        found = order[other._path_hashes[order].searchsorted(self._path_hashes) % other.nodes]
        return np.where(other._path_hashes[found] == self._path_hashes, found, -1)

    def faults(self, vocab_size: int, max_nodes: int, chains_only: bool = False) -> dict[int, str]:
        """What is wrong with the trees that a peer has sent, by their indices."""
        # A loop, since most of these checks would each cost numpy more than a whole small tree costs Python.
        nodes = zip(self.tokens.tolist(), self.parents.tolist(), self.chances.tolist(), strict=True)
        faults = {}
        for tree, count in enumerate(self.counts.tolist() if self.nodes else ()):
            own = list(islice(nodes, count))
            if count > max_nodes:
                faults[tree] = f"the tree has too many nodes; the limit is {max_nodes}"
            elif count and (fault := _fault(own, vocab_size, chains_only)):
                faults[tree] = fault
        return faults

    @cached_property
    def _ancestors(self) -> list[Ints]:
        """Each node's ancestor 1, 2, 4, ... levels up, so that a path of n nodes takes log n steps."""
        levels = []
        ancestors = _with_root(self.links, ROOT)
        while ancestors.max() != ROOT:
            levels.append(ancestors)
            ancestors = ancestors[ancestors]
        return levels

    @cached_property
    def _path_hashes(self) -> Ints:
        """Should two paths ever share one, a proposal is a little worse, and that is all."""
        first, second = _ODD_NUMBERS
        mixed = ((self.owners << 10) + self.depths << 32) + self.tokens + 1
        mixed = mixed * first
        return self.along_paths((mixed ^ mixed >> 29) * second)


def _fault(nodes: list[tuple[int, int, float]], vocab_size: int, chains_only: bool) -> str:
    """Of one tree's tokens, parents and chances. Empty for a sound one."""
    edges = set()
    for place, (token, parent, chance) in enumerate(nodes):
        if not ROOT <= parent < place:
            return "a node's parent is not -1 or an earlier node"
        if token >= vocab_size:
            return f"a token id in the tree is outside the vocabulary of {vocab_size}"
        if chains_only and parent != place - 1:
            return "the target verifies only chains"
        if not 0 <= chance <= (1 if parent == ROOT else nodes[parent][2]):
            return "a node's chance is not from 0 to its parent's"
        edges.add((parent, token))
    return "two siblings in the tree hold the same token" if len(edges) < len(nodes) else ""


def _with_root(values: NDArray[Any], at_root: Any) -> NDArray[Any]:
    """A copy with one more value at its end, which is where an index of ROOT reads."""
    extended = np.empty(len(values) + 1, values.dtype)
    extended[:-1] = values
    extended[-1] = at_root
    return extended
