"""How slow start-up steps report on themselves."""

from collections.abc import Callable

Progress = Callable[[str, int, int], None]  # what is being done, bytes so far, bytes in all


def no_progress(label: str, done: int, total: int) -> None:
    pass
