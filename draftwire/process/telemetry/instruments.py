"""Counters and histograms that are plain numbers until they are scraped.

prometheus_client's own take a lock for each change, and every round makes a dozen. Here only the event loop writes.
"""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate

from prometheus_client.utils import floatToGoString


class Counter:
    def __init__(self) -> None:
        self.value: float = 0
        self.by_labels: dict[tuple[str, ...], Counter] = {}

    def inc(self, amount: float = 1) -> None:
        self.value += amount

    def labels(self, *values: object) -> "Counter":
        return self.by_labels.setdefault(tuple(map(str, values)), Counter())


class Histogram:
    def __init__(self, bounds: Sequence[float]) -> None:
        self.sum = 0.0
        self._bounds = bounds
        self._counts = [0] * (len(bounds) + 1)

    def observe(self, amount: float, times: int = 1) -> None:
        self._counts[bisect_left(self._bounds, amount)] += times
        self.sum += amount * times

    def buckets(self) -> list[tuple[str, float]]:
        """Each bound, and how many amounts were no greater."""
        names = [*map(floatToGoString, self._bounds), "+Inf"]
        return list(zip(names, accumulate(self._counts), strict=True))
