"""Ending a completion where its block of code ends, or at a line's end once its time is up."""

import time


class LineLimits:
    """Passes text on, up to the first limit that it reaches. A limit of 0 is none."""

    def __init__(self, min_indent: int, max_milliseconds: int) -> None:
        self.reached = False
        self._min_indent = min_indent
        self._seconds = max_milliseconds / 1e3
        self._started = 0.0
        self._missing_indent = 0  # of the line that is being written

    def push(self, text: str) -> str:
        now = time.monotonic()
        self._started = self._started or now
        for index, character in enumerate(text):
            if self._missing_indent and character not in " \t":
                self.reached = True
                return text[:index]
            self._missing_indent = max(self._missing_indent - 1, 0)
            if character == "\n":
                self._missing_indent = self._min_indent
                if 0 < self._seconds < now - self._started:
                    self.reached = True
                    return text[: index + 1]
        return text
