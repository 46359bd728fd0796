"""From a pass's logits to tokens: the walk along the proposed trees."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch

from draftwire.engine.sampling.draws import NO_TOKEN, Draws, Picks, Sampler
from draftwire.logprobs import TokenLogprobs
from draftwire.tree import ROOT, TokenTree, depths_of
from target_service.sequence import TargetSequence

Sample = Callable[[torch.Tensor, Draws], Picks]
TokenAt = Callable[[int, list[int]], int]  # given a row of the logits, and the tokens on the path to it


@dataclass(slots=True)
class Walk:
    """Where one tree's walk went."""

    tokens: list[int]
    nodes: list[int]  # that hold those tokens. The last is ROOT if no node holds its token.
    logprobs: list[TokenLogprobs] | None = None


class Walker:
    """On lists, and not on arrays: just after a pass the caches are cold, and each array operation costs 10 µs."""

    def __init__(
        self, sampler: Sampler, logits: torch.Tensor, sequences: Sequence[TargetSequence], trees: Sequence[TokenTree]
    ) -> None:
        """`logits` begin with a row for the first root, its nodes, the second root, and so on."""
        self._sampler = sampler
        self._logits = logits if sampler.on_device else logits.float().cpu()
        self._sequences = sequences
        self._trees = trees
        self._row_counts = [1 + len(tree.tokens) for tree in trees]
        self._root_rows = list(accumulate(self._row_counts, initial=0))

    def walk_together(self, places: Sequence[int], sample: Sample | None = None) -> dict[int, Walk]:
        """For sequences that have no grammar. A device draws at every row in one call, which is `sample` if given."""
        if not (places and self._sampler.on_device):
            return {place: self.walk_alone(place) for place in places}
        picks = (sample or self._sampler.sample)(self._logits, self._draws_at_every_row())
        drawn: list[int] = picks.tokens.tolist()

        def token_at(row: int, path: list[int]) -> int:
            return drawn[row]

        return {place: self._walk(place, token_at, picks.logprobs) for place in places}

    def walk_alone(self, place: int) -> Walk:
        """It draws only at the rows that it reaches. A grammar's mask can take seconds, so give that a thread."""
        sequence = self._sequences[place]
        constraint, logprobs = sequence.constraint, {}

        def token_at(row: int, path: list[int]) -> int:
            position = len(sequence.tokens) + len(path)
            draws = Draws([row], [sequence.opening.sampling], [position])
            if sequence.penalties:
                draws.edits = [sequence.penalties.edits([0], [path])]
            if constraint:
                draws.allowed = {0: constraint.allowed()}
            picks = self._sampler.sample(self._logits, draws)
            token: int = picks.tokens.item()
            if picks.logprobs:
                logprobs[row] = picks.logprobs[0]
            if constraint and token != NO_TOKEN and not sequence.ends_at(token, position + 1):
                constraint.commit(token)
            return token

        return self._walk(place, token_at, logprobs)

    def _walk(self, place: int, token_at: TokenAt, logprobs: Mapping[int, TokenLogprobs]) -> Walk:
        """Draw at the root, go on to the child that holds that token, and so on. `logprobs` are by row.

        A proposal decides how far the walk goes, and has no say in any token.
        """
        sequence, tree, root = self._sequences[place], self._trees[place], self._root_rows[place]
        token, parent = token_at(root, []), ROOT
        tokens, nodes = [token], [ROOT]
        for node, proposed in enumerate(tree.tokens):
            if proposed == token and tree.parents[node] == parent:
                nodes[-1] = parent = node
                if sequence.ends_at(token, len(sequence.tokens) + len(tokens)):
                    break
                token = token_at(root + 1 + node, tokens)
                tokens.append(token)
                nodes.append(ROOT)
        if root not in logprobs:
            return Walk(tokens, nodes)
        rows = [root + 1 + node for node in (ROOT, *nodes[:-1])]
        return Walk(tokens, nodes, [logprobs[row] for row in rows if row in logprobs])

    def _draws_at_every_row(self) -> Draws:
        positions: list[int] = []
        edits = []
        for sequence, tree in zip(self._sequences, self._trees, strict=True):
            # Under a grammar these draws go unused, and another thread is reading the penalties.
            if sequence.penalties and not sequence.opening.constrained:
                paths = [tree.tokens_to(node) for node in range(ROOT, len(tree))]
                edits.append(sequence.penalties.edits(range(len(positions), len(positions) + len(paths)), paths))
            positions.append(length := len(sequence.tokens))
            for depth in depths_of(tree.parents):
                positions.append(length + depth)
        params = [sequence.opening.sampling for sequence in self._sequences]
        return Draws(range(len(positions)), params, positions, edits, counts=self._row_counts)
