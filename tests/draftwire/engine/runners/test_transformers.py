"""Architectures that the native decoder lacks, through the three services."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from draftwire.errors import ConfigError
from tests.support.models import make_model, reference_model

GPT2, DISTILGPT2 = "openai-community/gpt2", "distilbert/distilgpt2"
TREE = "[[0], [1], [0, 0], [1, 0], [0, 0, 0]]"


def greedy(model, prompt, count):
    with torch.no_grad():
        tokens = model.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=count, eos_token_id=None)
    return tokens[0, len(prompt) :].tolist()


def test_gpt2_with_distilgpt2_drafting_equals_transformers(cluster):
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


def test_a_model_that_turns_out_to_keep_no_kv_cache_is_refused_by_name(cluster, tmp_path):
    with pytest.raises(ConfigError, match="is a 'rwkv' model, whose state cannot be rolled back"):
        cluster.target(make_model(tmp_path, "rwkv"), private=True)
