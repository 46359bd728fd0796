"""Architectures that the native decoder lacks, through the three services."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from draftwire.errors import ConfigError
from tests.support.families import LINEAR_EXPERTS, PIXTRAL, YARN
from tests.support.models import make_model, reference_model

GPT2, DISTILGPT2 = "openai-community/gpt2", "distilbert/distilgpt2"
TREE = "[[0], [1], [0, 0], [1, 0], [0, 0, 0]]"


def greedy(model, prompt, count):
    with torch.no_grad():
        tokens = model.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=count, eos_token_id=None)
    return tokens[0, len(prompt) :].tolist()


def test_gpt2_with_distilgpt2_drafting_equals_transformers(cluster, monkeypatch):
    monkeypatch.setattr("target_service.target._TIMING_SECONDS", 0)  # no planner will read the timings
    target, drafter = cluster.target(GPT2, private=True), cluster.drafter(DISTILGPT2, private=True)
    text = "The best way to learn a language is"
    expected = greedy(reference_model(GPT2), AutoTokenizer.from_pretrained(GPT2).encode(text), 16)
    for rounds in ({"num_speculative_tokens": 3}, {"speculative_token_tree": TREE}):
        result = cluster.client(target, drafter, **rounds).complete(text, temperature=0, max_tokens=16)
        assert result.token_ids == expected
        assert 0 < result.finish.acceptance.accepted_tokens < result.finish.acceptance.draft_tokens


@pytest.mark.parametrize("family", ["gptj", "bloom"])
def test_a_sequence_runs_to_the_models_last_position(cluster, tmp_path, family):
    """The drafter is asked for trees, which bloom cannot do, and which would take gptj past its positions."""
    sizes = {"max_position_embeddings": 32, "rotary_dim": 8}
    model = make_model(tmp_path / "target", "gptj", **sizes)
    drafter = cluster.drafter(make_model(tmp_path / "draft", family, **sizes), private=True)
    client = cluster.client(cluster.target(model, private=True), drafter, speculative_token_tree=TREE)
    result = client.complete([1, 2, 3], temperature=0, max_tokens=29, ignore_eos=True)
    assert result.token_ids == greedy(reference_model(model), [1, 2, 3], 29)
    assert result.finish.acceptance.draft_tokens > 10


def test_what_the_runner_cannot_do_is_refused(cluster, tmp_path):
    model = make_model(tmp_path, "gpt2")
    with pytest.raises(ConfigError, match="needs the native CPU runner"):
        cluster.target(model, private=True, quantization="int8")
    with pytest.raises(ConfigError, match="--tensor-parallel-size needs the torch runner"):
        cluster.target(model, private=True, tensor_parallel_size=2)
    tensors = load_file(weights := Path(model, "model.safetensors"))
    save_file({name: tensor.clone() for name, tensor in tensors.items() if "ln_f.bias" not in name}, tmp_path / "cut")
    (tmp_path / "cut").replace(weights)
    with pytest.raises(ConfigError, match=r"lacks the tensor transformer\.ln_f\.bias"):
        cluster.target(model, private=True)


STATEFUL = {
    "mamba": {},
    "rwkv": {},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "qwen3_next": {**LINEAR_EXPERTS, "moe_intermediate_size": 32},
}


@pytest.mark.parametrize("family", STATEFUL)
def test_a_model_that_cannot_be_rolled_back_is_served_without_proposals(cluster, tmp_path, family):
    model, prompt = make_model(tmp_path, family, **STATEFUL[family]), list(range(30))
    target = cluster.target(model, private=True)
    result = cluster.client(target, cluster.drafter("suffix")).complete(
        prompt, temperature=0, max_tokens=12, ignore_eos=True
    )
    with torch.no_grad():
        logits = reference_model(model)(torch.tensor([prompt + result.token_ids]), use_cache=False).logits
    assert result.token_ids == logits[0, len(prompt) - 1 : -1].argmax(-1).tolist()
    scored = cluster.client(target).complete(prompt[:4], max_tokens=0, prompt_logprobs=0).prompt_logprobs
    expected = logits[0].log_softmax(-1)[range(3), prompt[1:4]].tolist()
    assert [entry.chosen.logprob for entry in scored[1:]] == pytest.approx(expected, abs=1e-3)
    with pytest.raises(ConfigError, match="the target verifies none"):
        cluster.client(target, cluster.drafter("suffix"), num_speculative_tokens=2)
    with pytest.raises(ConfigError, match=f"is a '{family}' model, whose state cannot be rolled back"):
        cluster.drafter(model, private=True)


def test_the_language_model_inside_one_that_takes_images(cluster, tmp_path):
    model = make_model(tmp_path, wrapper=("llava", {**PIXTRAL, "vision_feature_layer": -1}))
    client = cluster.client(cluster.target(model, private=True), cluster.drafter(), speculative_token_tree=TREE)
    result = client.complete([1, 2, 3], temperature=0, max_tokens=12, ignore_eos=True)
    assert result.token_ids == greedy(reference_model(model), [1, 2, 3], 12)


def test_yarns_attn_factor_counts_as_it_does_natively(cluster, tmp_path):
    model = make_model(tmp_path, "qwen3", rope_scaling={**YARN, "attn_factor": 0.87825})
    scores = []
    for runner in ("cpu", "transformers"):
        client = cluster.client(cluster.target(model, private=True, runner=runner))
        scores.append(
            client.complete("Hello there", temperature=0, max_tokens=1, logprobs=0).logprobs[0].chosen.logprob
        )
    assert scores[0] == pytest.approx(scores[1], abs=1e-4)
