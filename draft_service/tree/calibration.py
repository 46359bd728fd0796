"""Turns a drafter's own confidence into the chance that the target agrees, by counting how often it did.

Guesses are counted in bins: by the model's confidence, by whether it was the model's first guess, and by what a suffix
match says. A language model copies well by itself and a small head does not, so the bins learn how to weigh the two.
"""

import numpy as np

from draftwire.packed_trees import Bools, Floats, Ints

UNGUESSED, NO_MODEL = -1, -2  # in place of a rank: the model had other guesses, or has not been asked

_STEPS = 10  # of a model's confidence
_MODEL_BINS = 2 * _STEPS + 2
_MATCH_STEPS = 4
_MATCH_BINS = 2 * _MATCH_STEPS + 1
_PRIOR = 6.0  # the drafter's own word counts as this many observations
_MEMORY = 400.0  # observations in a bin, beyond which the old ones fade
_CERTAIN = 0.999  # below 1, so that rounding cannot put a node's chance above its parent's
_IMPOSSIBLE = 1e-6


def classify(ranks: Ints, confidences: Floats, matches: Floats | None = None) -> tuple[Ints, Floats]:
    """Each guess's bin, and its chance before any calibration.

    `matches` has the confidence of a suffix match in the same token, or less than 0 for one in a sibling.
    """
    # Later guesses crowd near zero, so their bins are finer there.
    steps = np.where(ranks == 0, confidences, 1 + np.sqrt(2 * confidences).clip(max=_CERTAIN))
    bins = (steps * (_STEPS * _CERTAIN)).astype(np.int64)
    if matches is None:
        return bins, confidences
    bins = np.where(ranks < 0, _MODEL_BINS + ranks, bins)
    bins += _MODEL_BINS * (np.ceil(abs(matches) * _MATCH_STEPS).astype(np.int64) + _MATCH_STEPS * (matches < 0))
    mixed = confidences + matches**6 / 2 * ((matches > 0) - confidences)
    return bins, np.where(ranks == NO_MODEL, matches.clip(min=0), mixed)


class Calibration:
    def __init__(self) -> None:
        self._seen = np.zeros(_MODEL_BINS * _MATCH_BINS)
        self._surplus = np.zeros_like(self._seen)  # acceptances, less the estimates that were given for them
        self._corrections = np.zeros_like(self._seen)

    def chances(self, bins: Ints, estimates: Floats) -> Floats:
        """That each guess is accepted, if its parent is."""
        corrected = np.maximum(estimates + self._corrections[bins], estimates / 100 + _IMPOSSIBLE)
        return np.minimum(corrected, _CERTAIN)

    def observe(self, bins: Ints, estimates: Floats, accepted: Bools) -> None:
        counts = np.bincount(bins, minlength=len(self._seen))
        kept = np.exp(-counts / _MEMORY)
        self._seen = self._seen * kept + counts
        self._surplus = self._surplus * kept + np.bincount(bins, accepted - estimates, len(counts))
        self._corrections = self._surplus / (self._seen + _PRIOR)
