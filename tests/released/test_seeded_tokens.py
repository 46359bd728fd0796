"""A release's seeded tokens on the CPU runner stay the same, and so does the identity that its replicas go by."""

import json
from pathlib import Path

import pytest

RECORD = json.loads(Path(__file__).with_name("seeded_tokens.json").read_text())


@pytest.mark.parametrize("case", RECORD, ids=lambda case: " ".join(case["flags"].values()))
def test_the_fixture_gives_the_recorded_tokens(cluster, case):
    client = cluster.client(cluster.target(private=True, **case["flags"]))
    assert client.info().model.weights_fingerprint == case["weights_fingerprint"]
    result = client.complete("Hello there", seed=7, max_tokens=48, ignore_eos=True, logprobs=0)
    assert result.token_ids == case["tokens"]
    assert sum(entry.chosen.logprob for entry in result.logprobs) == pytest.approx(case["logprob"], abs=1e-10)
