"""How llama.cpp can draft, and which of those ways suit this machine.

Timing them all would take hours. Greedy output does not depend on the set-up, so each is replayed over known outputs,
with the draft's real guesses and the measured time of each pass. The benchmark then times the best.
"""

from collections.abc import Callable, Mapping, Sequence
from itertools import product
from typing import NamedTuple

DRAFTS = ("q8_0", "q4_0")
LENGTHS = range(2, 8)
CUT_OFFS = (0.0, 0.3, 0.4, 0.5, 0.6, 0.75, 0.9)
NGRAMS = (0, 4, 8)

Guess = Callable[[list[int]], tuple[int, float]]


class Setup(NamedTuple):
    length: int = 0  # 0 is plain decoding
    cut_off: float = 0.0
    ngram: int = 0  # where so many of the last tokens came before, what followed them is the proposal
    draft: str = DRAFTS[0]

    def __str__(self) -> str:
        lookup = f", {self.ngram}-gram lookup" if self.ngram else ""
        return f"{self.length} at {self.cut_off}, {self.draft.upper()} draft{lookup}" if self.length else "plain"

    def propose(self, guess: Guess, tokens: list[int], room: int) -> list[int]:
        most = min(self.length, room)
        if self.ngram:
            ending = tokens[-self.ngram :]
            for end in range(len(tokens) - 1, self.ngram - 1, -1):
                if tokens[end - 1] == ending[-1] and tokens[end - self.ngram : end] == ending:
                    return tokens[end : end + most]
        proposal: list[int] = []
        while len(proposal) < most:
            token, confidence = guess(tokens + proposal)
            if confidence < self.cut_off:
                break
            proposal.append(token)
        return proposal


class _Replay:
    """A draft that works out each guess once, and counts the time that it would have taken."""

    def __init__(self, guess: Guess, step_seconds: float) -> None:
        self._guess, self._step_seconds = guess, step_seconds
        self._known: dict[tuple[int, ...], tuple[int, float]] = {}
        self._steps = 0

    def seconds(self, setup: Setup, prompt: list[int], output: list[int], passes: Sequence[float]) -> float:
        self._steps, done, verifying = 0, 1, 0.0
        while done < len(output):
            proposal = setup.propose(self._step, prompt + output[:done], len(output) - done - 1)
            verifying += passes[len(proposal)]
            right = [token == wanted for token, wanted in zip(proposal, output[done:], strict=False)]
            done += [*right, False].index(False) + 1
        return verifying + self._steps * self._step_seconds

    def _step(self, tokens: list[int]) -> tuple[int, float]:
        self._steps += 1
        key = tuple(tokens)
        if key not in self._known:
            self._known[key] = self._guess(tokens)
        return self._known[key]


def ranked(
    texts: Sequence[tuple[list[int], list[int]]], passes: Sequence[float], drafts: Mapping[str, tuple[Guess, float]]
) -> list[Setup]:
    """`passes` has the seconds for each length of proposal, and each draft comes with the seconds of its step."""
    seconds = dict.fromkeys(map(Setup._make, product(LENGTHS, CUT_OFFS, NGRAMS, DRAFTS)), 0.0)
    for prompt, output in texts:
        replays = {name: _Replay(*draft) for name, draft in drafts.items()}
        for setup in seconds:
            seconds[setup] += replays[setup.draft].seconds(setup, prompt, output, passes)
    return sorted(seconds, key=seconds.__getitem__)
