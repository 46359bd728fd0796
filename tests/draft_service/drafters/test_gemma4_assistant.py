"""Gemma 4's assistant drafts as transformers' does, though it never sees the target's cache."""

from functools import cache

import numpy as np
import pytest

from draft_service.inspection import inspect
from draft_service.options import TargetChoice
from draftwire.errors import ConfigError
from draftwire.process.options import HeadOptions
from draftwire.process.progress import no_progress
from tests.draft_service.drafters.test_heads import TREE, draft_with_partial_acceptance
from tests.support.assistants import Reference, make_pair
from tests.support.gguf_files import with_keys, write_gguf
from tests.support.models import SOME_TOKENS, TARGET
from tests.support.service_calls import Proposing, record_guesses


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    return cache(lambda name: make_pair(name, tmp_path_factory.mktemp(name)))


def assert_as_transformers(guessed, target, assistant, every):
    reference = Reference(target, assistant)
    assert guessed
    for (tokens, path), logits in list(guessed.items())[::every]:
        np.testing.assert_allclose(logits, reference.logits(tokens, path), atol=3e-4, rtol=0)


@pytest.mark.parametrize(("name", "runner"), [("shared-clustered", "cpu"), ("unified", "torch")])
def test_trees_in_a_batch_have_transformers_logits_after_many_rounds(cluster, pair, monkeypatch, name, runner):
    (target, assistant), guessed = pair(name), record_guesses(monkeypatch)
    drafter = cluster.drafter(assistant, private=True, target_model=target, runner=runner, max_num_batched_tokens=8)
    with Proposing(drafter, target) as call:
        draft_with_partial_acceptance(call)
    assert_as_transformers(guessed, target, assistant, every=7)


def test_from_gguf_through_the_services_it_changes_no_token_and_reuses_a_prompt(cluster, pair, monkeypatch, tmp_path):
    (target, assistant), guessed = pair("keys-as-values"), record_guesses(monkeypatch)
    model = write_gguf(target, tmp_path / "model.gguf", "gemma4")
    edit = with_keys({".nextn_predict_layers": 2})
    head = write_gguf(assistant, tmp_path / "mtp-model.gguf", "gemma4-assistant", edit=edit)
    served, drafter = cluster.target(model, private=True), cluster.drafter(head, private=True, target_model=model)
    client = cluster.client(served, drafter, speculative_token_tree=str(TREE))
    options = {"seed": 1, "temperature": 5, "max_tokens": 12, "ignore_eos": True}
    cold = client.complete(SOME_TOKENS, **options)
    guessed.clear()
    warm = client.complete(SOME_TOKENS, **options)
    assert cold.token_ids == warm.token_ids == cluster.client(served).complete(SOME_TOKENS, **options).token_ids
    assert warm.finish.usage.cached_tokens == 32 and warm.finish.acceptance.accepted_tokens > 0
    assert_as_transformers(guessed, target, assistant, every=3)


def test_inspect_says_what_it_reads(pair):
    target, assistant = pair("shared-clustered")
    facts = dict(inspect(assistant, None, TargetChoice(target), HeadOptions(), no_progress))
    assert facts["reads"] == "the inputs of layers [0, 1], and the final norm's output, of width 32"
    assert facts["each round"].startswith(f"{3 * 32 * 4} bytes for each token")


def test_it_is_refused_for_another_target_and_with_other_layers(pair):
    def check(target, **overrides):
        inspect(pair("shared-clustered")[1], None, TargetChoice(target), HeadOptions(**overrides), no_progress)

    with pytest.raises(ConfigError, match=r"is an assistant for Gemma 4, which .* is not"):
        check(TARGET)
    with pytest.raises(ConfigError, match="its layer 1 reads keys of another shape"):
        check(pair("keys-as-values")[0])
    with pytest.raises(ConfigError, match="--aux-layers does not apply"):
        check(pair("shared-clustered")[0], aux_layers="0,1")
