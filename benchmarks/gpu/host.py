"""The host's time for a pass of the target on the Triton runner, with the device's work left out. It needs no GPU.

It runs from the proposals' arrival to the reply, on tiny tensors in the host's memory. A graph's replay and a kernel's
launch do nothing, so what the driver and Triton take to start them is not counted.
"""

import gc
import statistics
import tempfile
import time
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from benchmarks.gpu.checkpoints import TINY, write_checkpoint
from benchmarks.harness import table
from draftwire.engine.backends.torch.device_sampler import DeviceSampler
from draftwire.engine.backends.torch.torch_steps import Replay
from draftwire.engine.backends.triton.kernels import sampling
from draftwire.engine.backends.triton.launching import handing_launches_to
from draftwire.engine.backends.triton.triton_backend import TritonBackend
from draftwire.engine.models.decoder import Decoder
from draftwire.engine.models.families import parse_config
from draftwire.engine.runner import Runner
from draftwire.engine.runners.paged import PagedRunner
from draftwire.engine.sampling.constraints import Constraints
from draftwire.engine.scheduler import Scheduler
from draftwire.engine.weights.checkpoint import Checkpoint
from draftwire.engine.weights.hub import ModelFiles
from draftwire.info import ModelInfo, TargetInfo, TokenizerBundle
from draftwire.limits import MAX_TREE_NODES
from draftwire.packed_trees import PackedTrees
from draftwire.process.program import OBJECTS_BETWEEN_COLLECTIONS
from draftwire.proposal import Proposals
from draftwire.sampling import OpenedSequence, Opening, SamplingParams
from draftwire.tree import ROOT, TokenTree
from draftwire.verification import VerifyOpen, VerifyReply, VerifyRequest
from target_service.caller import Caller
from target_service.verifier import Verifier

_SIZES = replace(TINY, hidden_size=8, intermediate_size=8, vocab_size=8)
_PROMPT_TOKENS, _LONGEST = 1000, 2048
_ROUNDS, _PLAIN_PASSES = 100, 8
_DRAWN = 0  # the token that every row gives

# Each gives a tree's parents. Plain decoding is given leave for many passes at once, as an orchestrator gives it.
PROPOSALS = {
    "Plain": lambda random: (),
    "Chains of 3": lambda random: (ROOT, 0, 1),
    "Random trees of 5 nodes": lambda random: tuple(int(random.integers(ROOT, node)) for node in range(5)),
}


class _StubbedSampling:
    """The launches are made, and since they do nothing, their results are filled in."""

    noisy_scores = staticmethod(sampling.noisy_scores)

    def largest(self, scores: torch.Tensor, sharpness: torch.Tensor, count: int) -> list[torch.Tensor]:
        results = sampling.largest(scores, sharpness, count)
        results[0].fill_(_DRAWN)
        return results


def _tiny_histograms(logits: torch.Tensor) -> torch.Tensor:
    """The real ones take megabytes, whose clearing is the device's work."""
    return logits.new_zeros(len(logits), 1, dtype=torch.int64)


class Rounds:
    """The target's own loop, turned by hand. Its sequences sample with top-k and top-p."""

    def __init__(self, runner: Runner, sequences: int, prompt_tokens: int) -> None:
        info = TargetInfo(ModelInfo(dtype="bfloat16"), "", MAX_TREE_NODES, trees=True, pass_costs=())
        constraints = Constraints(TokenizerBundle("", {}, {}, (), {}, None), _SIZES.vocab_size)
        self.replies: deque[VerifyReply] = deque(maxlen=_PLAIN_PASSES)
        self._verifier = Verifier(Scheduler(runner, sequences, None), info, constraints, sequences)
        self._caller = Caller(self.replies.append, lambda id, states: None)
        self._ids, opened = list(range(sequences)), []
        for id in self._ids:
            prompt = tuple(np.random.default_rng(id).integers(_SIZES.vocab_size, size=prompt_tokens).tolist())
            params = SamplingParams(temperature=0.7, top_k=20, top_p=0.8, seed=id)
            opened.append(VerifyOpen(OpenedSequence(id, Opening(prompt, len(prompt), params, frozenset(), _LONGEST))))
        self.play(VerifyRequest(opened, limits=dict.fromkeys(self._ids, prompt_tokens)))

    def request(self, trees: Sequence[TokenTree], passes: int = 1) -> VerifyRequest:
        """With a tree for each sequence."""
        lengths = [len(sequence.tokens) for sequence in self._verifier.table.sequences.values()]
        proposals = Proposals(self._ids, lengths, PackedTrees.of(trees))
        limits = {id: length + passes - 1 for id, length in zip(self._ids, lengths, strict=True)}
        return VerifyRequest(limits=limits, proposals=proposals)

    def play(self, request: VerifyRequest) -> None:
        self._verifier.receive(self._caller, request)
        while self._verifier.delay() is not None:
            self._verifier.step()


def _record_nothing(step: Replay) -> Replay:
    outputs = step()
    return lambda: outputs


def _stubbed_runner(folder: Path, sequences: int) -> PagedRunner:
    files = ModelFiles(str(folder))
    backend = TritonBackend(torch.bfloat16, "cpu", _record_nothing, architecture="sm_90")
    backend.sampler = DeviceSampler(_StubbedSampling())
    return PagedRunner(Decoder(parse_config(files.config), Checkpoint(files), backend), backend, sequences * _LONGEST)


def _tree(parents: tuple[int, ...], random: np.random.Generator) -> TokenTree:
    """Two times in three, a node has a child that is accepted."""
    right = {parent: node for node, parent in enumerate(parents) if random.random() < 2 / 3}
    tokens = [_DRAWN if node in right.values() else 1 + node for node in range(len(parents))]
    return TokenTree(tuple(tokens), parents)


def round_seconds(folder: Path, sequences: int, proposal: str) -> Iterator[float]:
    rounds, random = Rounds(_stubbed_runner(folder, sequences), sequences, _PROMPT_TOKENS), np.random.default_rng(0)
    passes = _PLAIN_PASSES if proposal == "Plain" else 1
    while True:
        request = rounds.request([_tree(PROPOSALS[proposal](random), random) for _ in range(sequences)], passes)
        started = time.perf_counter()
        rounds.play(request)
        yield (time.perf_counter() - started) / passes


def main() -> None:
    torch.set_num_threads(1)
    gc.set_threshold(OBJECTS_BETWEEN_COLLECTIONS)  # as in a service
    sampling.new_histograms = _tiny_histograms
    counts = 1, 64
    with tempfile.TemporaryDirectory() as name, handing_launches_to(lambda launch: None):
        write_checkpoint(folder := Path(name, "model"), _SIZES)
        runs = {name: [round_seconds(folder, count, name) for count in counts] for name in PROPOSALS}
        rows = []
        for name, own in runs.items():
            medians = [statistics.median(next(run) for _ in range(_ROUNDS)) for run in own]
            rows.append([name, *(f"{1e3 * seconds:.2f}" for seconds in medians)])
    print(table(["The host's time for a pass, ms", "1 sequence", "64 sequences"], rows))


if __name__ == "__main__":
    main()
