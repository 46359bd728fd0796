"""A bound on the time lost to trying something that may not pay."""


class Allowance:
    """A balance of milliseconds, which each try adds to or takes from. `share` of the passing time pays off a debt.

    Trying only while there is none loses no more than that share in the long run, however bad the tries are. It holds
    at most the time of `most_rounds`, so a good spell is soon forgotten.
    """

    def __init__(self, share: float, most_rounds: float) -> None:
        self._share = share
        self._most_rounds = most_rounds
        self._ms = 0.0

    def __bool__(self) -> bool:
        return self._ms >= 0

    @property
    def debt_ms(self) -> float:
        return -self._ms

    def pass_round(self, round_ms: float, streams: float) -> None:
        """That many of the streams in a pass report it, and its time counts once."""
        if self._ms < 0:
            self._ms += self._share * round_ms / streams
        else:
            self._ms = min(self._ms, self._most_rounds * round_ms)

    def settle(self, gain_ms: float) -> None:
        self._ms += gain_ms
