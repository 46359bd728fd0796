"""A model that cannot be served is refused in one line that names the cause."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from draftwire.errors import ConfigError
from tests.support.models import TARGET, copy_model


def refusal(cluster, model, **flags):
    with pytest.raises(ConfigError) as caught:
        cluster.target(str(model), private=True, **flags)
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"quantization_config": {"quant_method": "gptq"}}, "quantized with gptq"),
        ({"model_type": "mamba"}, "is a 'mamba' model, whose state cannot be rolled back"),
        ({"model_type": "abacus"}, "'abacus' is not known to transformers"),
        ({"model_type": "t5"}, "not a decoder-only language model"),
        ({"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}, "depends on the sequence's length"),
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
