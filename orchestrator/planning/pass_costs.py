"""How long a target's pass takes, by the rows in it."""

from collections.abc import Sequence

_SHARPNESS = 3  # memory time and arithmetic overlap, but not perfectly
_LEARNING_RATE = 0.08
_FIRST_RATE = 0.6  # the start-up timings are the best of several, on an empty cache


class PassCosts:
    """A rounded maximum of the time to read the weights and the time to multiply them with every row.

    Two numbers follow a drifting machine far better than a table would, most of whose entries are seldom observed.
    """

    def __init__(self, measured: Sequence[tuple[int, float]]) -> None:
        """From the target's own timings at start-up: rows and milliseconds, ascending."""
        (_, self._weights_ms), (rows, ms) = (measured[0], measured[-1]) if measured else ((1, 1.0), (1, 1.0))
        arithmetic = max(ms**_SHARPNESS - self._weights_ms**_SHARPNESS, (ms / 4) ** _SHARPNESS) ** (1 / _SHARPNESS)
        self._row_ms: float = arithmetic / rows
        self._passes = 0.0

    def __call__(self, rows: int) -> float:
        return float((self._weights_ms**_SHARPNESS + (self._row_ms * rows) ** _SHARPNESS) ** (1 / _SHARPNESS))

    def observe(self, rows: int, ms: float, weight: float = 1.0) -> None:
        """Each of the two numbers takes its share of the blame. One stall must not undo what is known.

        Each of the streams in a pass reports it, so their weights add up to 1.
        """
        rate = weight * max(_FIRST_RATE / (1 + self._passes), _LEARNING_RATE)
        self._passes += weight
        expected = self(rows)
        error = min(max(ms / expected - 1, -0.3), 0.3) * rate
        share = (self._weights_ms / expected) ** _SHARPNESS
        self._weights_ms *= 1 + error * share
        self._row_ms *= 1 + error * (1 - share)
