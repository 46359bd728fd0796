"""Ending a stream of text at a stop string."""

from collections.abc import Sequence


class StopStrings:
    """Passes text on up to the first stop string, and holds back what may turn out to begin one."""

    def __init__(self, stops: Sequence[str], inclusive: bool = False) -> None:
        """`inclusive` passes the stop string on too."""
        self.found = False
        self.match = ""
        self._inclusive = inclusive
        self._stops = stops
        self._held = ""

    def push(self, text: str) -> str:
        if not self._stops:
            return text
        text = self._held + text
        if matches := [(start, stop) for stop in self._stops if (start := text.find(stop)) >= 0]:
            start, self.match = min(matches)
            self.found, self._held = True, ""
            return text[:start] + (self.match if self._inclusive else "")
        safe = min((partial_start(text, stop) for stop in self._stops), default=len(text))
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held


def partial_start(text: str, stop: str) -> int:
    """Where the longest beginning of `stop` that ends `text` starts."""
    start = text.find(stop[0], max(len(text) - len(stop), 0))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return start if start >= 0 else len(text)
