"""Every draft head on the kernels proposes what it does on the native ones, and guesses on the device."""

import asyncio

import pytest
import torch

from draft_service.options import DraftOptions
from draft_service.selection import load_drafter
from draftwire.engine.sampling import kernel_sampler
from draftwire.engine.sampling.sampler import Sampler
from draftwire.engine.state_packing import pack_states
from draftwire.hidden_states import Rows
from draftwire.process.reporting import Reporter
from draftwire.proposal import Budget
from draftwire.sampling import Opening, SamplingParams
from tests.support.cluster import with_flags
from tests.support.heads import PUBLISHED, target_of, target_states
from tests.support.models import FIXTURES, SOME_TOKENS, VOCAB
from tests.support.triton_device import FLAGS

BUDGET = Budget.fixed([[0], [1], [0, 0], [1, 0], [1, 0, 1]])
CORRECTED = ("dspark", "domino", "dflash2")  # their logits are corrected on the host


async def two_rounds(name, **flags):
    options = with_flags(DraftOptions(), model=str(FIXTURES / name), target_model=target_of(name), threads=1, **flags)
    drafter, tokens = load_drafter(options, Reporter()), SOME_TOKENS[:14]
    indices, params = drafter.info.hidden_state_indices, SamplingParams(seed=4, temperature=0.7, top_k=30)
    drafting = drafter.open(Opening(tuple(tokens), len(tokens), params, frozenset(), 99), VOCAB)
    proposals, sent = [], 0
    for new in ([7], [8, 9, 10]):
        tokens += new
        states = target_states(tokens[:-1], target_of(name))
        start = len(tokens) - 2 if indices.rows == Rows.LAST else sent
        chunk = pack_states(start, torch.stack([states[tap][start:] for tap in indices.taps], 1), "float32")
        proposals.append(await drafting.advance(new, [chunk], BUDGET))
        sent = chunk.end
    drafter.close()
    return proposals


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_head_proposes_the_native_runners_trees(name, monkeypatch):
    expected = asyncio.run(two_rounds(name, runner="cpu"))
    if not any(kind in name for kind in CORRECTED):
        monkeypatch.delattr(Sampler, "guess")
    monkeypatch.setattr(kernel_sampler, "_BISECTIONS", 20)  # a random head has many tokens close to the 30th
    for ours, theirs in zip(asyncio.run(two_rounds(name, **FLAGS)), expected, strict=True):
        assert ours.tree == theirs.tree and len(ours.tree) == 5
        assert ours.confidences == pytest.approx(theirs.confidences, abs=1e-4)
