"""Requests that have taken two targets down. Sent again, as clients do, each would take two more."""

import time
from dataclasses import replace

from draftwire.errors import FatalRequestError
from orchestrator.choice import Choice

_REMEMBERED_SECONDS = 600.0


class FatalRequests:
    def __init__(self) -> None:
        self._until: dict[int, float] = {}

    def add(self, choice: Choice) -> None:
        now = time.monotonic()
        recent = {key: until for key, until in self._until.items() if until > now}
        self._until = recent | {_key(choice): now + _REMEMBERED_SECONDS}

    def check(self, choice: Choice) -> None:
        if self._until and self._until.get(_key(choice), 0) > time.monotonic():
            raise FatalRequestError(
                f"two targets failed while they ran the same request, so for {_REMEMBERED_SECONDS / 60:.0f} minutes "
                "it is refused"
            )


def _key(choice: Choice) -> int:
    """Without the seed, of which an unseeded request has a new one each time.

    With the scope, or a refusal would confirm a guess at another's prompt.
    """
    opening = choice.opening()
    sampling = repr(replace(opening.sampling, seed=0))
    return hash((opening.cache_salt, opening.tokens[: opening.prompt_length], opening.images, sampling, opening.frame))
