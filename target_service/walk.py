"""From a pass's logits to tokens: the walk along the proposed trees."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch

from draftwire.engine.sampling.draws import NO_TOKEN, Draws, Picks, Sampler
from draftwire.engine.sampling.penalties import draws_for
from draftwire.logprobs import TokenLogprobs
from draftwire.sampling import SamplingParams
from draftwire.tree import ROOT, TokenTree, depths_of
from target_service.sequence import TargetSequence

Place = tuple[int, int]  # where a token can be drawn: a tree, and one of its nodes or ROOT


@dataclass(slots=True)
class Walk:
    """Where one tree's walk went."""

    tokens: list[int]
    accepted: list[int]  # the nodes that hold all those tokens but the last
    logprobs: list[TokenLogprobs]


class Walker:
    """On lists, and not on arrays: just after a pass the caches are cold, and each array operation costs 10 µs."""

    def __init__(
        self, sampler: Sampler, logits: torch.Tensor, sequences: Sequence[TargetSequence], trees: Sequence[TokenTree]
    ) -> None:
        """`logits` begin with a row for the first root, its nodes, the second root, and so on."""
        self._sampler = sampler
        self._logits = logits
        self._sequences = sequences
        self._trees = trees
        self._root_rows = list(accumulate([1 + len(tree.tokens) for tree in trees], initial=0))
        self._logprobs: dict[Place, TokenLogprobs] = {}

    def walk_together(self, roots: list[int]) -> list[Walk]:
        """For sequences that have no grammar. The roots are in ascending order."""
        if not roots:
            return []
        if self._sampler.on_device or self._root_rows[-1] == len(self._trees):
            return self.follow(roots, self._sampler.sample(self._logits, self.draws_everywhere(roots)))
        return self._walk(roots, self._sample)

    def walk_under_grammar(self, root: int) -> Walk:
        """A mask is worth working out only for the nodes that are reached. It can take seconds, so use a thread."""
        sequence, ended = self._sequences[root], False
        constraint = sequence.constraint
        assert constraint

        def sample(level: list[Place]) -> list[int]:
            nonlocal ended
            if ended:
                return [NO_TOKEN]
            draws = self._draws(level)
            draws.allowed = {0: constraint.allowed()}
            (token,) = self._sample(level, draws)
            ended = token == NO_TOKEN or sequence.ends_at(token, draws.positions[0] + 1)
            if not ended:
                constraint.commit(token)
            return [token]

        return self._walk([root], sample)[0]

    def follow(self, roots: list[int], picks: Picks) -> list[Walk]:
        """Each tree, through the tokens that `draws_everywhere` has given."""
        drawn, logprobs = picks.tokens.tolist(), picks.logprobs
        walks, first = [], 0  # a tree's first draw is its root's
        for root in roots:
            tree, last = self._trees[root], ROOT
            tokens, accepted = [drawn[first]], []
            for node, token in enumerate(tree.tokens):
                if token == tokens[-1] and tree.parents[node] == last:
                    accepted.append(last := node)
                    tokens.append(drawn[first + 1 + node])
            walk = Walk(tokens, accepted, [])
            if first in logprobs:
                draws = [first + 1 + node for node in (ROOT, *accepted)]
                walk.logprobs = [logprobs[draw] for draw in draws if draw in logprobs]
            walks.append(walk)
            first += 1 + len(tree.tokens)
        return walks

    def draws_everywhere(self, roots: list[int]) -> Draws:
        """At each root and at each of its nodes, so that a device makes them all in one call."""
        params: list[SamplingParams] = []
        positions: list[int] = []
        edits = []
        for root in roots:
            sequence, parents = self._sequences[root], self._trees[root].parents
            if sequence.penalties:
                paths = [self._path_to(root, node) for node in range(ROOT, len(parents))]
                edits.append(sequence.penalties.edits(range(len(params), len(params) + len(paths)), paths))
            params += [sequence.opening.sampling] * (1 + len(parents))
            positions.append(length := len(sequence.tokens))
            for depth in depths_of(parents):
                positions.append(length + depth)
        rows: Sequence[int] = range(len(params))
        if len(roots) < len(self._trees):
            rows = [row for root in roots for row in range(self._root_rows[root], self._root_rows[root + 1])]
        return Draws(rows, params, positions, edits)

    def _walk(self, roots: list[int], sample: Callable[[list[Place]], list[int]]) -> list[Walk]:
        """Sample at each root, go on to the child that holds that token, and so on, one level of all trees at a time.

        A proposal decides how far the walk goes, and has no say in any token.
        """
        walks = {tree: Walk([], [], []) for tree in roots}
        level = [(tree, ROOT) for tree in roots]
        while level:
            below = []
            for place, token in zip(level, sample(level), strict=True):
                tree, node = place
                walk = walks[tree]
                walk.tokens.append(token)
                if place in self._logprobs:
                    walk.logprobs.append(self._logprobs[place])
                if (child := self._trees[tree].child(node, token)) is not None:
                    walk.accepted.append(child)
                    below.append((tree, child))
            level = below
        return list(walks.values())

    def _sample(self, places: list[Place], draws: Draws | None = None) -> list[int]:
        picks = self._sampler.sample(self._logits, draws or self._draws(places))
        self._logprobs.update({places[draw]: each for draw, each in picks.logprobs.items()})
        tokens: list[int] = picks.tokens.tolist()
        return tokens

    def _draws(self, places: list[Place]) -> Draws:
        sequences = [self._sequences[tree] for tree, _ in places]
        rows = [self._root_rows[tree] + 1 + node for tree, node in places]
        depths = [0 if node == ROOT else self._trees[tree].depths[node] for tree, node in places]
        return draws_for(sequences, rows, depths, lambda draw: self._path_to(*places[draw]))

    def _path_to(self, tree: int, node: int) -> list[int]:
        path: list[int] = []
        while node != ROOT:
            path.insert(0, self._trees[tree].tokens[node])
            node = self._trees[tree].parents[node]
        return path
