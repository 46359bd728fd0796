"""A bound on the time lost to trying something that may not pay."""

_MOST_ROUNDS = 3.0  # so a good spell is soon forgotten when things turn bad


class Allowance:
    """A balance of milliseconds, which grows by `share` of the time that passes, and by whatever a try gains.

    Trying only while it is positive loses no more than that share in the long run, however bad the tries are.
    """

    def __init__(self, share: float, ms: float = 0.0) -> None:
        self._share = share
        self._ms = ms

    def __bool__(self) -> bool:
        return self._ms >= 0

    def pass_round(self, round_ms: float) -> None:
        self._ms = min(self._ms + self._share * round_ms, _MOST_ROUNDS * round_ms)

    def settle(self, gain_ms: float) -> None:
        self._ms += gain_ms
