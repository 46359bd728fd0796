"""Growing the trees of a whole batch from a drafter's guesses, one level at a time."""

import time
from collections.abc import Sequence

import numpy as np

from draft_service.tree.calibration import Calibration, classify
from draft_service.tree.matches import match_trees
from draft_service.tree.nodes import NOT_RUN, Nodes
from draft_service.tree.seeds import Seeds, merged
from draft_service.tree.sequence import DraftSequence
from draftwire.engine.sampling.draws import Draws, Guesses
from draftwire.engine.sampling.penalties import draws_for
from draftwire.packed_trees import NO_INTS, Bools, Floats, Ints, PackedTrees, ints, ranks_within
from draftwire.proposal import Budget, RankPath

_TYPICAL_CHANCE = 0.8  # of a node's children together, before the step that would tell
_LEAST_GAIN = 0.02  # tokens, for which a node gets a row in the drafter's step
_WIDTH = 6  # the most rows of one tree in a step, unless its shape is fixed
_LEAST_WEIGHT = 0.1  # however unlikely an outcome is, the nodes beyond it cost the drafter something
_DEAR_TOKENS_PER_MS = 1.0  # of a whole batch, above which suffix matches cost it more time than they gain
_WORTH_MATCHING = 0.4  # the least chance of a guess after which a suffix match is looked for
_FEW_NODES = 16  # a limit below this is likely to be reached


