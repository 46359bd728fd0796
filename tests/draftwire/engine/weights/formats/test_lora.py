"""A model with an adapter gives what PEFT gives."""

import shutil
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

from draftwire.engine.weights.checkpoint import Checkpoint
from draftwire.engine.weights.hub import ModelFiles
from draftwire.engine.weights.tokenizer import load_tokenizer
from draftwire.errors import ConfigError
from tests.support.families import make_family
from tests.support.gguf_files import Type, write_gguf
from tests.support.models import (
    TARGET,
    VOCAB,
    copy_model,
    logits_of,
    make_model,
    prompt_logits,
    reference_model,
    served_tokens,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

STACKS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]


def train(base, folder, vocab_size=None, **options):
    """Saves an adapter whose every parameter has moved, and returns PEFT's model."""
    model = reference_model(base)
    if vocab_size:
        model.resize_token_embeddings(vocab_size, mean_resizing=False)
    model = peft.get_peft_model(
        model, peft.LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": "all-linear", **options})
    )
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return model


@pytest.fixture(scope="module")
def adapter(tmp_path_factory):
    """Its folder, and one that PEFT has merged it into."""
    folder, merged = tmp_path_factory.mktemp("adapter"), copy_model(TARGET, tmp_path_factory.mktemp("merged"))
    train(TARGET, folder).merge_and_unload().save_pretrained(merged)
    return str(folder), merged


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"use_rslora": True, "rank_pattern": {"q_proj": 2}, "alpha_pattern": {r"layers\.1\..*_proj": 11}}),
        ("llama", {"use_dora": True}),
        ("llama", {"modules_to_save": ["lm_head", "input_layernorm"]}),
        ("llama", {"vocab_size": VOCAB + 3, "target_modules": ["embed_tokens", "lm_head", "v_proj"]}),
        ("llama-biases-mha", {"bias": "all"}),
        ("llama-biases-mha", {"lora_bias": True}),
        ("llama-tied-sharded", {"target_modules": ["embed_tokens", "o_proj"]}),
        ("llama-tied-sharded", {"target_modules": ["lm_head"]}),
        ("llama-tied-sharded", {"vocab_size": VOCAB + 3, "target_modules": ["embed_tokens"]}),
        ("llama-tied-sharded", {"vocab_size": VOCAB + 3}),
        ("llama-tied-sharded", {"modules_to_save": ["embed_tokens"]}),
        ("llama-tied-sharded", {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
        ("llama-tied-sharded", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
        ("phi3", {}),
        ("gemma3", {}),
        ("qwen3_moe-normalized", {"alpha_pattern": {r"gate\.weight": 2}}),
        ("qwen3_moe-normalized", {"target_modules": ["q_proj"], "modules_to_save": ["experts"]}),
        ("mixtral", {}),
        ("mixtral", {"target_modules": ["q_proj"], "modules_to_save": ["gate"]}),
        ("mixtral-stacked", {"target_modules": [], "target_parameters": STACKS[1:], "use_rslora": True}),
        ("granitemoe", {"target_modules": ["q_proj"], "target_parameters": ["gate_up_proj", "down_proj"]}),
        ("granitemoe", {"target_modules": ["q_proj"], "modules_to_save": ["router"]}),
        ("glm4_moe", {}),
        ("glm4_moe", {"target_modules": ["q_proj"], "modules_to_save": ["gate"]}),
        ("gpt_oss", {"target_parameters": STACKS, "modules_to_save": ["router"]}),
        ("qwen3_5_moe", {"target_parameters": STACKS, "alpha_pattern": {"experts.down_proj": 2}}),
    ],
)
def test_an_adapters_folder_is_a_model(family, options, tmp_path, tmp_path_factory):
    base = make_family(family, tmp_path_factory)
    expected = logits_of(train(base, tmp_path, **options))
    np.testing.assert_allclose(prompt_logits(tmp_path), expected, atol=5e-4)
    assert np.abs(prompt_logits(base) - expected[:, :VOCAB]).max() > 0.1


def test_square_experts_are_read_the_right_way_round_or_refused(tmp_path):
    base = make_model(tmp_path / "base", "mixtral", num_local_experts=3, intermediate_size=24)
    folder = tmp_path / "adapter"
    expected = logits_of(train(base, folder, target_modules=[], target_parameters=STACKS))
    # PEFT 0.18 took the outputs for inputs.
    tensors = load_file(folder / "adapter_model.safetensors")
    for name in [name for name in tensors if "lora_A" in name]:
        other = name.replace("lora_A", "lora_B")
        a, b = tensors[name].unflatten(0, (3, 4)), tensors[other].unflatten(1, (4, 3))
        tensors[name], tensors[other] = b.permute(2, 1, 0).flatten(0, 1), a.permute(2, 1, 0).flatten(1)
    old = copy_model(folder, tmp_path / "old", adapter_config={"peft_version": "0.18.1"})
    save_file({name: each.contiguous() for name, each in tensors.items()}, f"{old}/adapter_model.safetensors")
    np.testing.assert_allclose(prompt_logits(old), expected, atol=5e-4)

    expected = logits_of(train(base, folder, target_modules=[], target_parameters=STACKS[:1]))
    np.testing.assert_allclose(prompt_logits(folder), expected, atol=5e-4)
    with pytest.raises(ConfigError, match="peft_version is too old to tell"):
        prompt_logits(copy_model(folder, old, adapter_config={"peft_version": "0.18.1"}))


def test_every_way_to_give_it_serves_the_merged_model(cluster, adapter, tmp_path):
    folder, merged = adapter
    expected = served_tokens(cluster, merged)
    assert served_tokens(cluster, TARGET, lora=folder) == expected != served_tokens(cluster, TARGET)
    assert (
        served_tokens(cluster, folder, cluster.drafter(TARGET, private=True, lora=f"{folder}/adapter_config.json"))
        == expected
    )
    assert served_tokens(cluster, write_gguf(TARGET, tmp_path / "f32.gguf"), lora=folder) == expected
    beside = copy_model(
        folder, copy_model(TARGET, tmp_path / "both"), adapter_config={"base_model_name_or_path": "./gone"}
    )
    assert served_tokens(cluster, beside) == expected


def test_its_own_tokenizer_comes_first(adapter, tmp_path):
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(Path(TARGET, name), copy_model(adapter[0], tmp_path))
    (tmp_path / "chat_template.jinja").write_text("its own")
    assert load_tokenizer(ModelFiles(TARGET).with_adapter(str(tmp_path))).chat_templates == {"default": "its own"}


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"peft_type": "IA3"}, "is 'IA3', and not LORA"),
        ({"init_lora_weights": "pissa"}, "changed the base model as well"),
        ({"layer_replication": [[0, 2]]}, "layer_replication is set"),
        ({"alpha_pattern": {"(": 1}}, "not a regular expression"),
        ({"base_model_name_or_path": "/gone/base"}, "/gone/base does not exist; give its unquantized base"),
        ({"base_model_name_or_path": None}, "base_model_name_or_path is missing"),
    ],
)
def test_an_adapter_that_cannot_be_merged(adapter, tmp_path, config, cause):
    with pytest.raises(ConfigError, match=cause):
        Checkpoint(ModelFiles(copy_model(adapter[0], tmp_path, adapter_config=config)))


def test_a_model_that_cannot_take_it(cluster, adapter, other_model, tmp_path):
    folder, quantized = adapter[0], write_gguf(TARGET, tmp_path / "q8.gguf", kind=Type.Q8_0)
    cases = [
        (other_model, {"lora": folder}, "is for another model"),
        (quantized, {"lora": folder}, "merged only into unquantized weights"),
        (folder, {"lora": copy_model(folder, tmp_path / "second")}, "cannot add a second"),
        (TARGET, {"lora": TARGET}, "lacks adapter_config.json"),
        (TARGET, {"lora": quantized}, "--lora takes the folder"),
        (folder, {"runner": "transformers"}, "has an adapter, which the transformers runner does not take"),
    ]
    for model, flags, cause in cases:
        with pytest.raises(ConfigError, match=cause):
            cluster.target(model, private=True, **flags)
