"""Gemma 4's checkpoints as Google publishes them, and the configs that are refused."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from draftwire.engine.backends.cpu.cpu_backend import CpuBackend
from draftwire.engine.backends.cpu.cpu_program import CpuProgram
from draftwire.engine.models.families import parse_config
from draftwire.engine.runner import Segment
from draftwire.engine.runners.parallel.shards import Shard
from draftwire.engine.weights.settings import Settings
from draftwire.errors import ConfigError
from draftwire.hidden_states import FINAL_NORM
from draftwire.tree import TokenTree
from tests.support.families import GEMMA4_KEYS_AS_VALUES, GEMMA4_SHARED, LAYER_EMBEDDINGS
from tests.support.models import (
    SOME_TOKENS,
    load_runner,
    logits_of,
    make_model,
    prompt_logits,
    reference_model,
    start_sequence,
)

FULL = {"rope_type": "proportional", "rope_theta": 1e3}


def parse(**values):
    return parse_config(Settings({"model_type": "gemma4_text", **values}, "config.json"))


def test_googles_keys_and_the_unread_tensors_of_shared_layers(tmp_path):
    ropes = {
        "sliding_attention": {"rope_type": "default", "rope_theta": 70.0},
        "full_attention": {**FULL, "partial_rotary_factor": 0.65, "factor": 2.0},
    }
    settings = {**GEMMA4_KEYS_AS_VALUES, **GEMMA4_SHARED, "rope_parameters": ropes, "hidden_activation": "silu"}
    make_model(tmp_path, "gemma4_text", **settings, hidden_size_per_layer_input=6, vocab_size_per_layer_input=270)
    expected = logits_of(reference_model(tmp_path))

    path, weights = Path(tmp_path, "config.json"), Path(tmp_path, "model.safetensors")
    config = {key: value for key, value in json.loads(path.read_text()).items() if key != "per_layer_config"}
    path.write_text(json.dumps(config | GEMMA4_KEYS_AS_VALUES | GEMMA4_SHARED))
    unread = {f"model.layers.3.self_attn.{name}.weight": torch.ones(1) for name in ("k_proj", "k_norm", "v_proj")}
    save_file({name: tensor.clone() for name, tensor in load_file(weights).items()} | unread, weights)
    np.testing.assert_allclose(prompt_logits(tmp_path), expected, atol=3e-4)


def test_shared_layers_run_only_for_the_rows_that_are_read_and_give_them_the_same_bits(tmp_path, monkeypatch):
    def run(*segments):
        rows.clear()
        for segment in segments:
            start_sequence(runner, segment.sequence, 48)
        return runner.run(segments)

    def counting(program, *inputs, layout=None):
        rows.extend([len(inputs[0])] if layout else [])
        return call(program, *inputs, layout=layout)

    rows, call = [], CpuProgram.__call__
    monkeypatch.setattr(CpuProgram, "__call__", counting)
    folder = make_model(tmp_path, "gemma4_text", **GEMMA4_SHARED, **LAYER_EMBEDDINGS)
    runner, tree = load_runner(folder, CpuBackend(torch.float32)), TokenTree((5, 6, 7), (-1, -1, 1))
    whole = run(Segment(0, SOME_TOKENS, tree, outputs=4, taps=(1, 3, FINAL_NORM)))
    assert rows == [43, 43]

    sparse = Segment(2, SOME_TOKENS, tree, outputs=4, taps=(1, FINAL_NORM), sparse_final_norm=True)
    output = run(Segment(1, SOME_TOKENS[:9]), sparse, Segment(3, SOME_TOKENS, outputs=1))
    assert rows == [9 + 43 + 40, 4 + 1]
    assert torch.equal(output.logits, whole.logits[[0, 1, 2, 3, 0]])
    assert torch.equal(output.taps[2][:, 0], whole.taps[0][:, 0])
    assert torch.equal(output.taps[2][-4:, 1], whole.taps[0][-4:, 2])

    assert torch.equal(run(Segment(4, SOME_TOKENS, tree, taps=(3,))).taps[4][:, 0], whole.taps[0][:, 1])
    run(Segment(5, SOME_TOKENS))
    assert rows == [40]


def test_what_transformers_overrules():
    assert parse(num_hidden_layers=3).windows == (512, 512, 0)
    assert parse(num_global_key_value_heads=1).global_kv_heads == 4  # it counts only with attention_k_eq_v


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"use_bidirectional_attention": "all"}, "use_bidirectional_attention makes this an embedding model"),
        ({"per_layer_config": {"5": {"head_dim": 512}}}, "per_layer_config must give all the layers with full_att"),
        ({"per_layer_config": {"5": {"sliding_window": 9}}}, "per_layer_config.5.sliding_window is not supported"),
        ({"per_layer_config": {"30": {}}}, "per_layer_config.30 is not the number of one of the 30 layers"),
        ({"num_kv_shared_layers": 25}, "num_kv_shared_layers is 25"),
        ({"num_kv_shared_layers": -1}, "num_kv_shared_layers is -1"),
        ({"vocab_size_per_layer_input": 9}, "vocab_size_per_layer_input must cover all"),
        ({"enable_moe_block": True, "num_experts": 2, "top_k_experts": 3}, "top_k_experts is 3"),
        ({"rope_parameters": {"full_attention": FULL}}, "rope_parameters.sliding_attention is missing"),
        ({"rope_parameters": FULL}, "rope_parameters.rope_theta must be under"),
    ],
)
def test_a_config_that_cannot_run_is_refused_by_name(values, cause):
    with pytest.raises(ConfigError, match=cause):
        parse(**values)


def test_ranks_must_share_out_the_global_heads_too():
    config = parse(num_attention_heads=12, attention_k_eq_v=True, num_global_key_value_heads=3)
    with pytest.raises(ConfigError, match="must divide the 3 KV heads of the layers with full attention"):
        Shard(config, 0, 2)
