"""A draft model that runs on the same machine's CPU as its target."""

import pytest

from draft_service.drafters.draft_model import ModelDrafter
from draftwire.info import ModelInfo
from orchestrator.rounds import propose_stream
from tests.faults.streams import seeded_request
from tests.support.cluster import eventually


@pytest.fixture
def sequences(monkeypatch):
    """Those that the drafter opens."""
    opened, original = [], ModelDrafter.open
    monkeypatch.setattr(ModelDrafter, "open", lambda *arguments: opened.append(original(*arguments)) or opened[-1])
    monkeypatch.setattr(propose_stream, "_READ_ON_SHARED_CORES", 16)
    return opened


def complete(cluster, sequences, **flags):
    prompt, options = seeded_request(1, 40, 12)
    tokens = cluster.client(drafter=cluster.drafter(), **flags).complete(prompt, **options).token_ids
    assert tokens == cluster.client().complete(prompt, **options).token_ids
    eventually(lambda: sequences and len(sequences[0].tokens) == 52)
    return prompt


def test_it_starts_after_the_first_token_and_reads_the_ends_of_a_long_prompt(cluster, sequences):
    prompt = complete(cluster, sequences, draft_ahead=True)
    told = list(sequences[0].opening.tokens)
    assert told[:-1] == prompt
    assert sequences[0].own[:16] == told[:4] + told[-12:]


def test_for_a_fixed_shape_it_reads_all_of_the_prompt(cluster, sequences):
    prompt = complete(cluster, sequences, num_speculative_tokens=2)
    assert sequences[0].own[:40] == prompt


def test_on_another_machine_it_reads_the_whole_prompt_beside_the_target(cluster, sequences, monkeypatch):
    monkeypatch.setattr(ModelInfo, "shares_cores_with", lambda self, other: False)
    prompt = complete(cluster, sequences, draft_ahead=True)
    assert list(sequences[0].opening.tokens) == sequences[0].own[:40] == prompt
