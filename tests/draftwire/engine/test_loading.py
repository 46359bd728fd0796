"""A model that cannot be served is refused in one line that names the cause."""

import shutil
from pathlib import Path

import pytest
import sentencepiece
import torch
from safetensors.torch import load_file, save_file

from draftwire.engine.weights.hub import ModelFiles
from draftwire.engine.weights.tokenizer import load_tokenizer
from draftwire.errors import ConfigError
from orchestrator.text.vocabulary import Vocabulary
from tests.support.models import TARGET, copy_model, make_model


def refusal(cluster, model, **flags):
    with pytest.raises(ConfigError) as caught:
        cluster.target(str(model), private=True, **flags)
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"quantization_config": {"quant_method": "hqq"}}, "quantized with hqq"),
        ({"model_type": "mamba"}, "lacks the tensor backbone"),
        ({"model_type": "abacus"}, "'abacus' is not known to transformers"),
        ({"model_type": "t5"}, "not a decoder-only language model"),
        ({"intermediate_size": None}, "intermediate_size is missing"),
        ({"hidden_size": "32"}, "hidden_size must be a whole number"),
        ({"intermediate_size": 65}, "has shape [64, 32], but [65, 32] is expected"),
        ({"num_hidden_layers": 9}, "lacks the tensor model.layers.8"),
        ({"num_hidden_layers": 7}, "does not use: model.layers.7"),
    ],
)
def test_a_config_that_cannot_work(cluster, tmp_path, config, cause):
    assert cause in refusal(cluster, copy_model(TARGET, tmp_path, config=config))


def test_weights_that_are_truncated_quantized_or_absent(cluster, tmp_path):
    weights = Path(copy_model(TARGET, tmp_path), "model.safetensors")
    tensors = load_file(Path(TARGET, "model.safetensors"))
    save_file({**tensors, "lm_head.weight": tensors["lm_head.weight"].to(torch.int8)}, weights)
    assert "quantized to torch.int8" in refusal(cluster, tmp_path)
    weights.write_bytes(weights.read_bytes()[:-100])
    assert "truncated or damaged" in refusal(cluster, tmp_path)
    weights.unlink()
    assert "has no weights" in refusal(cluster, tmp_path)


def test_flags_that_do_not_fit_the_model(cluster):
    assert "more than the 2048 positions" in refusal(cluster, TARGET, max_model_len=4096)
    assert "fewer than --max-model-len" in refusal(cluster, TARGET, max_model_len=2048, kv_cache_memory_bytes=100_000)
    assert "cannot use --device" in refusal(cluster, TARGET, device="abacus")
    assert "does not exist" in refusal(cluster, "./no/such/folder")


def test_json_files_may_have_a_bom_and_crlf(cluster, tmp_path):
    copy_model(TARGET, tmp_path)
    for name in ("config.json", "generation_config.json", "tokenizer_config.json"):
        (tmp_path / name).write_bytes(b"\xef\xbb\xbf" + (tmp_path / name).read_bytes().replace(b"\n", b"\r\n"))
    saved = cluster.client(cluster.target(str(tmp_path), private=True))
    assert (
        saved.complete("Hi", seed=1, max_tokens=8).token_ids
        == cluster.client().complete("Hi", seed=1, max_tokens=8).token_ids
    )


def first_tokens(cluster, model):
    return cluster.client(cluster.target(str(model), private=True)).complete("Hi", seed=1, max_tokens=8).token_ids


def test_the_weights_are_those_that_transformers_takes(cluster, tmp_path):
    stale, fresh = make_model(tmp_path / "stale", seed=1, shard_size="60KB"), make_model(tmp_path / "fresh", seed=2)
    old, new = first_tokens(cluster, stale), first_tokens(cluster, fresh)
    shutil.copy(Path(fresh, "model.safetensors"), stale)
    assert first_tokens(cluster, stale) == new != old
    named = {"transformers_weights": "model.safetensors.index.json"}
    assert first_tokens(cluster, copy_model(stale, tmp_path / "named", config=named)) == old


def test_shards_that_overlap_or_are_missing(cluster, tmp_path):
    first, second, *_ = sorted(Path(make_model(tmp_path, shard_size="60KB")).glob("model-*"))
    save_file(load_file(first) | load_file(second), tmp_path / "both")
    (tmp_path / "both").replace(second)
    assert "in two of its shards" in refusal(cluster, tmp_path)
    second.unlink()
    assert f"lacks {second.name}" in refusal(cluster, tmp_path)


def test_an_adapter_beside_the_weights_is_not_ignored(cluster, tmp_path):
    Path(copy_model(TARGET, tmp_path), "adapter_config.json").write_text('{"peft_type": "LORA"}')
    assert "lacks adapter_model.safetensors" in refusal(cluster, tmp_path)


def test_the_transformers_runner_accounts_for_every_tensor_too(cluster, tmp_path):
    tensors = load_file(Path(TARGET, "model.safetensors")) | {"model.layers.0.extra": torch.ones(1)}
    save_file(tensors, Path(copy_model(TARGET, tmp_path), "model.safetensors"))
    assert "model.layers.0.extra" in refusal(cluster, tmp_path, runner="transformers")


def test_a_tokenizer_that_is_only_a_sentencepiece_model(cluster, tmp_path):
    folder = Path(make_model(tmp_path, vocab_size=320, bos_token_id=1, eos_token_id=2))
    for name in ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"):
        (folder / name).unlink()
    text = "the drafter changes the speed and never the output"
    with (folder / "tokenizer.model").open("wb") as file:
        options = {"model_type": "bpe", "byte_fallback": True, "vocab_size": 300, "minloglevel": 2}
        sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter([text] * 9), model_writer=file, **options)
    ids = sentencepiece.SentencePieceProcessor(model_file=str(folder / "tokenizer.model")).encode(text)
    assert Vocabulary(load_tokenizer(ModelFiles(str(folder)))).encode(text, 99)[-len(ids) :] == ids
    client = cluster.client(cluster.target(str(folder), private=True))
    assert client.complete("The capital is", max_tokens=2, logit_bias={ids[0]: 100}).text == " the the"


def test_a_chat_template_among_a_processors_files(tmp_path):
    Path(copy_model(TARGET, tmp_path), "chat_template.jinja").unlink()
    (tmp_path / "chat_template.json").write_text('{"chat_template": "{{ messages }}"}')
    assert load_tokenizer(ModelFiles(str(tmp_path))).chat_templates == {"default": "{{ messages }}"}
