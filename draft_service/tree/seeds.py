"""Nodes that trees have before the model has guessed them: suffix matches, and what the target is verifying."""

import numpy as np

from draft_service.tree.calibration import NO_MODEL, UNGUESSED, Calibration, classify
from draft_service.tree.nodes import NOT_RUN, Nodes
from draftwire.engine.sampling.draws import Guesses
from draftwire.packed_trees import Bools, Floats, Ints, PackedTrees
from draftwire.tree import ROOT


class Seeds:
    """Trees that hang from some of the nodes, and get better chances as the model runs their parents."""

    def __init__(self, nodes: Nodes, tops: Ints, trees: PackedTrees, calibration: Calibration) -> None:
        """Adds each tree to `nodes`, below its one of `tops`. Its `chances` are its match's own, given the parent."""
        self.places = slice(len(nodes), len(nodes) + trees.nodes)
        self._nodes = nodes
        self._trees = trees
        self._calibration = calibration
        above = tops[trees.owners]
        self._top_chances = nodes.chances[above]
        bins, estimates = classify(np.full(trees.nodes, NO_MODEL), np.zeros(trees.nodes), trees.chances)
        planted = Nodes(
            owners=nodes.owners[above],
            links=np.where(trees.parents == ROOT, above, len(nodes) + trees.links),
            tokens=trees.tokens,
            depths=nodes.depths[above] + trees.depths,
            chances=self._chances(bins, estimates),
            outcomes=nodes.outcomes[above],
            bins=bins,
            estimates=estimates,
            runs=np.full(trees.nodes, NOT_RUN),
        )
        nodes.extend(planted)

    def find_outcomes(self, verified: Bools) -> None:
        """For seeds that hang from the roots. `verified` says which nodes the target's running pass has."""
        nodes, places = self._nodes, self.places
        is_outcome = verified[nodes.links[places]] & ~verified[places]
        outcomes = self._trees.along_paths(is_outcome * np.arange(places.start, places.stop))
        nodes.outcomes[places] = np.maximum(nodes.outcomes[places], outcomes)

    def below(self, ancestors: Ints) -> Ints:
        """The seeds that descend from any of these nodes."""
        marked = np.zeros(len(self._nodes), bool)
        marked[ancestors] = True
        children = marked[self._nodes.links[self.places]]
        if children.any():
            children = self._trees.along_paths(children, np.logical_or)
        return self.places.start + children.nonzero()[0]

    def judge(self, parents: Ints, guesses: Guesses, usable: Bools, best_matches: Floats) -> None:
        """Take in the model's guesses after these nodes, which it has just run.

        A guess that is a seed is no longer `usable`. `best_matches` rises to the best match's confidence after each.
        """
        nodes = self._nodes
        rows = nodes.runs[nodes.links[self.places]] - nodes.runs[parents[0]]  # of each seed's parent, in `guesses`
        judged = (rows >= 0).nonzero()[0]
        if not len(judged):
            return
        rows, matches = rows[judged], self._trees.chances[judged]
        same = guesses.tokens[rows] == self._trees.tokens[judged, None]
        hits, hit_ranks = same.nonzero()
        usable[rows[hits], hit_ranks] = False

        ranks, confidences = np.full(len(judged), UNGUESSED), np.zeros(len(judged))
        ranks[hits], confidences[hits] = hit_ranks, guesses.confidences[rows[hits], hit_ranks]
        bins, estimates = nodes.bins[self.places], nodes.estimates[self.places]
        bins[judged], estimates[judged] = classify(ranks, confidences, matches)
        nodes.chances[self.places] = self._chances(bins, estimates)
        np.maximum.at(best_matches, rows, matches)

    def _chances(self, bins: Ints, estimates: Floats) -> Floats:
        chances: Floats = self._trees.along_paths(self._calibration.chances(bins, estimates), np.multiply)
        return self._top_chances * chances


def merged(verifying: PackedTrees, matches: PackedTrees) -> tuple[PackedTrees, Bools]:
    """With the chances of `matches`, and 0 elsewhere. Also gives which of the nodes are being verified."""
    if not verifying.nodes:
        return matches, np.zeros(matches.nodes, bool)
    found = matches.find_in(verifying)
    is_new = found < 0
    places = np.where(is_new, verifying.nodes + is_new.cumsum() - 1, found)
    chances = np.zeros(verifying.nodes + np.count_nonzero(is_new))
    chances[places] = matches.chances
    trees, order = PackedTrees.from_links(
        len(verifying),
        owners=np.concatenate([verifying.owners, matches.owners[is_new]]),
        tokens=np.concatenate([verifying.tokens, matches.tokens[is_new]]),
        links=np.concatenate([verifying.links, matches.of_parents(places, ROOT)[is_new]]),
        chances=chances,
    )
    return trees, order < verifying.nodes
