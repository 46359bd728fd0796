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
    tokens_per_round: float = 1.0  # with a whole chain in every round, the target's own token included

    def __str__(self) -> str:
        shares = ", ".join(f"{share:.1%}" for share in self.by_position)
        gain = f"a chain gives {self.tokens_per_round:.2f} a round"
        return f"acceptance by position is {shares}, over {self.chains} tokens, and {gain}"


@torch.no_grad()
def guesses(student: Student, text: Text) -> torch.Tensor:
    """[depth, rows]: the head's best token at each depth, given the text's own tokens before it."""
    states = student.states(Batch([text], student.device), student.method.depth)
    return torch.stack([student.ids[(each @ student.output.T).argmax(1)] for each in states]).cpu()


def measure_acceptance(student: Student, texts: Iterable[Text]) -> Acceptance:
    """A chain starts after every token of each answer but the last."""
    runs = [_accepted(student, text) for text in texts]
    lengths = torch.cat(runs)
    by_position = tuple(float((lengths > depth).double().mean()) for depth in range(student.method.depth))
    return Acceptance(by_position, len(lengths), len(lengths) / max(sum(map(_rounds, runs)), 1))


def _accepted(student: Student, text: Text) -> torch.Tensor:
    """For each of the text's chains, how many guesses are right."""
    right = torch.zeros(student.method.depth, len(text) - 1, dtype=torch.int64)
    for depth, guessed in enumerate(guesses(student, text)):
        wanted = text.following[1 + depth :]
        right[depth, : len(wanted)] = guessed[: len(wanted)] == wanted
    return right.cumprod(0).sum(0)[text.answered[:-1]]


def _rounds(accepted: torch.Tensor) -> int:
    rounds = place = 0
    while place < len(accepted):
        rounds, place = rounds + 1, place + 1 + int(accepted[place])
    return rounds
