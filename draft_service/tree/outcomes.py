"""Guessing how the target's verification of a tree will end, and starting a new tree from each likely end."""

import heapq
from collections.abc import Callable

from draft_service.tree.calibration import Calibration
from draft_service.tree.growth import Growth, Guesses
from draftwire.proposal import Ahead
from draftwire.sampling import Opening
from draftwire.tree import Path

_UNGUESSED_CHANCE = 0.1  # of a node that the drafter would not now propose


def start_outcomes(
    ahead: Ahead, guess: Callable[[Path], Guesses | None], calibration: Calibration, opening: Opening, committed: int
) -> list[Growth]:
    """An outcome is an accepted path and then a token that is not in the tree. The likeliest come first."""
    verified = dict.fromkeys([(), *ahead.tree.paths])
    chances: dict[Path, float] = {(): 1.0}
    for path in verified:
        reach = chances.setdefault(path, chances[path[:-1]] * _UNGUESSED_CHANCE)
        for rank, (token, confidence) in enumerate(guess(path) or ()):
            chances[*path, token] = reach * calibration.chance(rank, confidence)
    room, stop_ids = opening.max_length - committed, opening.stop_token_ids
    outcomes = (path for path in chances if path not in verified and len(path) < room and stop_ids.isdisjoint(path))
    likeliest = heapq.nlargest(ahead.outcomes, outcomes, key=chances.__getitem__)
    return [Growth(ahead.budget.within(room - len(path)), stop_ids, path) for path in likeliest]
