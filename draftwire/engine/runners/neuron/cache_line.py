"""Which slot of a sequence's cache on Neuron holds which token.

A key has its position rotated into it, so slots may be in any order. A call's rows take the lowest free slots, and its
mask says which of the others they read. So the accepted path of a tree stays where it was written, and the next call
fills the gaps that the other nodes left. For a chain, each token's slot is simply its position.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from draftwire.engine.runners.unpaged import Held
from draftwire.tree import ROOT, TokenTree

FREE, VISIBLE, HIDDEN = 0, 1, 2  # the values of a mask


@dataclass(frozen=True)
class Step:
    """One sequence's part of a call. Its rows are depth-first, so their positions alone give the shape of the tree."""

    rows: list[int]  # counted through the trunk and then the branch
    tokens: list[int]
    positions: list[int]
    mask: NDArray[np.int64]  # up to the last slot that is not free


class CacheLine:
    def __init__(self, number: int, length: int) -> None:
        self.number = number
        self.cached = 0  # tokens of the trunk
        self._slots = np.full(length, FREE, np.int64)  # the trunk's are VISIBLE, and the branch's HIDDEN
        self._node_slots: dict[int, int] = {}

    def lacks_some_of(self, held: Held) -> bool:
        return self.cached + len(self._node_slots) < len(held)

    def prefill(self, length: int) -> None:
        self._slots[:length] = VISIBLE
        self._slots[length:] = FREE
        self.cached = length

    def next_step(self, held: Held, width: int) -> Step:
        """As many of the rows that the cache lacks as one call can take. From now on they count as cached."""
        trunk, branch = held.trunk, held.branch
        trunk_rows = range(self.cached, min(len(trunk), self.cached + width))
        waiting = [node for node in range(len(branch)) if node not in self._node_slots]
        # All rows share one mask, so they must hang from the same cached node.
        anchor = branch.parents[waiting[0]] if waiting else ROOT
        nodes = list(islice(_depth_first(branch, waiting, anchor), width - len(trunk_rows)))
        step = Step(
            [*trunk_rows, *(len(trunk) + node for node in nodes)],
            [*(trunk[row] for row in trunk_rows), *(branch.tokens[node] for node in nodes)],
            [*trunk_rows, *(len(trunk) - 1 + branch.depths[node] for node in nodes)],
            self._mask(branch, anchor),
        )
        self._slots[self._free_slots(len(trunk_rows))] = VISIBLE
        self.cached += len(trunk_rows)
        self.add_nodes(nodes)
        return step

    def add_nodes(self, nodes: Sequence[int]) -> None:
        slots = self._free_slots(len(nodes))
        self._slots[slots] = HIDDEN
        self._node_slots.update(zip(nodes, slots, strict=True))

    def commit(self, path: Sequence[int]) -> None:
        self._slots[list(self._node_slots.values())] = FREE
        self._slots[[self._node_slots[node] for node in path]] = VISIBLE
        self.cached += len(path)
        self._node_slots = {}

    def _free_slots(self, count: int) -> list[int]:
        slots: list[int] = np.flatnonzero(self._slots == FREE)[:count].tolist()
        return slots

    def _mask(self, branch: TokenTree, node: int) -> NDArray[np.int64]:
        mask = self._slots[: np.flatnonzero(self._slots)[-1] + 1].copy()
        while node != ROOT:
            mask[self._node_slots[node]] = VISIBLE
            node = branch.parents[node]
        return mask


def _depth_first(tree: TokenTree, nodes: Sequence[int], top: int) -> Iterator[int]:
    """Those of `nodes` that are reached from `top` through no others."""
    children: dict[int, list[int]] = {}
    for node in reversed(nodes):
        children.setdefault(tree.parents[node], []).append(node)
    stack = children.get(top, [])
    while stack:
        node = stack.pop()
        yield node
        stack += children.get(node, [])
