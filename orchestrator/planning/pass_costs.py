"""How long a target's pass takes, by the rows in it."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import pairwise

_KNOTS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 1024, 4096)  # rows
_FIRST_RATE = 0.8  # the start-up timings are the best of several, for one sequence, on an empty cache
_DRIFT_RATE = 0.08
_SHAPE_RATE = 0.03
_SURPRISE = 0.25  # an error that noise seldom explains, from which the shape learns faster
_SURPRISE_RATE = 0.2
_LARGEST_ERROR = 0.3  # one stall must not undo what is known
_ARITHMETIC_SHARE = 0.7  # of the largest pass that was timed, which is taken to grow with the rows from there on


class PassCosts:
    """A rising curve of any shape, straight between knots, times a scale.

    The scale follows a drifting machine quickly. The shape moves slowly, since most knots are seldom observed.
    """

    def __init__(self, measured: Sequence[tuple[int, float]]) -> None:
        """From the target's own timings at start-up: rows and milliseconds, ascending."""
        self.measured = tuple(measured) or ((1, 1.0),)
        self._shape = [_read_off(self.measured, rows) for rows in _KNOTS]
        self._scale = 1.0
        self._passes = 0.0

    def __call__(self, rows: float) -> float:
        knot, beyond = _locate(rows)
        return self._scale * (self._shape[knot] + beyond * (self._shape[knot + 1] - self._shape[knot]))

    def observe(self, rows: float, ms: float, weight: float = 1.0) -> None:
        """Several of the streams in a pass report it, so their weights add up to 1."""
        error = ms / self(rows) - 1
        bounded = weight * min(max(error, -_LARGEST_ERROR), _LARGEST_ERROR)
        self._scale *= 1 + bounded * max(_FIRST_RATE / (1 + self._passes), _DRIFT_RATE)
        self._passes += weight
        change = bounded * (_SURPRISE_RATE if abs(error) > _SURPRISE else _SHAPE_RATE)
        knot, beyond = _locate(rows)
        self._move(knot, change * max(1 - beyond, 0))
        self._move(knot + 1, change * min(beyond, 1))

    def _move(self, knot: int, change: float) -> None:
        """Knots that are in the way move too, since more rows never take less time."""
        shape, step = self._shape, 1 if change > 0 else -1
        ms = shape[knot] = shape[knot] * (1 + change)
        knot += step
        while 0 <= knot < len(shape) and step * (ms - shape[knot]) > 0:
            shape[knot] = ms
            knot += step


class CompiledCosts(PassCosts):
    """For fixed shapes: one cost for a plain pass, and one for all others. Neither says much about the other."""

    def __init__(self, measured: Sequence[tuple[int, float]]) -> None:
        super().__init__(measured)
        self._ms = [self.measured[0][1], self.measured[-1][1]]
        self._seen = [0.0, 0.0]

    def __call__(self, rows: float) -> float:
        return max(self._ms) if rows > 1 else self._ms[0]

    def observe(self, rows: float, ms: float, weight: float = 1.0) -> None:
        kind = rows > 1
        self._seen[kind] += weight
        rate = weight * max(1 / self._seen[kind], _DRIFT_RATE)
        self._ms[kind] += rate * (min(ms, 2 * self._ms[kind]) - self._ms[kind])


def _locate(rows: float) -> tuple[int, float]:
    """The knot at or below, and how far it is from there to the next."""
    knot = min(max(bisect_right(_KNOTS, rows), 1), len(_KNOTS) - 1) - 1
    return knot, (rows - _KNOTS[knot]) / (_KNOTS[knot + 1] - _KNOTS[knot])


def _read_off(measured: Sequence[tuple[int, float]], rows: int) -> float:
    for (few, few_ms), (many, many_ms) in pairwise(measured):
        if few <= rows <= many:
            return few_ms + (many_ms - few_ms) * (rows - few) / (many - few)
    most, most_ms = measured[-1]
    if rows <= most:
        return measured[0][1]
    return most_ms * (1 + _ARITHMETIC_SHARE * (rows / most - 1))
