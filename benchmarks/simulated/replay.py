"""A service whose runner replays the recording, and takes a set time for each pass.

    python -m benchmarks.simulated.replay DEVICE serve FLAGS...

is the target on that device, or with `drafter` the draft service. Everything but the runner is the real program.
"""

import statistics
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import numpy as np
import torch

from benchmarks.simulated import recording
from benchmarks.simulated.devices import DRAFTER, TARGETS, Device
from draft_service import cli as draft_cli
from draftwire.engine.loading import LoadedModel
from draftwire.engine.runner import Capabilities, Output, Segment
from draftwire.engine.sampling.draws import SHARPNESS, Draws, Guesses, Picks
from draftwire.engine.weights.hub import ModelFiles
from draftwire.engine.weights.tokenizer import load_tokenizer, vocabulary_fingerprint
from draftwire.images.spans import ImageSpan
from draftwire.info import ModelInfo
from draftwire.tree import NO_TREE, TokenTree
from target_service import cli as target_cli

_NO_STATES = torch.empty(0)
_TRIAL_SECONDS = 0.002
_UNRECORDED_WEIGHT = 0.3  # what sharpening leaves of the tokens beyond the recorded guesses


class DeviceClock:
    """As on a GPU, the host goes on while a pass runs, and waits only when it needs what was sampled."""

    def __init__(self) -> None:
        self._oversleep = _oversleep()
        self._free_at = 0.0

    def start(self, ms: float) -> None:
        self._free_at = max(self._free_at, time.perf_counter()) + ms / 1e3

    def wait(self) -> None:
        time.sleep(max(self._free_at - self._oversleep - time.perf_counter(), 0))


class ReplaySampler:
    """A row's only logit is the number of its text. One off the recorded path gets what one on it would."""

    on_device = True

    def __init__(self, texts: Sequence[recording.Text], clock: DeviceClock) -> None:
        self._clock = clock
        positions = range(max(len(text.tokens) for text in texts))
        self._tokens = np.array([np.resize(text.tokens, len(positions)) for text in texts])
        guesses = np.array([[text.guesses_at(position) for position in positions] for text in texts])
        self._guessed, logprobs = guesses[..., 0].astype(np.int64), guesses[..., 1]
        weights = np.exp(SHARPNESS * logprobs)
        others = _UNRECORDED_WEIGHT * (1 - np.exp(logprobs).sum(-1, keepdims=True)).clip(min=0)
        self._confidences = weights / (weights.sum(-1, keepdims=True) + others)

    def sample(self, logits: torch.Tensor, draws: Draws) -> Picks:
        picks = Picks(self._tokens[self._places(logits, draws)], {})
        self._clock.wait()
        return picks

    def guess(self, logits: torch.Tensor, draws: Draws, count: int) -> Guesses:
        places = *self._places(logits, draws), slice(count)
        guesses = Guesses(self._guessed[places], self._confidences[places])
        self._clock.wait()
        return guesses

    def _places(self, logits: torch.Tensor, draws: Draws) -> tuple[Any, Any]:
        return logits.numpy()[draws.rows], np.array(draws.positions) % self._tokens.shape[1]


@dataclass(slots=True)
class _Sequence:
    text: int
    length: int
    branch: TokenTree = NO_TREE


class ReplayRunner:
    """It samples by itself, as a runner on an accelerator does. Every prompt is found in its prefix cache."""

    total_slots = free_slots = 1 << 20

    def __init__(self, device: Device) -> None:
        self.capabilities = Capabilities(max_nodes=device.max_nodes, fixed_shapes=bool(device.max_nodes))
        self._device = device
        self._clock = DeviceClock()
        self._texts = recording.read()
        self._sequences: dict[int, _Sequence] = {}
        self.sampler = ReplaySampler(self._texts, self._clock)

    def open(
        self,
        sequence: int,
        prefix: Sequence[int] = (),
        salt: int = 0,
        short_rope: bool = False,
        images: Sequence[ImageSpan] = (),
    ) -> None:
        begun = (number for number, text in enumerate(self._texts) if text.tokens[: len(prefix)] == list(prefix))
        self._sequences[sequence] = _Sequence(next(begun, 0), len(prefix))

    def length(self, sequence: int) -> int:
        return self._sequences[sequence].length

    def can_reserve(self, sequence: int, slots: int) -> bool:
        return True

    def reserve(self, sequence: int, slots: int) -> None:
        pass

    def run(self, batch: Sequence[Segment]) -> Output:
        self._clock.start(self._device.pass_ms([segment.rows for segment in batch]))
        texts = []
        for segment in batch:
            state, added = self._sequences[segment.sequence], segment.branch
            state.length += len(segment.trunk)
            if not state.branch.tokens:
                state.branch = added
            else:
                state.branch = TokenTree(state.branch.tokens + added.tokens, state.branch.parents + added.parents)
            texts += [state.text] * segment.outputs
        if not texts:
            self._clock.wait()
        return Output(torch.from_numpy(np.array(texts)), _NO_STATES)

    def branch(self, sequence: int) -> TokenTree:
        return self._sequences[sequence].branch

    def commit(self, paths: Mapping[int, Sequence[int]]) -> None:
        for sequence, path in paths.items():
            state = self._sequences[sequence]
            state.length, state.branch = state.length + len(path), NO_TREE

    def stop_sharing(self, sequence: int) -> None:
        pass

    def release(self, sequence: int) -> None:
        del self._sequences[sequence]


def _oversleep() -> float:
    """How much longer than asked this machine's idle timer takes, which is no part of a pass."""

    def once() -> float:
        end = time.perf_counter() + _TRIAL_SECONDS
        time.sleep(_TRIAL_SECONDS)
        return time.perf_counter() - end

    return statistics.median(once() for _ in range(25))


def main() -> None:
    name = sys.argv.pop(1)

    def load(files: ModelFiles, *arguments: Any, **options: Any) -> LoadedModel:
        tokenizer, size = load_tokenizer(files), files.config.size("vocab_size")
        fingerprint = vocabulary_fingerprint(tokenizer, size)
        info = ModelInfo(files.name, name, fingerprint, "none", "simulated", "float32", size, 8192, 1, 1)
        return LoadedModel(ReplayRunner(TARGETS.get(name, DRAFTER)), info, tokenizer)

    if name in TARGETS:
        with patch("target_service.target.load_decoder", load):
            target_cli.main()
    else:
        with patch("draft_service.networks.load_decoder", load):
            draft_cli.main()


if __name__ == "__main__":
    main()
