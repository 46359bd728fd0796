"""The target's texts and their hidden states. They stay on disk, and are read a batch at a time."""

import itertools
import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from draft_service.training.folder import read_tensors, write_tensors

_MIXED_TEXTS = 256  # in memory at once


@dataclass(frozen=True)
class Text:
    """Row i has the target's states at token i, and token i + 1."""

    states: torch.Tensor  # [rows, taps, width]: the head's taps, and last the final norm's output
    following: torch.Tensor  # [rows]
    answered: torch.Tensor  # [rows]: whether that token is part of the answer

    def __len__(self) -> int:
        return len(self.following)

    def __getitem__(self, rows: slice) -> "Text":
        return Text(self.states[rows], self.following[rows], self.answered[rows])


class Batch:
    """Texts end to end. At depth d, counted from 0, a head guesses from row i the token of row i + 1 + d."""

    def __init__(self, texts: Sequence[Text], device: torch.device) -> None:
        self.lengths = [len(text) for text in texts]
        self.states = torch.cat([text.states for text in texts]).to(device)
        self.following = torch.cat([text.following for text in texts]).to(device)
        self.answered = torch.cat([text.answered for text in texts]).to(device)
        self.rows_after = torch.cat([torch.arange(length).flip(0) for length in self.lengths]).to(device)


class Texts:
    """A file for each, named by its number."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.training = sorted(folder.glob("text-*.safetensors"))
        self.held_out = sorted(folder.glob("held-*.safetensors"))
        self.bytes = sum(path.stat().st_size for path in self.training + self.held_out)

    @property
    def numbers(self) -> set[int]:
        return {int(path.stem.partition("-")[2]) for path in self.training + self.held_out}

    @property
    def suffice(self) -> bool:
        return bool(self.training and self.held_out)

    def __len__(self) -> int:
        return len(self.training) + len(self.held_out)

    def add(self, number: int, text: Text, *, held_out: bool) -> None:
        path = self._folder / f"{'held' if held_out else 'text'}-{number:08}.safetensors"
        write_tensors(path, vars(text))
        (self.held_out if held_out else self.training).append(path)
        self.bytes += path.stat().st_size

    def token_counts(self, vocab_size: int) -> torch.Tensor:
        counts = torch.zeros(vocab_size, dtype=torch.int64)
        for text in read_texts(self.training):
            counts += text.following.bincount(minlength=vocab_size)
        return counts

    def batches(self, rows: int, order: random.Random, device: torch.device, piece_rows: int = 0) -> Iterator[Batch]:
        """Without end, in a new order each epoch. All have as many rows, so that kernels meet one shape.

        The rest of a text that did not fit starts the next batch, as a served head starts after a gap.
        """
        parts: list[Text] = []
        while True:
            texts = read_texts(order.sample(self.training, len(self.training)))
            for text in _mixed_pieces(texts, piece_rows, order) if piece_rows else texts:
                while len(text) >= (room := rows - sum(map(len, parts))):
                    yield Batch([*parts, text[:room]], device)
                    parts, text = [], text[room:]
                parts += [text] if len(text) else []


def _mixed_pieces(texts: Iterator[Text], rows: int, order: random.Random) -> Iterator[Text]:
    """The cuts fall elsewhere in each epoch."""
    while some := list(itertools.islice(texts, _MIXED_TEXTS)):
        pieces = [
            text[max(start, 0) : start + rows]
            for text in some
            for start in range(-order.randrange(rows), len(text), rows)
        ]
        yield from order.sample(pieces, len(pieces))


def read_texts(paths: Iterable[Path]) -> Iterator[Text]:
    return (Text(**read_tensors(path)) for path in paths)
