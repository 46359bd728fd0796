"""Comparing the guesses of a served head with those of the trainer that made it."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

import torch

from draft_service.drafters.base.borrowing import TargetParts
from draft_service.training.acceptance import guesses
from draft_service.training.command import METHODS
from draft_service.training.folder import read_tensors
from draft_service.training.generator import TextGenerator
from draft_service.training.student import Student
from draft_service.training.text_requests import TextRequest, Turn
from draft_service.training.texts import Text
from draftwire.engine.loading import LoadedModel
from draftwire.process.progress import no_progress
from draftwire.sampling import SamplingParams

Rounds = list[dict[str, Any]]  # one request's lines of a trace


@dataclass(frozen=True)
class Agreement:
    """Counts of guesses at one depth of a chain, whose earlier guesses were accepted."""

    guesses: int
    same: int  # served and by the trainer
    served_right: int
    trainer_right: int


def read_recipe(head: Path) -> dict[str, Any]:
    return dict(json.loads((head / "training.json").read_text())["recipe"])


def load_student(head: Path) -> Student:
    """A saved head, as the trainer runs it."""
    recipe, tensors = read_recipe(head), read_tensors(head / "model.safetensors")
    target = TargetParts(recipe["--target-model"], recipe["--target-revision"], no_progress)
    kind = METHODS[recipe["--method"]]
    method = kind.for_target(target, target.name, recipe["--draft-vocab-size"], recipe["--max-model-len"])
    ids = tensors.get("token_map", torch.arange(method.spec.draft_vocab_size) + tensors.get("d2t", 0))
    trained = {name: tensors[method.saved_name(name)] for name in method.initial_tensors(torch.Generator())}
    return Student(method, ids, trained, torch.device("cpu"))


def greedy_texts(model: LoadedModel, taps: tuple[int, ...], prompts: Sequence[Sequence[int]], most: int) -> list[Text]:
    """The trainer's own greedy answers, which go on past the end of a turn."""
    requests = (TextRequest((Turn(tuple(prompt), SamplingParams(0), frozenset(), most),)) for prompt in prompts)
    generator = TextGenerator(model.runner, taps, getattr(torch, model.info.dtype), len(prompts))
    texts = {number: text for number, _, text in generator.generate(enumerate(requests), lambda: False)}
    return [texts[number] for number in range(len(prompts))]


def compare_guesses(student: Student, texts: Sequence[Text], requests: Sequence[Rounds], depth: int = 0) -> Agreement:
    """Served chains against the trainer's guesses at the same places in the same texts."""
    triples = []
    for text, rounds in zip(texts, requests, strict=True):
        own, following = guesses(student, text)[depth].tolist(), text.following.tolist()
        triples += [
            (each["tokens"][depth], own[each["committed"] - 2], following[each["committed"] - 1 + depth])
            for each in rounds
            if len(each["tokens"]) > depth and len(each["accepted"]) >= depth and each["committed"] + depth <= len(text)
        ]
    served, trainer, wanted = torch.tensor(triples).T
    return Agreement(
        len(wanted), *(int((a == b).sum()) for a, b in ((served, trainer), (served, wanted), (trainer, wanted)))
    )


def read_requests(trace: Path) -> list[Rounds]:
    lines = map(json.loads, trace.read_text().splitlines())
    return [list(rounds) for _, rounds in groupby(lines, lambda line: line["request"])]