class TreeBuilder:
    """A drafter runs the nodes that are `worth_a_step` and `add`s its guesses after them, until there are none."""

    def __init__(
        self,
        sequences: Sequence[DraftSequence],
        budgets: Sequence[Budget],
        verifying: PackedTrees,
        ahead: Sequence[bool],
        calibration: Calibration,
    ) -> None:
        """`ahead` says for each sequence whether the target is in a pass."""
        self.sequences = sequences
        self.budgets = budgets
        self.bases = [len(sequence.tokens) for sequence in sequences]
        self.rows_left = ints([2 * budget.max_nodes for budget in budgets])  # that the model may run
        self.max_step: int | None = None  # the most nodes of all trees in one step
        rooms = [sequence.opening.max_length - len(sequence.tokens) - 1 for sequence in sequences]
        self.max_depths = np.minimum([budget.max_depth for budget in budgets], rooms)
        self._model_depths = self.max_depths
        self.children = max(budget.max_children for budget in budgets)  # how many guesses `add` can use
        self._max_nodes = ints([budget.max_nodes for budget in budgets])
        self._max_children = ints([budget.max_children for budget in budgets])
        self._min_chances = np.array([budget.min_chance for budget in budgets])
        self._vocab_sizes = ints([sequence.vocab_size for sequence in sequences])
        self._ranks: dict[int, RankPath] = {root: () for root, budget in enumerate(budgets) if budget.shape}
        self._calibration = calibration
        self._started = time.perf_counter()
        self._run = 0

        self.nodes = Nodes.roots(len(sequences))
        self._ahead = any(ahead)
        self._verified: Bools = np.array(ahead)  # for the roots and seeds: the target's running pass has the node
        self._seeds: list[Seeds] = []
        is_time_dear = sum(budget.tokens_per_ms for budget in budgets) > _DEAR_TOKENS_PER_MS
        self._matchers = [each.matcher(budget, is_time_dear) for each, budget in zip(sequences, budgets, strict=True)]
        roots = self.nodes.owners
        matches = self._matches_after(roots) if any(self._matchers) else PackedTrees.empty(len(sequences))
        if verifying.nodes or matches.nodes:
            trees, verified = merged(verifying, matches)
            self._seeds.append(Seeds(self.nodes, roots, trees, calibration))
            self._verified = np.concatenate([self._verified, verified])
            if self._ahead:
                self._seeds[0].find_outcomes(self._verified)

    def with_likely_seeds(self, step: Ints, least_chance: float) -> Ints:
        """A step's nodes, and the seeds below them that are worth running in the same step, by sequence."""
        if not self._seeds or not len(seeds := np.concatenate([each.below(step) for each in self._seeds])):
            return step
        nodes = self.nodes
        is_likely = self._is_verified(seeds) | (nodes.chances[seeds] >= least_chance)
        seeds = seeds[is_likely & (nodes.depths[seeds] < self.max_depths[nodes.owners[seeds]])]
        if len(seeds) > self.rows_left.min():
            seeds = seeds[ranks_within(nodes.owners[seeds], -1.0 * seeds) < self.rows_left[nodes.owners[seeds]]]
        if self.max_step and len(step) + len(seeds) > self.max_step:
            seeds = np.sort(seeds)[: self.max_step - len(step)]  # parents have the lower numbers
        self.rows_left -= np.bincount(nodes.owners[seeds], minlength=len(self.sequences))
        together: Ints = np.concatenate([step, seeds])
        return together[nodes.owners[together].argsort(kind="stable")]

    def draws(self, nodes: Ints, rows: Sequence[int] | None = None) -> Draws:
        """For the token after each of these nodes, from these rows of logits, or else from one row for each."""
        sequences = [self.sequences[owner] for owner in self.nodes.owners[nodes].tolist()]
        depths = self.nodes.depths[nodes].tolist()
        return draws_for(sequences, rows or range(len(nodes)), depths, lambda draw: self.nodes.path_to(nodes[draw]))

    def parent_runs(self, nodes: Ints) -> list[int]:
        """Where each node's parent stands among all the nodes that `add` has been given."""
        runs: list[int] = self.nodes.runs[self.nodes.links[nodes]].tolist()
        return runs

    def without_cache(self, roots: Ints, depths: int) -> Ints:
        """For a model that has a row for each root and depth, and runs no node. Gives each sequence's first row."""
        self.rows_left = 2 * self._max_nodes
        self._model_depths = np.minimum(self.max_depths, depths)
        first_rows = np.zeros(len(self.sequences), np.int64)
        first_rows[roots] = depths * np.arange(len(roots))
        return first_rows

    def add(self, parents: Ints, guesses: Guesses) -> None:
        """Take in what the model says after each of these nodes."""
        nodes = self.nodes
        nodes.runs[parents] = np.arange(self._run, self._run + len(parents))
        self._run += len(parents)
        owners = nodes.owners[parents]
        usable = (guesses.tokens >= 0) & (guesses.tokens < self._vocab_sizes[owners, None])
        usable &= np.arange(guesses.tokens.shape[1]) < self._max_children[owners, None]
        best_matches = np.zeros(len(parents))
        for seeds in self._seeds:
            seeds.judge(parents, guesses, usable, best_matches)
        if self._ranks:
            self._keep_to_shapes(parents, usable)

        rows, ranks = usable.nonzero()
        links = parents[rows]
        bins, estimates = classify(ranks, guesses.confidences[usable], -best_matches[rows] if self._seeds else None)
        outcomes = nodes.outcomes[links]
        if self._ahead:
            is_outcome = self._is_verified(links)
            outcomes = np.where(is_outcome, len(nodes) + np.arange(len(links)), outcomes)
        children = Nodes(
            owners=owners[rows],
            links=links,
            tokens=guesses.tokens[usable],
            depths=nodes.depths[links] + 1,
            chances=nodes.chances[links] * self._calibration.chances(bins, estimates),
            outcomes=outcomes,
            bins=bins,
            estimates=estimates,
            runs=np.full(len(links), NOT_RUN),
        )
        nodes.extend(children)
        if any(self._matchers):  # a copied span may also begin with a token that the model has guessed
            likely = len(nodes) - len(children) + (children.chances >= _WORTH_MATCHING).nonzero()[0]
            if len(likely) and (matches := self._matches_after(likely)).nodes:
                self._seeds.append(Seeds(nodes, likely, matches, self._calibration))

    def worth_a_step(self, step_ms: float) -> Ints:
        """The nodes whose children are worth one more step of the model, by sequence; or none."""
        nodes, first = self.nodes, len(self.sequences)
        ends = first + ((nodes.runs[first:] == NOT_RUN) & (nodes.runs[nodes.links[first:]] != NOT_RUN)).nonzero()[0]
        owners = nodes.owners[ends]
        is_fixed = self._min_chances[owners] == 0
        gains = _TYPICAL_CHANCE * nodes.chances[ends] - self._least_chances(ends, owners)
        wanted = (nodes.depths[ends] < self._model_depths[owners]) & (is_fixed | (gains >= _LEAST_GAIN))
        ends, owners, gains, is_fixed = ends[wanted], owners[wanted], gains[wanted], is_fixed[wanted]
        if not len(ends):
            return NO_INTS

        widths = np.where(is_fixed, self.rows_left[owners], np.minimum(self.rows_left[owners], _WIDTH))
        wanted = (ranks_within(owners, gains) < widths) & self._can_go_on(ends, owners)
        if self.max_step and wanted.sum() > self.max_step:  # the others wait for the next step
            wanted &= ranks_within(wanted.astype(np.int64), gains) < self.max_step
        ends, owners = ends[wanted], owners[wanted]
        if not is_fixed[wanted].any() and gains[wanted].sum() < self._price(step_ms):
            return NO_INTS
        self.rows_left -= np.bincount(owners, minlength=first)
        by_sequence: Ints = ends[owners.argsort(kind="stable")]
        return by_sequence

    def proposals(self) -> PackedTrees:
        nodes, first = self.nodes, len(self.sequences)
        weights = np.maximum(nodes.chances[nodes.outcomes], _LEAST_WEIGHT)
        kept = nodes.chances >= self._min_chances[nodes.owners] * weights
        if self._ahead:  # a node of the running pass, or its outcome, is of use only as the way to another
            everything = np.arange(len(kept))
            kept &= ~self._is_verified(everything) & (nodes.outcomes != everything)
            while not kept[nodes.links[first:][kept[first:]]].all():
                kept[nodes.links[first:][kept[first:]]] = True
        kept[:first] = False
        return nodes.packed(first, kept)[0].within(self._max_nodes, self.max_depths)

    def learn(self) -> list[bool]:
        """Tell the calibration how each guess on the true path fared. Gives whether each first guess was right."""
        trees, nodes = self.nodes.packed(len(self.sequences), self.nodes.depths > 0)
        paths = [sequence.tokens[base:] for sequence, base in zip(self.sequences, self.bases, strict=True)]
        right, beyond = trees.agreeing(paths)
        judged = trees.of_parents(right, True) & (beyond <= 0)
        self._calibration.observe(self.nodes.bins[nodes[judged]], self.nodes.estimates[nodes[judged]], right[judged])
        firsts = judged & (trees.depths == 1) & (self.nodes.runs[trees.owners] != NOT_RUN)
        best = ranks_within(trees.owners[firsts], trees.chances[firsts]) == 0
        return list(right[firsts][best].tolist())

    def _matches_after(self, tops: Ints) -> PackedTrees:
        matches, owners = [], self.nodes.owners[tops].tolist()
        for top, owner in zip(tops.tolist(), owners, strict=True):
            matcher = self._matchers[owner]
            matches.append(matcher.matches(self.nodes.path_to(top), self.budgets[owner].max_depth) if matcher else [])
        return match_trees(matches, [self.budgets[owner] for owner in owners])

    def _keep_to_shapes(self, parents: Ints, usable: Bools) -> None:
        """Children are numbered in the order of `usable.nonzero()`."""
        child = len(self.nodes)
        for row, rank in np.argwhere(usable).tolist():
            if (above := self._ranks.get(parents[row])) is not None:
                if (*above, rank) not in self.budgets[self.nodes.owners[parents[row]]].shape:
                    usable[row, rank] = False
                    continue
                self._ranks[child] = (*above, rank)
            child += 1

    def _can_go_on(self, ends: Ints, owners: Ints) -> list[bool]:
        """Not past a stop token, nor past a leaf of a fixed shape."""
        going_on = []
        for node, owner, token in zip(ends.tolist(), owners.tolist(), self.nodes.tokens[ends].tolist(), strict=True):
            is_leaf = node in self._ranks and all(path[:-1] != self._ranks[node] for path in self.budgets[owner].shape)
            going_on.append(not is_leaf and token not in self.sequences[owner].opening.stop_token_ids)
        return going_on

    def _least_chances(self, ends: Ints, owners: Ints) -> Floats:
        """That a child of each of these nodes needs, to be verified."""
        nodes = self.nodes
        least: Floats = self._min_chances[owners]
        if self._ahead:
            least *= np.maximum(nodes.chances[nodes.outcomes[ends]], _LEAST_WEIGHT)
        elif least.any() and self._max_nodes.min() < _FEW_NODES:  # it must also push another node out
            is_last = ranks_within(nodes.owners, nodes.chances) == self._max_nodes[nodes.owners]
            last_chances = np.zeros(len(self.sequences))
            last_chances[nodes.owners[is_last]] = nodes.chances[is_last]
            least = np.maximum(least, last_chances[owners])
        return least

    def _price(self, step_ms: float) -> float:
        """In tokens, of one more step."""
        ends_ms = 1e3 * (time.perf_counter() - self._started) + step_ms
        return sum(budget.tokens_per_ms * min(max(ends_ms - budget.free_ms, 0), step_ms) for budget in self.budgets)

    def _is_verified(self, nodes: Ints) -> Bools:
        return np.append(self._verified, False).take(nodes, mode="clip")
