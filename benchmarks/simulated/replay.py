"""A service whose runner replays the recording, and takes a set time for each pass.

    python -m benchmarks.simulated.replay DEVICE serve FLAGS...

is the target on that device, or with `drafter` the draft service. Everything but the runner is the real program.
"""

import statistics
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import numpy as np
import torch

from benchmarks.simulated import recording
from benchmarks.simulated.devices import DRAFTER, TARGETS, Device
from draft_service import cli as draft_cli
from draftwire.engine.loading import LoadedModel
from draftwire.engine.runner import NO_LOGITS, Capabilities, Output, Segment
from draftwire.engine.weights.hub import ModelFiles
from draftwire.engine.weights.tokenizer import load_tokenizer, vocabulary_fingerprint
from draftwire.info import ModelInfo
from draftwire.tree import TokenTree
from target_service import cli as target_cli

_NO_STATES = torch.empty(0)
_NO_BRANCH = TokenTree()
_TRIAL_SECONDS = 0.002


@dataclass
class _Sequence:
    text: recording.Text
    length: int
    branch: TokenTree = _NO_BRANCH


class ReplayRunner:
    """It chooses tokens itself, as a runner on an accelerator does. Every prompt is found in its prefix cache."""

    total_slots = free_slots = 1 << 20

    def __init__(self, device: Device) -> None:
        self.capabilities = Capabilities(sampling=True, max_nodes=device.max_nodes, fixed_shapes=bool(device.max_nodes))
        self._device = device
        self._oversleep = _oversleep()
        self._texts = recording.read()
        self._sequences: dict[int, _Sequence] = {}

    def open(self, sequence: int, prefix: Sequence[int] = (), salt: int = 0, short_rope: bool = False) -> None:
        begun = (text for text in self._texts if text.tokens[: len(prefix)] == list(prefix))
        self._sequences[sequence] = _Sequence(next(begun, self._texts[0]), len(prefix))

    def length(self, sequence: int) -> int:
        return self._sequences[sequence].length

    def can_reserve(self, sequence: int, slots: int) -> bool:
        return True

    def reserve(self, sequence: int, slots: int) -> None:
        pass

    def run(self, segments: Sequence[Segment]) -> list[Output]:
        end = time.perf_counter() + self._device.pass_ms([segment.rows for segment in segments]) / 1e3
        outputs = [self._replay(segment) for segment in segments]
        time.sleep(max(end - self._oversleep - time.perf_counter(), 0))
        return outputs

    def branch(self, sequence: int) -> TokenTree:
        return self._sequences[sequence].branch

    def commit(self, sequence: int, path: Sequence[int] = ()) -> None:
        state = self._sequences[sequence]
        state.length, state.branch = state.length + len(path), _NO_BRANCH

    def stop_sharing(self, sequence: int) -> None:
        pass

    def release(self, sequence: int) -> None:
        del self._sequences[sequence]

    def _replay(self, segment: Segment) -> Output:
        """A row off the recorded path gets what one on it would, since no walk reaches it."""
        state, added = self._sequences[segment.sequence], segment.branch
        state.length += len(segment.trunk)
        if added:
            state.branch = TokenTree(state.branch.tokens + added.tokens, state.branch.parents + added.parents)
        depths = [0, *state.branch.depths][1 + len(state.branch) - segment.outputs :]
        positions = [state.length + depth for depth in depths]
        if self._device is DRAFTER:
            logits = np.array([state.text.guesses_at(position) for position in positions], np.float32)
            return Output(segment.rows, logits, _NO_STATES, None)
        if not segment.draw:
            return Output(segment.rows, np.zeros((segment.outputs, 1), np.float32), _NO_STATES, None)
        tokens = state.text.tokens
        return Output(segment.rows, NO_LOGITS, _NO_STATES, None, [tokens[each % len(tokens)] for each in positions])


def _oversleep() -> float:
    """How much longer than asked this machine's idle timer takes, which is no part of a pass."""

    def once() -> float:
        end = time.perf_counter() + _TRIAL_SECONDS
        time.sleep(_TRIAL_SECONDS)
        return time.perf_counter() - end

    return statistics.median(once() for _ in range(25))


def _guess(self: Any, logits: Any, assumed: Any, count: int) -> Any:
    pairs = logits.tolist()
    weights = [2.718281828 ** (1.25 * score) for _, score in pairs]
    total = sum(weights) + 0.3 * max(1 - sum(2.718281828**score for _, score in pairs), 0)
    return [(int(token), weight / total) for (token, _), weight in zip(pairs, weights, strict=True)][:count]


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
        with (
            patch("draft_service.networks.load_decoder", load),
            patch("draftwire.engine.sampling.sampler.Sampler.guess", _guess),
            patch("draft_service.drafters.base.neural.NeuralDrafting._fitted", lambda self, logits: logits),
        ):
            draft_cli.main()


if __name__ == "__main__":
    main()
