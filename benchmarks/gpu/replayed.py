"""A real service whose tokens are those of a recording, since random weights would never agree with their drafter.

    python -m benchmarks.gpu.replayed target|drafter serve FLAGS...

Every pass and every draw is made on the device. Then, for a sequence that begins as a recorded text does, the ids are
replaced by the recorded ones. Log-probabilities stay the model's own.
"""

import gzip
import json
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import numpy as np
import torch

from benchmarks.simulated.recording import Text
from benchmarks.simulated.replay import ReplaySampler
from draft_service import cli as draft_cli
from draftwire.engine.backends.torch.device_sampler import Drawing
from draftwire.engine.backends.torch.transfer import upload_all
from draftwire.engine.loading import LoadedModel, load_decoder
from draftwire.engine.runner import Output, Runner, Segment
from draftwire.engine.sampling.draws import NO_TOKEN, Draws, Guesses, Picks
from target_service import cli as target_cli

# A machine with no network cannot record, so this is `gzip < .benchmarks/recording.json` from one that has.
_RECORDING = Path(__file__).with_name("recording.json.gz")
_UNRECORDED = -1


def recorded_texts(vocab_size: int) -> list[Text]:
    """With their ids brought within a vocabulary."""
    texts = []
    for text in json.loads(gzip.decompress(_RECORDING.read_bytes())):
        guesses = [[(token % vocab_size, logprob) for token, logprob in place] for place in text["guesses"]]
        texts.append(Text([token % vocab_size for token in text["tokens"]], text["prompt_length"], guesses))
    return texts


class ReplayedRunner:
    """It is also the runner's sampler, and passes on whatever it does not change."""

    def __init__(self, runner: Runner, texts: Sequence[Text]) -> None:
        self._sampler, runner.sampler = runner.sampler, self
        self.on_device, self.score = self._sampler.on_device, self._sampler.score
        self.length, self.branch = runner.length, runner.branch  # called too often to look up each time
        self._runner = runner
        self._texts = texts
        self._replay = ReplaySampler(texts, SimpleNamespace(wait=lambda: None))
        self._text_of: dict[int, int] = {}  # by sequence
        self._row_texts = np.empty(0, int)  # of the latest pass's logits

    def __getattr__(self, name: str) -> Any:
        return getattr(self._runner, name)

    def open(self, sequence: int, prefix: Sequence[int] = (), *arguments: Any) -> None:
        self._text_of[sequence] = _UNRECORDED
        for number, text in enumerate(self._texts):
            if len(prefix) >= text.prompt_length - 1 and text.tokens[: len(prefix)] == list(prefix):
                self._text_of[sequence] = number
        self._runner.open(sequence, prefix, *arguments)

    def run(self, batch: Sequence[Segment]) -> Output:
        output = self._runner.run(batch)
        self._row_texts = np.repeat([self._text_of[each.sequence] for each in batch], [each.outputs for each in batch])
        return output

    def sample(self, logits: torch.Tensor, draws: Draws) -> Picks:
        recorded = self._recorded_tokens(draws)  # first, while the device is still busy
        return _replaced(self._sampler.sample(logits, draws), recorded)

    def start(self, logits: torch.Tensor, draws: Draws) -> Drawing:
        recorded, drawing = self._recorded_tokens(draws), self._sampler.start(logits, draws)
        (on_device,) = upload_all([recorded], logits.device)
        tokens = torch.where(on_device == NO_TOKEN, drawing.tokens, on_device)
        return Drawing(tokens, lambda: _replaced(drawing.finish(), recorded))

    def guess(self, logits: torch.Tensor, draws: Draws, count: int) -> Guesses:
        is_recorded = self._row_texts[draws.rows] != _UNRECORDED
        recorded = self._replay.guess(torch.from_numpy(self._row_texts), draws, count)
        guesses = self._sampler.guess(logits, draws, count)
        for own, theirs, blank in zip(guesses, recorded, (NO_TOKEN, 0), strict=True):
            own[is_recorded] = blank
            own[is_recorded, : theirs.shape[1]] = theirs[is_recorded]
        return guesses

    def _recorded_tokens(self, draws: Draws) -> np.ndarray:
        tokens = self._replay.sample(torch.from_numpy(self._row_texts), draws).tokens
        return np.where(self._row_texts[draws.rows] == _UNRECORDED, NO_TOKEN, tokens)


def _replaced(picks: Picks, recorded: np.ndarray) -> Picks:
    return Picks(np.where(recorded == NO_TOKEN, picks.tokens, recorded), picks.logprobs)


def _load(*arguments: Any, **options: Any) -> LoadedModel:
    model = load_decoder(*arguments, **options)
    return replace(model, runner=ReplayedRunner(model.runner, recorded_texts(model.info.vocab_size)))


if __name__ == "__main__":
    with patch("target_service.target.load_decoder", _load), patch("draft_service.networks.load_decoder", _load):
        {"target": target_cli, "drafter": draft_cli}[sys.argv.pop(1)].main()
