"""The nodes of a batch's trees while they grow."""

from dataclasses import dataclass

import numpy as np

from draftwire.packed_trees import Bools, Floats, Ints, PackedTrees
from draftwire.tree import ROOT

NOT_RUN = -1


@dataclass(slots=True)
class Nodes:
    """Columns, in which the roots come first, one for each sequence, and parents before their children."""

    owners: Ints  # the sequence, by its place in the batch
    links: Ints  # the parent
    tokens: Ints
    depths: Ints
    chances: Floats  # that the accepted path reaches the node
    outcomes: Ints  # the node that the target's running pass must end on for this one to be of use; else the root
    bins: Ints  # this and the next are for the calibration
    estimates: Floats
    runs: Ints  # how many nodes the model had run before this one, or NOT_RUN

    @classmethod
    def roots(cls, count: int) -> "Nodes":
        places, zeros, ones = np.arange(count), np.zeros(count, np.int64), np.ones(count)
        return cls(
            owners=places,
            links=zeros + ROOT,
            tokens=zeros,
            depths=zeros,
            chances=ones,
            outcomes=places,
            bins=zeros,
            estimates=ones,
            runs=zeros + NOT_RUN,
        )

    def __len__(self) -> int:
        return len(self.links)

    def extend(self, new: "Nodes") -> None:
        for name in self.__slots__:
            setattr(self, name, np.concatenate([getattr(self, name), getattr(new, name)]))

    def path_to(self, node: int) -> list[int]:
        path: list[int] = []
        while self.links[node] != ROOT:
            path.insert(0, int(self.tokens[node]))
            node = self.links[node]
        return path

    def packed(self, trees: int, kept: Bools) -> tuple[PackedTrees, Ints]:
        """`kept` leaves out the roots. Also gives which of these nodes each of the trees' is."""
        chosen = kept.nonzero()[0]
        links = np.where(kept, kept.cumsum() - 1, ROOT)[self.links[chosen]]
        packed, order = PackedTrees.from_links(
            trees, self.owners[chosen], self.tokens[chosen], links, self.chances[chosen]
        )
        return packed, chosen[order]
