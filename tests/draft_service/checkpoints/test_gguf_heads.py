"""Draft heads that llama.cpp's converter wrote."""

import numpy as np
import pytest
from safetensors.torch import load_file

from tests.support.heads import target_of
from tests.support.models import FIXTURES
from tests.support.service_calls import record_guesses


@pytest.mark.parametrize("path", sorted((FIXTURES / "gguf").glob("*.gguf")), ids=lambda path: path.stem)
def test_it_gives_the_upstream_logits_of_the_head_that_it_was_made_from(cluster, monkeypatch, path):
    guessed, expected = record_guesses(monkeypatch), load_file(FIXTURES / path.stem / "expected.safetensors")
    tokens, chain = expected["tokens"].tolist(), expected["draft_tokens"].tolist()
    target = target_of(path.stem)
    drafter = cluster.drafter(str(path), private=True, target_model=target)
    client = cluster.client(cluster.target(target), drafter, num_speculative_tokens=3)
    client.complete(tokens[:-1], temperature=0, max_tokens=8)
    logits = [guessed[tuple(tokens), tuple(chain[:depth])] for depth in range(3)]
    np.testing.assert_allclose(logits, expected["draft_logits"], atol=1e-4, rtol=0)
