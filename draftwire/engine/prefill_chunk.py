"""How many rows of long prompts join a pass that running streams are waiting for."""

_STRETCH = 3.0  # the most that prompts should multiply the time of such a pass by
_FIRST_SHARE = 8  # until passes have been timed, prompts get this fraction of the most rows
_LEAST_ROWS = 8


class PrefillChunk:
    """A few dozen rows on a CPU, where each costs, and a whole batch on an accelerator, where they are nearly free."""

    def __init__(self, max_rows: int) -> None:
        self._max_rows = max_rows
        self._rows = max_rows / _FIRST_SHARE
        self._decode_seconds = 0.0

    def rows(self, decode_rows: int) -> int:
        """No fewer than the streams have, or prompts would starve as the server fills."""
        return min(max(int(self._rows), decode_rows, _LEAST_ROWS), self._max_rows)

    def observe(self, decode_rows: int, prefill_rows: int, seconds: float) -> None:
        if not prefill_rows:
            self._decode_seconds = seconds
        elif decode_rows and self._decode_seconds and seconds:
            scale = min(max(_STRETCH * self._decode_seconds / seconds, 0.5), 2.0)
            fitting = prefill_rows * scale
            # The short end of a prompt shows only that the chunk could be at least so long.
            self._rows = fitting if scale < 1 else max(fitting, self._rows)
