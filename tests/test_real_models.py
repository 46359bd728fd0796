"""SmolLM2 from the Hub, through the three services."""

import pytest
import torch
from transformers import AutoTokenizer

from draftwire.client import Chat
from tests.support.models import reference_model

SMALL, MEDIUM = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"
QUESTIONS = ["Write a Python function that reverses a string.", "Name three rivers of Europe, and where each one ends."]
EXCUSABLE_GAP = 0.05


@pytest.fixture(autouse=True)
def brief_timing(monkeypatch):
    monkeypatch.setattr("target_service.target._SIZES", (1, 4, 8))


def chat(question):
    return Chat([{"role": "user", "content": question}])


@pytest.mark.parametrize("model", [SMALL, MEDIUM])
def test_greedy_output_equals_transformers_in_float32(cluster, model):
    client = cluster.client(cluster.target(model), cluster.drafter(SMALL), num_speculative_tokens=4)
    reference, tokenizer = reference_model(model), AutoTokenizer.from_pretrained(model)
    for question in QUESTIONS:
        result = client.complete(chat(question), temperature=0, max_tokens=32)
        prompt = tokenizer.apply_chat_template(chat(question).messages, add_generation_prompt=True, return_dict=False)
        assert result.finish.usage.prompt_tokens == len(prompt)
        assert result.text == tokenizer.decode(result.token_ids, skip_special_tokens=True)
        with torch.no_grad():
            logits = reference(torch.tensor([prompt + result.token_ids])).logits[0, len(prompt) - 1 : -1]
        for position, (token, row) in enumerate(zip(result.token_ids, logits, strict=True)):
            if gap := float(row.max() - row[token]):
                print(f"{model}, token {position}: ours is {token}, transformers' {int(row.argmax())}, gap {gap:.4f}")
            assert gap < EXCUSABLE_GAP


def test_seeded_output_is_the_same_with_no_a_real_a_perfect_and_a_useless_drafter(cluster):
    target = cluster.target(MEDIUM)
    drafters = {
        "real": cluster.drafter(SMALL),
        "perfect": cluster.drafter(MEDIUM, private=True, quantization="none", threads=2),
        "useless": cluster.scripted(lambda tokens, budget: [40_000, 40_001, 40_002]),
    }

    def complete(drafter, max_tokens, **flags):
        client = cluster.client(target, drafter, **flags)
        return client.complete(chat(QUESTIONS[0]), temperature=0.8, seed=11, max_tokens=max_tokens)

    plain, rates = complete(None, 48).token_ids, {}
    # The real one is right about the first two dozen tokens.
    for name, length in {"real": 48, "perfect": 16, "useless": 12}.items():
        result = complete(drafters[name], length, num_speculative_tokens=3)
        assert result.token_ids == plain[:length]
        rates[name] = result.finish.acceptance.accepted_tokens / result.finish.acceptance.draft_tokens
    assert rates["useless"] == 0 and 0.3 < rates["real"] < 1 and rates["perfect"] == 1
    assert complete(drafters["real"], 24).token_ids == plain[:24]
