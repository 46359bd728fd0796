"""Verification leaves the target's distribution as it is."""

from collections import Counter
from itertools import product

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from draftwire.engine.sampling.draws import Draws
from draftwire.engine.sampling.host_sampler import HostSampler
from draftwire.sampling import OpenedSequence, Opening, SamplingParams
from draftwire.tree import ROOT, TokenTree
from draftwire.verification import VerifyOpen
from target_service.sequence import TargetSequence
from target_service.walk import Walker
from tests.support.trees import paths_of, token_trees

# Two 8-token models in which the next token depends on the last one alone. They disagree.
TARGET, DRAFT = np.random.default_rng(3).normal(0, 1, (2, 8, 8)).astype(np.float32)
SEEDS, LENGTH = 3000, 3
CHI_SQUARE_LIMIT = 54.05  # 26 degrees of freedom, at p = 0.001


class EveryNodeSampler(HostSampler):
    on_device = True


def start(stop=(), **params):
    opening = Opening((0,), 1, SamplingParams(**params), frozenset(stop), 1 + LENGTH)
    return TargetSequence(None, VerifyOpen(OpenedSequence(0, opening)))


def draw(model, sequences, paths):
    """Each sequence's token after its path."""
    texts = [[*sequence.tokens, *path] for sequence, path in zip(sequences, paths, strict=True)]
    draws = Draws([text[-1] for text in texts], [each.opening.sampling for each in sequences], list(map(len, texts)))
    return HostSampler().sample(torch.tensor(model), draws).tokens.tolist()


def walk(sequences, trees, kind=HostSampler):
    rows = [row for each, tree in zip(sequences, trees, strict=True) for row in (each.tokens[-1], *tree.tokens)]
    walker = Walker(kind(), torch.tensor(TARGET[rows]), sequences, trees)
    return walker.walk_together(range(len(trees))).values()


def generate(verify):
    """Every seed's output, from one batch."""
    sequences = [start(seed=seed, top_k=3) for seed in range(SEEDS)]
    while running := [sequence for sequence in sequences if not sequence.ended]:
        firsts = draw(DRAFT, running, [[]] * len(running))
        seconds = draw(DRAFT, running, [[token] for token in firsts])
        chains = list(map(TokenTree.chain, zip(firsts, seconds, strict=True)))
        for sequence, tokens in zip(running, verify(running, chains), strict=True):
            sequence.commit(tokens)
    return [tuple(sequence.tokens[1:]) for sequence in sequences]


def chi_square(verify):
    weights = np.exp(TARGET) * (np.sort(TARGET)[:, [-3]] <= TARGET)
    step = weights / weights.sum(1, keepdims=True)
    chances = {path: np.prod(step[(0, *path[:-1]), path]) for path in product(range(8), repeat=LENGTH)}
    expected = {path: SEEDS * chance for path, chance in chances.items() if chance}
    counts = Counter(generate(verify))
    assert len(expected) == 27 and counts.keys() <= expected.keys()
    return sum((counts[path] - count) ** 2 / count for path, count in expected.items())


def test_joint_frequencies_fit_the_target():
    assert chi_square(lambda *batch: [each.tokens for each in walk(*batch)]) < CHI_SQUARE_LIMIT


def test_a_lenient_verifier_fails_that_test():
    def lenient(sequences, chains):
        for sequence, chain, own in zip(sequences, chains, draw(TARGET, sequences, [[]] * len(chains)), strict=True):
            plausible = chain.tokens[0] in np.argsort(TARGET[sequence.tokens[-1]])[-2:]
            yield [chain.tokens[0] if plausible else own]

    assert chi_square(lenient) > CHI_SQUARE_LIMIT


@given(st.lists(token_trees(tokens=3), min_size=1, max_size=4), st.integers(0, 999), st.booleans())
def test_a_walk_gives_plain_decodings_tokens_for_as_long_as_its_tree_has_them(trees, seed, on_device):
    params = {"logit_bias": {0: 3, 1: 3, 2: 3, 7: 4}, "frequency_penalty": 0.5, "repetition_penalty": 1.2}
    sequences = [start(stop=[7], min_tokens=2, seed=seed + index, **params) for index in range(len(trees))]
    walks = walk(sequences, trees, EveryNodeSampler if on_device else HostSampler)
    for sequence, tree, walked in zip(sequences, trees, walks, strict=True):
        while not sequence.ended and tuple(sequence.tokens[1:]) in [(), *paths_of(tree)]:
            (plain,) = walk([sequence], [TokenTree()])
            sequence.commit(plain.tokens)
        assert walked.tokens == sequence.tokens[1:]
        assert walked.nodes == [*tree.follow(walked.tokens), ROOT][: len(walked.tokens)]
