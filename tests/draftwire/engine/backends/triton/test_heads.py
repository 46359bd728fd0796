"""Every draft head on the kernels proposes what it does on the native ones, and guesses on the device."""

import numpy as np
import pytest

from draft_service.tree.growth import TreeBuilder
from draftwire.engine.sampling.host_sampler import HostSampler
from draftwire.proposal import Budget
from tests.support.assistants import Reference, make_pair
from tests.support.cluster import read_trace
from tests.support.heads import PUBLISHED, target_of
from tests.support.models import FIXTURES, SOME_TOKENS
from tests.support.service_calls import Proposing, opening, record_guesses
from tests.support.triton_device import FLAGS, PATIENT

TREE = "[[0], [1], [0, 0], [1, 0], [1, 0, 1]]"


def proposals(cluster, name, trace, **flags):
    """The trees of a short request, and the confidence of every guess."""
    drafter = cluster.drafter(str(FIXTURES / name), private=True, target_model=target_of(name), **flags)
    target = cluster.target(target_of(name))
    client = cluster.client(target, drafter, speculative_token_tree=TREE, trace=str(trace), **PATIENT)
    confidences, add = [], TreeBuilder.add

    def recording(growth, nodes, guesses):
        confidences.append(guesses.confidences)
        add(growth, nodes, guesses)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(TreeBuilder, "add", recording)
        client.complete(SOME_TOKENS[:14], seed=4, temperature=0.7, top_k=30, max_tokens=7, ignore_eos=True)
    trees = [(line["tokens"], line["parents"]) for line in read_trace(trace) if line["tokens"]]
    return trees, np.concatenate(confidences, axis=None)


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_head_proposes_the_native_runners_trees(cluster, name, monkeypatch, tmp_path):
    expected_trees, expected_confidences = proposals(cluster, name, tmp_path / "native", runner="cpu")
    monkeypatch.delattr(HostSampler, "guess")
    trees, confidences = proposals(cluster, name, tmp_path / "triton", **FLAGS)
    assert trees == expected_trees and len(trees[0][0]) == 5
    np.testing.assert_allclose(confidences, expected_confidences, atol=1e-4)


def test_gemma_4s_assistant_has_transformers_logits(cluster, monkeypatch, tmp_path):
    (target, assistant), guessed = make_pair("shared-clustered", tmp_path), record_guesses(monkeypatch)
    with Proposing(cluster.drafter(assistant, private=True, target_model=target, **FLAGS), target) as call:
        call.open(1, opening(SOME_TOKENS[:16]))
        call.commit(1, [5])
        call.ask({1: Budget.fixed([[0], [1], [0, 0], [1, 0]])})
    reference = Reference(target, assistant)
    assert len(guessed) == 3
    for (tokens, path), logits in guessed.items():
        np.testing.assert_allclose(logits, reference.logits(tokens, path), atol=1e-3)
