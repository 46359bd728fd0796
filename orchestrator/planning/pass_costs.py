"""How long a target's pass takes, by the sequences and nodes in it."""

from bisect import bisect_right
from collections.abc import Sequence
from typing import Protocol

import numpy as np

from draftwire.packed_trees import Floats

_KNOTS = (*range(1, 9), 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024, 4096, 65536)  # rows
_FIRST_RATE = 0.8  # the start-up timings are the best of several, for one sequence, on an empty cache
_DRIFT_RATE = 0.08
_SHAPE_RATE = 0.03
_SURPRISE = 0.25  # an error that noise seldom explains, from which the shape learns faster
_SURPRISE_RATE = 0.2
_LARGEST_ERROR = 0.3  # one stall must not undo what is known
_ARITHMETIC_SHARE = 0.7  # of the largest pass that was timed, which is taken to grow with the rows from there on


class PassCosts(Protocol):
    def ms(self, sequences: int, nodes: float) -> float: ...

    def curve(self, sequences: int, nodes: Floats) -> Floats:
        """`ms` for many numbers of nodes at once."""

    def observe(self, sequences: int, nodes: int, ms: float) -> None: ...


class RowCosts:
    """A rising curve of any shape over the rows, straight between knots, times a scale.

    The scale follows a drifting machine quickly. The shape moves slowly, since most knots are seldom observed.
    """

    def __init__(self, measured: Sequence[tuple[int, float]]) -> None:
        """From the target's own timings at start-up: rows and milliseconds, ascending."""
        rows, ms = zip(*measured, strict=True)
        self._shape = [float(np.interp(knot, rows, ms)) for knot in _KNOTS if knot <= rows[-1]]
        self._shape += [ms[-1] * (1 + _ARITHMETIC_SHARE * (knot / rows[-1] - 1)) for knot in _KNOTS if knot > rows[-1]]
        self._scale = 1.0
        self._passes = 0

    def ms(self, sequences: int, nodes: float) -> float:
        knot, beyond = _locate(sequences + nodes)
        return self._scale * (self._shape[knot] + beyond * (self._shape[knot + 1] - self._shape[knot]))

    def curve(self, sequences: int, nodes: Floats) -> Floats:
        ms: Floats = np.interp(sequences + nodes, _KNOTS, self._shape)
        return self._scale * ms

    def observe(self, sequences: int, nodes: int, ms: float) -> None:
        error = ms / self.ms(sequences, nodes) - 1
        bounded = min(max(error, -_LARGEST_ERROR), _LARGEST_ERROR)
        self._passes += 1
        self._scale *= 1 + bounded * max(_FIRST_RATE / self._passes, _DRIFT_RATE)
        change = bounded * (_SURPRISE_RATE if abs(error) > _SURPRISE else _SHAPE_RATE)
        knot, beyond = _locate(sequences + nodes)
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


class CompiledCosts:
    """For fixed shapes: for each size of batch, one cost for a plain pass and one for all others."""

    def __init__(self, measured: Sequence[tuple[int, float]]) -> None:
        self._first = measured[0][1], measured[-1][1]
        self._seen: dict[tuple[int, bool], tuple[float, int]] = {}  # the time, and the passes that it rests on

    def ms(self, sequences: int, nodes: float) -> float:
        plain, full = (self._seen.get(_shape(sequences, kind), (self._first[kind], 0))[0] for kind in (False, True))
        return plain + max(full - plain, 0) * min(nodes, 1)

    def curve(self, sequences: int, nodes: Floats) -> Floats:
        ms: Floats = np.interp(nodes, [0, 1], [self.ms(sequences, 0), self.ms(sequences, 1)])
        return ms

    def observe(self, sequences: int, nodes: int, ms: float) -> None:
        known, passes = self._seen.get(shape := _shape(sequences, nodes > 0), (ms, 0))
        rate = max(1 / (passes + 1), _DRIFT_RATE)
        self._seen[shape] = known + rate * (min(ms, 2 * known) - known), passes + 1


def _locate(rows: float) -> tuple[int, float]:
    """The knot at or below, and how far it is from there to the next."""
    knot = min(max(bisect_right(_KNOTS, rows), 1), len(_KNOTS) - 1) - 1
    return knot, (rows - _KNOTS[knot]) / (_KNOTS[knot + 1] - _KNOTS[knot])


def _shape(sequences: int, has_nodes: bool) -> tuple[int, bool]:
    """Batches are compiled for powers of two."""
    return (sequences - 1).bit_length(), has_nodes
