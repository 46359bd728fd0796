"""What is compiled for Neuron, where it is kept, and what is refused before that."""

import logging
import os
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

from draftwire.engine.runners.neuron import compilation, sdk
from draftwire.engine.runners.neuron.folders import FirstFormatPlan, folder_for
from draftwire.engine.runners.neuron.plan import Plan
from draftwire.engine.weights.hub import ModelFiles
from draftwire.errors import ConfigError
from draftwire.hidden_states import FINAL_NORM
from target_service.cli import app
from tests.support.models import FIXTURES, TARGET, copy_model
from tests.support.neuron_stand_in import NeuronLlamaForCausalLM
from tests.support.runners import HAS_NEURON, load

WORK = "BASE_COMPILE_WORK_DIR"
EAGLE = str(FIXTURES / "eagle1-original")


def test_a_model_is_compiled_once_for_each_configuration(stand_in, monkeypatch):
    monkeypatch.setattr(compilation, "configure_logging", lambda name, level: None)
    cache = stand_in["neuron_cache_dir"]
    command = ["compile", "--runner=neuron", "--model", TARGET, "--max-model-len=128", f"--neuron-cache-dir={cache}"]
    for more in ([], [f"--fused-draft-model={EAGLE}", "--max-speculative-tokens=3"]):
        result = CliRunner().invoke(app, command + more)
        assert result.exit_code == 0 and result.stdout.startswith(cache)
    compiled = NeuronLlamaForCausalLM.compiled
    load(TARGET, **stand_in)
    load(TARGET, **stand_in, head=EAGLE, nodes=3)
    assert len(compiled) == 2
    for changes in (
        {"head": str(FIXTURES / "speculators-eagle"), "nodes": 3},
        {"longest": 300},
        {"drafter": True},
        {"tensor_parallel_size": 2},
        {"neuron_aux_layers": "3"},
        {"override_neuron_config": '{"fused_qkv": true}'},
    ):
        load(TARGET, **{**stand_in, **changes})
    assert [config.speculation_length for config in compiled] == [6, 4, 4, 6, 0, 6, 6, 6]
    assert compiled[5].tp_degree == 2 and compiled[7].fused_qkv


@pytest.mark.skipif(HAS_NEURON, reason="the names depend on the versions of the SDK's packages")
def test_the_folders_of_release_c2e7450_still_open(cluster, stand_in, caplog):
    names = {
        "50287d7f7df05e4a893b2c9695ca4eee": FirstFormatPlan(300, 6, 1, (FINAL_NORM,), 1, {}),
        "0771e841ea18220219af21809e4b1df5": FirstFormatPlan(300, 1, 1, (), 1, {}),
    }
    for name, plan in names.items():
        folder = Path(stand_in["neuron_cache_dir"], name)
        folder.mkdir(parents=True)
        sdk.build_model(ModelFiles(TARGET), plan, torch.float32).compile(folder)
    flags = {**stand_in, "private": True, "max_model_len": 300}
    clients = cluster.client(cluster.target(**flags), cluster.drafter(**flags), num_speculative_tokens=3)
    ours, expected = (each.complete("Hi", seed=1, max_tokens=9) for each in (clients, cluster.client()))
    assert ours.token_ids == expected.token_ids and ours.finish.acceptance.accepted_tokens
    assert [config.token_generation_buckets for config in NeuronLlamaForCausalLM.compiled] == [[128, 256, 384]] * 2
    assert caplog.text.count("verifies only chains; delete it") == 1


def test_a_folder_in_the_first_format_is_passed_over_if_it_blanks_token_ids(tmp_path):
    plan = Plan(300, 6, 1, (FINAL_NORM,), 2, {}, trees=True)
    first = folder_for(tmp_path, [], FirstFormatPlan.like(plan), torch.float32)
    first.mkdir()
    even, odd = (compilation._find_folder(tmp_path, [], plan, torch.float32, size)[1] for size in (262, 263))
    assert even == first != odd


def test_a_warning_of_the_sdk_is_logged_once(stand_in, caplog):
    sdk.require_sdk()
    for _ in range(3):
        logging.getLogger("Neuron").warning("the KV heads are expanded")
    assert caplog.text.count("the KV heads are expanded") == 1


