"""Turns a drafter's own confidence into the chance that the target agrees, by counting how often it did."""

_BINS = 10
_PRIOR = 6.0  # the drafter's own word counts as this many observations
_MEMORY = 400.0  # observations in a bin, beyond which the old ones fade


class Calibration:
    """First guesses and later ones are counted apart: at the same confidence, they are not right equally often."""

    def __init__(self) -> None:
        self._seen = [0.0] * 2 * _BINS
        self._surplus = [0.0] * 2 * _BINS  # acceptances, less the confidences that were given for them

    def chance(self, rank: int, confidence: float) -> float:
        index = _bin(rank, confidence)
        correction = self._surplus[index] / (self._seen[index] + _PRIOR)
        return min(max(confidence + correction, confidence / 100), 1.0)

    def observe(self, rank: int, confidence: float, accepted: bool) -> None:
        index, kept = _bin(rank, confidence), 1 - 1 / _MEMORY
        self._seen[index] = self._seen[index] * kept + 1
        self._surplus[index] = self._surplus[index] * kept + accepted - confidence


def _bin(rank: int, confidence: float) -> int:
    # Later guesses crowd near zero, so their bins are finer there.
    return (
        _BINS + min(int((2 * confidence) ** 0.5 * _BINS), _BINS - 1)
        if rank
        else min(int(confidence * _BINS), _BINS - 1)
    )
