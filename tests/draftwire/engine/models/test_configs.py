"""What a config says, and what it leaves out, is read as transformers reads it."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from draftwire.engine.models.families import FAMILIES, parse_config
from draftwire.engine.runner import Segment
from draftwire.engine.runners.load_spec import decoder_fingerprint
from draftwire.engine.weights.settings import Settings
from draftwire.errors import ConfigError
from tests.support.families import FACTORS, TRANSFORMERS_4, YARN, make_family
from tests.support.models import TARGET, copy_model, make_model, reference_model, start_sequence
from tests.support.runners import load

PROMPT = list(range(30))
_INDEXER = {"n_heads": 4, "kv_heads": 1, "head_dim": 256, "budget": 8, "compress_ratio": 4}
# What a family's defaults lack for a model that runs.
NEEDED = {
    "glm4_moe": {"head_dim": 128},
    "qwen4_exp_text": {f"indexer_{key}": value for key, value in _INDEXER.items()},
}


def parse(context=None, **values):
    return parse_config(Settings(values, "config.json"), context)


def logits(folder, tokens=PROMPT, **flags):
    runner = load(folder, **flags).runner
    return runner.run([Segment(start_sequence(runner, slots=len(tokens)), tokens, outputs=len(tokens))]).logits.numpy()


def assert_equals_transformers(folder, **flags):
    with torch.no_grad():
        expected = reference_model(folder)(torch.tensor([PROMPT])).logits[0]
    np.testing.assert_allclose(logits(folder, **flags), expected, atol=3e-4)


@pytest.mark.parametrize("family", [name for name in FAMILIES if name in transformers.CONFIG_MAPPING])
def test_an_empty_config_has_the_familys_own_defaults(family):
    given = NEEDED.get(family, {})
    spelled_out = json.loads(transformers.AutoConfig.for_model(family, **given).to_json_string(use_diff=False))
    assert parse(model_type=family, **given) == parse(**spelled_out)


# Fields of transformers' configs that say nothing of the arithmetic, or that its models do not read either.
INERT = re.compile(
    r".*(dropout|pdrop|token_id|_range|use_cache|router_logits|aux_loss_coef|jitter_noise|pretraining_tp|predict_layers)"
    # These follow from others, or from the stored tensors.
    r"|qk_head_dim|number_of_conv_states|split_ngram_parts|seed|.*ngram_vocab_size.*|expand"
    # And these are for the MTP layers, for starting to train, or for choosing a kernel.
    r"|.*mtp_layer.*|time_step_(min|max|floor)|rescale_prenorm_residual|chunk_size|use_mamba_kernels|num_logits_to_keep"
    r"|mamba_ssm_cache_dtype|residual_in_fp32|moe_shared_expert_overlap"
)
UNREAD = {
    ("gemma3_text", "attn_logit_softcapping"),
    ("gemma3_text", "_sliding_window_pattern"),
    *(("gemma4_text", key) for key in ("num_experts", "top_k_experts", "moe_intermediate_size")),  # without experts
    *(("nemotron_h", key) for key in ("attention_bias", "mamba_proj_bias", "n_shared_experts")),
    ("phi3", "original_max_position_embeddings"),  # without scaling
}


@pytest.mark.parametrize("family", [name for name in FAMILIES if name in transformers.CONFIG_MAPPING])
def test_no_field_of_a_familys_config_is_passed_over(family, monkeypatch):
    read, optional = set(), Settings.optional
    monkeypatch.setattr(Settings, "optional", lambda self, key, kind: read.add(key) or optional(self, key, kind))
    monkeypatch.setattr(Settings, "ids", lambda self, key: read.add(key) or [])
    parse(model_type=family, head_dim=128, ple_layer_ids=[1], eos_token_id=0)
    fields = transformers.AutoConfig.for_model(family).to_dict().keys() - transformers.PretrainedConfig().to_dict()
    assert [field for field in fields - read if not INERT.fullmatch(field) and (family, field) not in UNREAD] == []


def test_a_window_that_is_null_is_not_one_that_is_left_out():
    assert set(parse(model_type="mistral").windows) == {4096}
    assert set(parse(model_type="mistral", sliding_window=None).windows) == {0}


def test_gemma_3_as_transformers_4_saved_it(tmp_path_factory):
    path = Path(make_family("gemma3_text", tmp_path_factory), "config.json")
    config = {
        key: value
        for key, value in json.loads(path.read_text()).items()
        if "rope" not in key and "layer_types" not in key
    }
    older = {"rope_theta": 5e4, "rope_local_base_freq": 70.0, "rope_scaling": {"rope_type": "linear", "factor": 3.0}}
    path.write_text(json.dumps({**config, **older, "sliding_window_pattern": 3}))
    assert_equals_transformers(str(path.parent))


def test_yarn_extends_the_context(tmp_path):
    model = make_model(tmp_path, "qwen2", max_position_embeddings=16, rope_scaling=dict(YARN))
    for runner in ("cpu", "transformers"):
        assert_equals_transformers(model, longest=64, runner=runner)
        assert load(model, longest=None, runner=runner).info.max_model_len == 64
    assert parse(model_type="gpt_oss").max_positions == 131072  # which already holds the factor


@pytest.mark.skipif(TRANSFORMERS_4, reason="transformers 4 reads it for longrope only")
def test_the_trained_length_at_the_top_level_has_the_last_word(tmp_path):
    inner = make_model(tmp_path / "inner", rope_scaling=dict(YARN))
    outer = copy_model(inner, tmp_path / "outer", config={"original_max_position_embeddings": 100})
    assert_equals_transformers(outer)
    assert not np.allclose(logits(inner), logits(outer), atol=1e-2)


def test_yarns_attn_factor_multiplies_its_magnitude_and_attention_factor_replaces_it():
    def magnitude(**keys):
        return parse(model_type="qwen3", rope_scaling={**YARN, **keys}).rope.magnitude

    assert magnitude() == pytest.approx(1.1386, abs=1e-4)
    assert magnitude(attn_factor=0.87825) == pytest.approx(1, abs=1e-4)
    assert magnitude(attn_factor=0.87825, attention_factor=1.5) == 1.5


def test_a_setting_that_changes_the_logits_changes_the_fingerprint():
    changes = [{}, {"logits_scaling": 2.0}, {"residual_multiplier": 2.0}, {"attention_multiplier": 2.0}]
    assert len({decoder_fingerprint("", parse(model_type="granite", **change)) for change in changes}) == len(changes)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"model_type": "mixtral", "num_experts_per_tok": 9}, "num_experts_per_tok is 9"),
        ({"model_type": "glm4_moe", "head_dim": 128, "n_group": 3}, "n_group must divide"),
        ({"model_type": "qwen3_5_text", "linear_num_key_heads": 5}, "linear_num_key_heads must divide"),
        ({"model_type": "phi3", "rope_scaling": {"type": "longrope", **FACTORS}}, "short_factor must hold 48 numbers"),
        ({"model_type": "qwen4_text", "indexer_budget": 2049}, "indexer_budget must be a multiple"),
        ({"model_type": "qwen4_moe_text", "ple_layer_ids": [0]}, "ple_layer_ids must be layers"),
        ({"model_type": "qwen4_moe_text", "ple_layer_ids": [2]}, "eos_token_id is needed"),
        ({"model_type": "nemotron_h", "hybrid_override_pattern": "MX"}, "hybrid_override_pattern must give"),
        ({"model_type": "nemotron_h", "layers_block_type": ["mamba"], "time_step_limit": [0, 1]}, "time_step_limit"),
        ({"model_type": "deepseek_v3", "topk_method": "greedy"}, "topk_method must be noaux_tc"),
        ({"model_type": "smollm3", "no_rope_layers": [1]}, "no_rope_layers must have an entry"),
        ({"model_type": "gemma3", "text_config": {"head_dim": "8"}}, r"text_config\.head_dim must be a whole number"),
        ({"model_type": "gemma3_text", "use_bidirectional_attention": True}, "an embedding model"),
        ({"model_type": "llama", "is_causal": False}, "an embedding model"),
        ({"model_type": "llama", "per_layer_config": {"0": {"head_dim": 8}}}, "per_layer_config is not supported"),
        ({"model_type": "llama", "rope_scaling": {"type": "dynamic", "alpha": 1000}}, r"rope_scaling\.alpha is 1000"),
        ({"model_type": "qwen3", "rope_scaling": {**YARN, "extrapolation_factor": 0}}, "extrapolation_factor is 0"),
        ({"model_type": "mistral", "rope_parameters": {**YARN, "llama_4_scaling_beta": 0.1}}, "scaling_beta is 0.1"),
        ({"model_type": "gemma3_text", "rope_parameters": {"rope_theta": 5e4}}, "must be under full_attention"),
        ({"model_type": "qwen3", "rope_theta": 1, "rope_scaling": YARN}, "rope_theta must be above 1"),
        ({"model_type": "qwen3", "rope_scaling": {**YARN, "factor": 1e308}}, "factor is 1e.308, which is too large"),
        ({"model_type": "qwen3", "rms_norm_eps": 10**400}, "rms_norm_eps must be a number"),
        ({"model_type": "mistral", "sliding_window": 2**32}, "sliding_window must be at most"),
        ({"model_type": "gpt_oss", "num_local_experts": 2**31 - 1}, "num_local_experts must be at most 4096"),
        ({"model_type": "gemma4", "text_config": {"num_hidden_layers": 10**9}}, "num_hidden_layers must be at most"),
    ],
)
def test_a_config_that_cannot_work_is_refused_by_name(config, cause):
    with pytest.raises(ConfigError, match=cause):
        parse(**config)


def test_an_option_that_the_layers_lack_falls_to_transformers(tmp_path):
    model = make_model(tmp_path, hidden_act="relu")
    assert load(model).info.runner == "transformers"
    with pytest.raises(ConfigError, match="hidden_act 'relu' is not one of"):
        load(model, runner="cpu")


def resaved(folder, change):
    path = Path(folder, "model.safetensors")
    save_file({name: tensor.clone() for name, tensor in change(load_file(path)).items()}, path.with_suffix(".new"))
    path.with_suffix(".new").replace(path)
    return folder


@pytest.mark.parametrize(("family", "part"), [("qwen3", "k_norm.weight"), ("qwen2", "q_proj.bias")])
def test_a_model_without_its_norms_or_biases_is_refused(tmp_path, family, part):
    kind = part.partition("_")[2] if "bias" in part else part
    model = resaved(make_model(tmp_path, family), lambda tensors: {k: v for k, v in tensors.items() if kind not in k})
    with pytest.raises(ConfigError, match=f"lacks the tensor model.layers.0.self_attn.{part}"):
        load(model)


def test_a_bias_that_the_config_does_not_have_is_refused(tmp_path):
    extra = {"model.layers.0.self_attn.o_proj.bias": torch.ones(32)}
    with pytest.raises(ConfigError, match=r"does not use: model\.layers\.0\.self_attn\.o_proj\.bias"):
        load(resaved(copy_model(TARGET, tmp_path), lambda tensors: tensors | extra))


def test_tied_embeddings_that_are_stored_as_the_head(tmp_path):
    model = make_model(tmp_path, tie_word_embeddings=True)
    expected = logits(model)
    resaved(model, lambda tensors: {k.replace("model.embed_tokens", "lm_head"): v for k, v in tensors.items()})
    np.testing.assert_array_equal(logits(model), expected)


@pytest.mark.parametrize(("name", "prefix"), [("glm4_moe", "model.layers.2"), ("qwen3_5_text", "mtp")])
def test_layers_for_multi_token_prediction_are_left_aside(tmp_path_factory, name, prefix):
    model = make_family(name, tmp_path_factory)
    expected = logits(model)
    extra = {f"{prefix}.{part}.weight": torch.ones(3) for part in ("eh_proj", "self_attn.q_proj")}
    np.testing.assert_array_equal(logits(resaved(model, lambda tensors: tensors | extra)), expected)