@pytest.mark.parametrize(
    ("chip", "release", "longest", "buckets", "kernel"),
    [
        ("trn1", (0, 9), 4096, [128, 256, 512, 1024, 2048, 4608], False),
        ("inf2", (0, 10), 300, [128, 256, 384], False),
        ("inf2", (0, 8), 5000, [128, 256, 512, 1024, 2048, 4096, 5120], None),
        ("trn2", (0, 9), 4096, [256, 512, 1024, 2048, 4608], None),
        ("trn2", (0, 9), 300, [256, 512], None),
    ],
)
def test_buckets_and_kernels_fit_the_chip(chip, release, longest, buckets, kernel):
    fields = Plan(longest, 6, 1, (), 1, {}).for_platform(chip, release).fields(torch.bfloat16)
    assert fields["context_encoding_buckets"] == buckets and fields.get("attn_kernel_enabled") is kernel


def test_a_setting_that_cannot_take_trees_leaves_chains(stand_in):
    flags = {**stand_in, "override_neuron_config": '{"flash_decoding_enabled": true}'}
    assert not load(TARGET, **flags).runner.capabilities.trees


def test_each_compilation_has_a_work_folder_of_its_own_which_only_a_failure_leaves(stand_in, monkeypatch, tmp_path):
    monkeypatch.setenv(WORK, str(tmp_path / "work"))
    folders, compile_model = [], NeuronLlamaForCausalLM.compile

    def fail_at_first(model, folder):
        folders.append(Path(os.environ[WORK]))
        compile_model(model, folder)
        assert len(folders) > 1, "interrupted"

    monkeypatch.setattr(NeuronLlamaForCausalLM, "compile", fail_at_first)
    with pytest.raises(AssertionError, match="interrupted"):
        load(TARGET, **stand_in)
    load(TARGET, **stand_in)
    assert len(set(folders)) == 2 and list(Path(os.environ[WORK]).iterdir()) == folders[:1]


@pytest.mark.parametrize(
    ("config", "flags", "cause"),
    [
        ({}, {"override_neuron_config": "{fused_qkv}"}, "is not JSON"),
        ({}, {"override_neuron_config": "[]"}, "must be a JSON object"),
        ({}, {"override_neuron_config": '{"batch_size": 0}'}, "batch_size must be a whole number"),
        ({}, {"override_neuron_config": '{"seq_len": 64}'}, "cannot set seq_len"),
        ({}, {"override_neuron_config": '{"enable_eagle_speculation": true}'}, "cannot set enable_eagle"),
        ({}, {"override_neuron_config": '{"mlp_kernel_enabled": true}'}, "trn1 has no kernels"),
        ({}, {"neuron_aux_layers": "2,9"}, "numbers from 0 to 8"),
        ({}, {"tensor_parallel_size": 3}, "must divide the 4 attention heads"),
        ({}, {"device": "cpu", "runner": "auto"}, "need --device neuron"),
        ({}, {"head": EAGLE, "nodes": 0}, "of 1 or more"),
        ({}, {"head": EAGLE, "neuron_aux_layers": "2"}, "not for --fused-draft-model"),
        ({}, {"head": EAGLE, "override_neuron_config": '{"quantized": true}'}, "cannot set quantized together"),
        ({"model_type": "mistral", "sliding_window": 16}, {}, "has a sliding window"),
        ({"model_type": "qwen3", "attention_bias": True}, {}, "attention_bias is not implemented"),
        ({"model_type": "qwen2", "head_dim": 16}, {}, "head_dim must be the hidden size over the heads"),
        ({"model_type": "gpt2"}, {}, "'gpt2' is not supported"),
        ({"num_hidden_layers": 9}, {}, "lacks the tensor model.layers.8"),
        ({"rope_scaling": {"rope_type": "linear", "factor": 2.0}}, {}, "not implemented by NxD Inference"),
    ],
)
def test_what_cannot_work_is_refused_before_compiling(stand_in, monkeypatch, tmp_path, config, flags, cause):
    monkeypatch.setattr(compilation, "installed_release", lambda package: (0, 9))
    with pytest.raises(ConfigError, match=cause):
        load(copy_model(TARGET, tmp_path / "model", config=config), **{**stand_in, **flags})
    assert not NeuronLlamaForCausalLM.compiled
