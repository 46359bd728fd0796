"""The host's time for a pass of the target on the Triton runner, with the device's work left out. It needs no GPU.

It runs from the proposals' arrival to the reply, on tiny tensors in the host's memory. A graph's replay and a kernel's
launch do nothing, so what the driver and Triton take to start them is not counted.
"""

import statistics
import tempfile
import time
from collections.abc import Iterator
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
from draftwire.engine.runners.paged import PagedRunner
from draftwire.engine.sampling.constraints import Constraints
from draftwire.engine.scheduler import Scheduler
from draftwire.engine.weights.checkpoint import Checkpoint
from draftwire.engine.weights.hub import ModelFiles
from draftwire.info import ModelInfo, TargetInfo, TokenizerBundle
from draftwire.limits import MAX_TREE_NODES
from draftwire.packed_trees import PackedTrees
from draftwire.proposal import Proposals
from draftwire.sampling import OpenedSequence, Opening, SamplingParams
from draftwire.tree import ROOT, TokenTree
from draftwire.verification import VerifyOpen, VerifyRequest
from target_service.caller import Caller
from target_service.verifier import Verifier

_SIZES = replace(TINY, hidden_size=8, intermediate_size=8, vocab_size=260)
_PROMPT_TOKENS = 1000
_ROUNDS = 150
_DRAWN = 0  # the token that every row gives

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


def _record_nothing(step: Replay) -> Replay:
    outputs = step()
    return lambda: outputs


def _verifier(folder: Path, sequences: int) -> Verifier:
    files = ModelFiles(str(folder))
    backend = TritonBackend(torch.bfloat16, "cpu", _record_nothing, architecture="sm_90")
    backend.sampler = DeviceSampler(_StubbedSampling())
    decoder = Decoder(parse_config(files.config), Checkpoint(files), backend)
    scheduler = Scheduler(PagedRunner(decoder, backend, sequences * 2048), sequences, _PROMPT_TOKENS)
    info = TargetInfo(ModelInfo(dtype="bfloat16"), "", MAX_TREE_NODES, trees=True, pass_costs=())
    constraints = Constraints(TokenizerBundle("", {}, {}, (), {}, None), _SIZES.vocab_size)
    return Verifier(scheduler, info, constraints, sequences)


def _tree(parents: tuple[int, ...], random: np.random.Generator) -> TokenTree:
    """Two times in three, a node has a child that is accepted."""
    right = {parent: node for node, parent in enumerate(parents) if random.random() < 2 / 3}
    tokens = [_DRAWN if node in right.values() else 1 + node for node in range(len(parents))]
    return TokenTree(tuple(tokens), parents)


def rounds(folder: Path, sequences: int, proposal: str) -> Iterator[float]:
    """The seconds of one round after another, of sequences that sample with top-k and top-p."""
    verifier, random = _verifier(folder, sequences), np.random.default_rng(0)
    caller, ids = Caller(lambda reply: None, lambda id, states: None), list(range(sequences))
    opened = []
    for id in ids:
        prompt = tuple(random.integers(256, size=_PROMPT_TOKENS).tolist())
        params = SamplingParams(temperature=0.7, top_k=20, top_p=0.8, seed=id)
        opened.append(VerifyOpen(OpenedSequence(id, Opening(prompt, len(prompt), params, frozenset(), 2048))))
    verifier.receive(caller, VerifyRequest(opened, limits=dict.fromkeys(ids, _PROMPT_TOKENS)))
    while verifier.delay() is not None:
        verifier.step()
    while True:
        lengths = [len(sequence.tokens) for sequence in verifier.table.sequences.values()]
        trees = PackedTrees.of([_tree(PROPOSALS[proposal](random), random) for _ in ids])
        request = VerifyRequest(limits=dict(enumerate(lengths)), proposals=Proposals(ids, lengths, trees))
        started = time.perf_counter()
        verifier.receive(caller, request)
        verifier.step()
        yield time.perf_counter() - started
        assert verifier.delay() is None and len(verifier.table.sequences) == sequences


def main() -> None:
    torch.set_num_threads(1)
    counts = 1, 64
    with tempfile.TemporaryDirectory() as name, handing_launches_to(lambda launch: None):
        write_checkpoint(folder := Path(name, "model"), _SIZES)
        rows = []
        for proposal in PROPOSALS:
            runs = [rounds(folder, count, proposal) for count in counts]
            medians = [statistics.median(next(run) for _ in range(_ROUNDS)) for run in runs]
            rows.append([proposal, *(f"{1e3 * seconds:.2f}" for seconds in medians)])
    print(table(["The host's time for a pass, ms", "1 sequence", "64 sequences"], rows))


if __name__ == "__main__":
    main()
