"""Verification leaves the target's distribution as it is."""

from collections import Counter
from itertools import product

import numpy as np

from draftwire.engine.runner import Capabilities
from draftwire.engine.sampling.sampler import Sampler
from draftwire.sampling import Opening, SamplingParams
from draftwire.tree import TokenTree
from target_service.walk import choose_draw, walk

# Two 8-token models in which the next token depends on the last one alone. They disagree.
TARGET, DRAFT = np.random.default_rng(3).normal(0, 1, (2, 8, 8)).astype(np.float32)
SEEDS, LENGTH = 3000, 3
CHI_SQUARE_LIMIT = 54.05  # 26 degrees of freedom, at p = 0.001


def generate(seed, verify):
    sampler = Sampler(Opening((0,), 1, SamplingParams(seed=seed, top_k=3), frozenset(), 1 + LENGTH))
    while not sampler.finished:
        chain = []
        for _ in range(2):
            chain.append(sampler.guess(DRAFT[[*sampler.tokens, *chain][-1]], chain, 1)[0][0])
        verify(TokenTree.chain(chain), TARGET[[sampler.tokens[-1], *chain]], sampler)
    return tuple(sampler.tokens[1:])


def chi_square(verify):
    weights = np.exp(TARGET) * (np.sort(TARGET)[:, [-3]] <= TARGET)
    step = weights / weights.sum(1, keepdims=True)
    chances = {path: np.prod(step[(0, *path[:-1]), path]) for path in product(range(8), repeat=LENGTH)}
    expected = {path: SEEDS * chance for path, chance in chances.items() if chance}
    counts = Counter(generate(seed, verify) for seed in range(SEEDS))
    assert len(expected) == 27 and counts.keys() <= expected.keys()
    return sum((counts[path] - count) ** 2 / count for path, count in expected.items())


def test_joint_frequencies_fit_the_target():
    assert chi_square(walk) < CHI_SQUARE_LIMIT


def test_one_sampler_has_every_position_before_and_after_min_tokens():
    def is_on_the_device(capabilities, generated):
        opening = Opening((0,) * (1 + generated), 1, SamplingParams(min_tokens=2), frozenset({7}), 9)
        return choose_draw(capabilities, Sampler(opening), TokenTree.chain([1, 2, 3])) is not None

    for full in (False, True):
        capabilities = Capabilities(sampling=True, full_sampling=full)
        assert {is_on_the_device(capabilities, generated) for generated in range(5)} == {full}


def test_a_lenient_verifier_fails_that_test():
    def lenient(tree, logits, sampler):
        plausible = tree.tokens[0] in np.argsort(logits[0])[-2:]
        sampler.commit(tree.tokens[0] if plausible else sampler.sample(logits[0]))

    assert chi_square(lenient) > CHI_SQUARE_LIMIT
