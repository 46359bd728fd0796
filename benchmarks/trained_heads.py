"""Heads from `draftwire-draft train`, through the three services, on prompts that they were not trained on."""

import argparse
import json
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path
from typing import Any

import torch

from benchmarks.harness import UNCACHED, running, say
from draft_service.checkpoints.borrowing import TargetParts
from draft_service.training.acceptance import guesses, measure_acceptance
from draft_service.training.briefs import Brief, Turn
from draft_service.training.command import METHODS
from draft_service.training.folder import read_tensors
from draft_service.training.student import Student
from draft_service.training.texts import Text
from draft_service.training.writer import Writer
from draftwire.client import Chat
from draftwire.engine.loading import LoadedModel, load_decoder
from draftwire.engine.weights.hub import ModelFiles
from draftwire.process.options import CapacityOptions, DeviceOptions
from draftwire.process.progress import no_progress
from draftwire.sampling import SamplingParams
from orchestrator.bench.figures import Figures
from orchestrator.bench.options import BenchOptions
from orchestrator.bench.prompts import BenchPrompt, read_prompts
from orchestrator.bench.timing import Sample, time_grpc
from orchestrator.options import RoundOptions
from orchestrator.text.vocabulary import Vocabulary

Rounds = list[dict[str, Any]]  # one request's lines of a trace

SHAPES = {
    "chain of 3": RoundOptions(num_speculative_tokens=3),
    "tree of 8": RoundOptions(speculative_token_tree="[[0],[1],[2],[3],[0,0],[0,1],[1,0],[0,0,0]]"),
    "planner": RoundOptions(),
}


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
    briefs = (Brief((Turn(tuple(prompt), SamplingParams(0), frozenset(), most),)) for prompt in prompts)
    writer = Writer(model.runner, taps, getattr(torch, model.info.dtype), len(prompts))
    texts = {number: text for number, _, text in writer.write(enumerate(briefs), lambda: False)}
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


def _serve(
    target: str, drafter: str, shape: RoundOptions, prompts: Sequence[BenchPrompt], max_tokens: int
) -> tuple[list[Sample], list[Rounds]]:
    say(f"Serving with {drafter}")
    with tempfile.TemporaryDirectory() as folder:
        options = replace(UNCACHED, rounds=replace(shape, trace=f"{folder}/trace"))
        with running(options, target_model=target, draft_model=drafter) as (client, _):
            samples = [time_grpc(client, BenchOptions(max_tokens=max_tokens), prompt) for prompt in prompts]
        return samples, read_requests(Path(folder, "trace"))[-len(prompts) :]


def _measure(head: Path, model: LoadedModel, prompts: Sequence[BenchPrompt], plain: list[Sample], most: int) -> None:
    student, requests = load_student(head), {}
    spec = student.method.spec
    row_bytes = len(spec.indices.taps) * spec.width * getattr(torch, model.info.dtype).itemsize
    for name, shape in SHAPES.items():
        samples, requests[name] = _serve(model.info.name, str(head), shape, prompts, most)
        figures = Figures.of(samples)
        rows = 1 if spec.method == "medusa" else figures.tokens_per_chunk
        same = all(ours.token_ids == theirs.token_ids for ours, theirs in zip(samples, plain, strict=True))
        print(
            f"{spec.method}, {name}: {figures.tokens_per_chunk} tokens a round, {figures.decode_tok_s} a second, "
            f"{figures.decode_tok_s / Figures.of(plain).decode_tok_s:.2f} times plain, "
            f"{rows * row_bytes:.0f} bytes of hidden states a round. The same tokens as plain: {same}",
            flush=True,
        )

    vocabulary = Vocabulary(model.tokenizer)
    ids = [
        vocabulary.encode(Chat([{"role": "user", "content": each.text}]), model.info.max_model_len) for each in prompts
    ]
    written = greedy_texts(model, student.method.taps, ids, most)
    texts = [text[: sample.prompt_tokens + sample.tokens - 1] for text, sample in zip(written, plain, strict=True)]
    same = all(
        text.following[text.answered].tolist() == each.token_ids for text, each in zip(texts, plain, strict=True)
    )
    counts = compare_guesses(student, texts, requests["chain of 3"])
    print(
        f"The trainer wrote the same texts: {same}. In the chain's {counts.guesses} rounds, the first guess was right "
        f"in {counts.served_right / counts.guesses:.1%} served and {counts.trainer_right / counts.guesses:.1%} by the "
        f"trainer, and the same in {counts.same / counts.guesses:.1%}.\n"
        f"By the trainer, from every token of the answers, {measure_acceptance(student, texts)}",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("heads", nargs="+", type=Path, help="folders of heads for one target")
    parser.add_argument("--prompts", type=Path, required=True)
    parser.add_argument("--num-prompts", type=int, default=24, help="spread evenly over the file")
    parser.add_argument("--max-tokens", type=int, default=64)
    arguments = parser.parse_args()
    targets = {read_recipe(head)["--target-model"] for head in arguments.heads}
    if len(targets) > 1:
        parser.error(f"the heads are for different targets: {', '.join(sorted(targets))}")
    target, prompts = targets.pop(), read_prompts(arguments.prompts, arguments.num_prompts)
    plain, _ = _serve(target, "none", RoundOptions(), prompts, arguments.max_tokens)
    print(f"Plain: {Figures.of(plain).decode_tok_s} tokens a second, over {Figures.of(plain).tokens} tokens")
    model = load_decoder(
        ModelFiles(target), DeviceOptions(), CapacityOptions(enable_prefix_caching=False), drafter=False
    )
    for head in arguments.heads:
        _measure(head, model, prompts, plain, arguments.max_tokens)


if __name__ == "__main__":
    main()
