"""How often a head's guesses would be accepted, on greedy text."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch

from draft_service.training.student import Student
from draft_service.training.texts import Batch, Text


@dataclass(frozen=True)
class Acceptance:
    by_position: tuple[float, ...]  # the share of chains that are right up to there
    chains: int

    def __str__(self) -> str:
        shares = ", ".join(f"{share:.1%}" for share in self.by_position)
        return f"acceptance by position is {shares}, over {self.chains} tokens"


@torch.no_grad()
def guesses(student: Student, text: Text) -> torch.Tensor:
    """[depth, rows]: the head's best token at each depth, given the text's own tokens before it."""
    states = student.states(Batch([text], student.device), student.method.depth)
    return torch.stack([student.ids[(each @ student.output.T).argmax(1)] for each in states]).cpu()


def measure_acceptance(student: Student, texts: Iterable[Text]) -> Acceptance:
    """A chain starts after every token of each answer but the last."""
    accepted, chains = [0] * student.method.depth, 0
    for text in texts:
        alive = text.answered[:-1]
        chains += int(alive.sum())
        for depth, guessed in enumerate(guesses(student, text)):
            wanted = text.following[1 + depth :]
            alive = alive[: len(wanted)] & (guessed[: len(wanted)] == wanted)
            accepted[depth] += int(alive.sum())
    return Acceptance(tuple(count / chains for count in accepted), chains)
