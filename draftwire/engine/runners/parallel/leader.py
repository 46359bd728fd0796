"""Rank 0's runner, which sends whatever changes it to the other ranks as plain data, and how they repeat it."""

from base64 import b64decode, b64encode
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from draftwire.engine.runner import Output, Runner, Segment
from draftwire.engine.runners.parallel.group import Group, end_service
from draftwire.images.spans import ImageSpan
from draftwire.tree import TokenTree

_BOOKKEEPING = ("reserve", "stop_sharing", "release")


class LeaderRunner:
    """The books are deterministic, so the calls between two passes can wait, and travel with the second."""

    def __init__(self, runner: Runner, group: Group) -> None:
        self.capabilities = replace(runner.capabilities, runs_ahead=False)  # the other ranks need the ids
        self.sampler = runner.sampler  # every rank has all the logits, and only this one samples
        self._runner = runner
        self._group = group
        self._calls: list[tuple[str, tuple[Any, ...]]] = []

    @property
    def total_slots(self) -> int:
        return self._runner.total_slots

    @property
    def free_slots(self) -> int:
        return self._runner.free_slots

    def length(self, sequence: int) -> int:
        return self._runner.length(sequence)

    def can_reserve(self, sequence: int, slots: int) -> bool:
        return self._runner.can_reserve(sequence, slots)

    def branch(self, sequence: int) -> TokenTree:
        return self._runner.branch(sequence)

    def open(
        self,
        sequence: int,
        prefix: Sequence[int] = (),
        salt: int = 0,
        short_rope: bool = False,
        images: Sequence[ImageSpan] = (),
    ) -> None:
        self._runner.open(sequence, prefix, salt, short_rope, images)
        spans = [vars(span) | {"digest": span.digest.hex()} for span in images]
        self._calls.append(("open", (sequence, tuple(prefix), salt, short_rope, spans)))

    def reserve(self, sequence: int, slots: int) -> None:
        self._everywhere("reserve", sequence, slots)

    def commit(self, paths: Mapping[int, Sequence[int]]) -> None:
        self._runner.commit(paths)
        # As pairs, because the keys of a JSON object are strings.
        self._calls.append(("commit", tuple((sequence, tuple(path)) for sequence, path in paths.items())))

    def stop_sharing(self, sequence: int) -> None:
        self._everywhere("stop_sharing", sequence)

    def release(self, sequence: int) -> None:
        self._everywhere("release", sequence)

    def run(self, batch: Sequence[Segment]) -> Output:
        calls, self._calls = self._calls, []
        try:
            self._group.broadcast([*calls, ("run", [_as_data(segment) for segment in batch])])
            return self._runner.run(batch)
        except Exception as error:
            end_service(f"a pass failed ({error!r}) and left the ranks out of step")

    def _everywhere(self, method: str, *arguments: Any) -> None:
        getattr(self._runner, method)(*arguments)
        self._calls.append((method, arguments))


def repeat_step(runner: Runner, step: Sequence[tuple[str, Sequence[Any]]]) -> None:
    """On another rank: make the calls that `LeaderRunner.run` has sent."""
    for method, arguments in step:
        if method == "run":
            runner.run([_from_data(*fields) for fields in arguments])
        elif method == "open":
            *first, spans = arguments
            images = [ImageSpan(**span | {"digest": bytes.fromhex(span["digest"])}) for span in spans]
            runner.open(*first, images=images)  # type: ignore[misc]
        elif method == "commit":
            runner.commit(dict(arguments))
        elif method in _BOOKKEEPING:
            getattr(runner, method)(*arguments)
        else:
            raise ValueError(f"a step has no call named {method!r}")


def _as_data(segment: Segment) -> list[Any]:
    branch, wanted = segment.branch, [segment.outputs, segment.taps, segment.sparse_final_norm]
    image = [[(row, _as_text(values)) for row, values in segment.embeddings], segment.is_image]
    return [segment.sequence, list(segment.trunk), branch.tokens, branch.parents, *wanted, *image]


def _from_data(sequence: int, trunk: list[int], tokens: list[int], parents: list[int], *rest: Any) -> Segment:
    outputs, taps, sparse, embeddings, is_image = rest
    segment = Segment(sequence, trunk, TokenTree(tuple(tokens), tuple(parents)), outputs)
    segment.taps, segment.sparse_final_norm = tuple(taps), sparse
    segment.embeddings, segment.is_image = [(row, _from_text(*values)) for row, values in embeddings], is_image
    return segment


def _as_text(values: torch.Tensor) -> tuple[int, str]:
    return len(values), b64encode(values.float().numpy().tobytes()).decode()


def _from_text(rows: int, text: str) -> torch.Tensor:
    return torch.frombuffer(bytearray(b64decode(text)), dtype=torch.float32).view(rows, -1)
