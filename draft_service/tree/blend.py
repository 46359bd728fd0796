"""Mixes a suffix match into a model's guesses, in the proportion that has explained the target's choices best."""

from dataclasses import dataclass

from draft_service.tree.growth import Guesses

_BINS = 8
_LEARNING_RATE = 0.05
_LEAST_SHARE = 0.02  # a share of nothing could never grow
_UNLISTED = 0.25  # of the probability that a model's guesses leave over, what any one other token is taken to have


@dataclass(frozen=True)
class Rival:
    """A match's token, set against a model's guesses."""

    token: int
    strength: float  # the match's own confidence
    model_confidence: float  # in that token

    @classmethod
    def of(cls, match: tuple[int, float], guesses: Guesses) -> "Rival":
        listed = dict(guesses)
        return cls(*match, listed.get(match[0], max(1 - sum(listed.values()), 0.0) * _UNLISTED))


class Blend:
    """A language model copies well by itself and a small head does not, so the share is learned, by match strength."""

    def __init__(self) -> None:
        self._shares = [max(((index + 0.5) / _BINS) ** 6 / 2, _LEAST_SHARE) for index in range(_BINS)]

    def mix(self, guesses: Guesses, rival: Rival) -> Guesses:
        share = self._shares[_bin(rival)]
        mixed = {token: (1 - share) * confidence for token, confidence in guesses}
        mixed[rival.token] = min(share + (1 - share) * rival.model_confidence, 1.0)
        return sorted(mixed.items(), key=lambda guess: -guess[1])

    def observe(self, rival: Rival, token: int) -> None:
        """One step of expectation-maximization: move towards the match's part in having predicted `token`."""
        share = self._shares[_bin(rival)]
        credit = share / (share + (1 - share) * rival.model_confidence) if token == rival.token else 0.0
        self._shares[_bin(rival)] = max(share + _LEARNING_RATE * (credit - share), _LEAST_SHARE)


def _bin(rival: Rival) -> int:
    return min(int(rival.strength * _BINS), _BINS - 1)
