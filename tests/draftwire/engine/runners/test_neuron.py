"""The Neuron runner through the three services, and its compile cache."""

import logging
import sys
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from safetensors.torch import load_file
from typer.testing import CliRunner

from draftwire.errors import ConfigError
from draftwire.v1 import target_pb2, target_pb2_grpc
from target_service.cli import app
from tests.support.cluster import eventually, is_empty, read_trace, target_load
from tests.support.models import FIXTURES, TARGET, copy_model, make_model
from tests.support.neuron_stand_in import NeuronLlamaForCausalLM
from tests.support.runners import NEURONS, load, needs_sources, neuron_flags


@pytest.fixture(params=NEURONS)
def neuron(request, monkeypatch, tmp_path):
    def flags(**overrides):
        return {
            **neuron_flags(request.param, monkeypatch, tmp_path, **overrides),
            "private": True,
            "max_model_len": 128,
        }

    return flags


@pytest.fixture
def stand_in(monkeypatch, tmp_path):
    monkeypatch.setattr(NeuronLlamaForCausalLM, "compiled", [])
    return neuron_flags("neuron-stand-in", monkeypatch, tmp_path / "cache")


def head(cluster, name):
    return cluster.drafter(str(FIXTURES / name), target_model=TARGET, device="cpu")


def test_an_eagle_draft_without_lm_head_gives_plain_decodings_text_up_to_the_limit(cluster, neuron):
    target = cluster.target(**neuron(fused_qkv=True), max_speculative_tokens=5)
    with grpc.insecure_channel(target.address) as channel:
        info = target_pb2_grpc.TargetStub(channel).Info(target_pb2.TargetInfoRequest())
    assert (info.model.runner, info.model.max_model_len, info.max_tree_nodes, info.trees) == ("neuron", 128, 5, False)

    expected = load_file(FIXTURES / "target" / "expected.safetensors")
    prompt = expected["tokens"][:-1].tolist()
    options = {"top_k": 1, "ignore_eos": True, "max_tokens": 128 - len(prompt)}
    result = cluster.client(target, head(cluster, "eagle1-original"), num_speculative_tokens=5).complete(
        prompt, **options
    )
    assert result.text == cluster.client(target).complete(prompt, **options).text
    assert result.token_ids == cluster.client().complete(prompt, **options).token_ids
    assert result.token_ids[:32] == expected["greedy"].tolist() and result.finish.acceptance.draft_tokens > 400


@pytest.mark.parametrize("name", ["eagle1-original", "medusa-original", "speculators-eagle3-a"])
def test_a_head_proposes_what_it_does_beside_a_cpu_target(cluster, neuron, tmp_path, name):
    proposals = []
    for target in (cluster.target(**neuron(), neuron_aux_layers="2,4,5"), cluster.target(private=True)):
        trace = tmp_path / f"trace{len(proposals)}"
        client = cluster.client(target, head(cluster, name), num_speculative_tokens=3, trace=str(trace))
        client.complete("Hello there", temperature=0, max_tokens=8)
        proposals.append([line["tokens"] for line in read_trace(trace)])
    assert proposals[0] == proposals[1] and any(proposals[0])


def test_a_head_whose_layers_were_not_compiled_in_costs_only_speed(cluster, stand_in, caplog):
    target = cluster.target(**stand_in, private=True, max_model_len=128)
    with caplog.at_level(logging.WARNING):
        result = cluster.client(target, head(cluster, "speculators-eagle3-a")).complete("Hi", seed=1, max_tokens=6)
    assert result.token_ids == cluster.client().complete("Hi", seed=1, max_tokens=6).token_ids
    assert caplog.text.count("--neuron-aux-layers 2,4,5") == 1


def test_more_streams_than_slots_with_both_models_on_neuron(cluster, neuron):
    target, drafter = cluster.target(**neuron(batch_size=2)), cluster.drafter(**neuron(batch_size=2))
    prompts = [[7], [1, 2, 3, 4, 5, 6], list(range(40))]

    def complete(client):
        with ThreadPoolExecutor() as pool:
            return list(pool.map(lambda ids: client.complete(ids, seed=2, max_tokens=10, ignore_eos=True), prompts))

    results = complete(cluster.client(target, drafter, num_speculative_tokens=4))
    assert [each.token_ids for each in results] == [each.token_ids for each in complete(cluster.client())]
    assert all(each.finish.acceptance.accepted_tokens == each.finish.acceptance.draft_tokens > 0 for each in results)
    eventually(lambda: is_empty(target_load(target)))


LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32}


@needs_sources
@pytest.mark.parametrize(
    "settings",
    [
        {"family": "mistral", "sliding_window": None},
        {"family": "qwen2", "tie_word_embeddings": True},
        {"family": "qwen3", "head_dim": 24},
        {"family": "llama", "rope_scaling": {"rope_type": "llama3", **LLAMA3}},
        {"family": "llama", "attention_bias": True},
        {"family": "llama", "mlp_bias": True},
    ],
    ids=lambda settings: "-".join(settings),
)
def test_other_architectures_on_the_sdks_sources(cluster, monkeypatch, tmp_path, settings):
    model = make_model(tmp_path / "model", **settings)
    flags = {**neuron_flags("neuron-sources", monkeypatch, tmp_path), "private": True, "max_model_len": 128}
    on_neuron = cluster.client(cluster.target(model, **flags), cluster.drafter(model, **flags))
    clients = on_neuron, cluster.client(cluster.target(model, private=True))
    ours, expected = (each.complete(list(range(50)), seed=3, max_tokens=40, ignore_eos=True) for each in clients)
    assert ours.token_ids == expected.token_ids


@needs_sources
def test_the_sdks_sources_get_the_rope_of_a_config_from_transformers_5(cluster, monkeypatch, tmp_path):
    flags = {**neuron_flags("neuron-sources", monkeypatch, tmp_path), "private": True, "max_model_len": 128}
    config = {"rope_theta": 10000.0, "rope_parameters": {"rope_type": "default", "rope_theta": 7.0}}
    model = copy_model(TARGET, tmp_path / "model", config=config)
    targets = cluster.target(model, **flags), cluster.target(model, private=True), cluster.target()
    ours, expected, other = (cluster.client(each).complete("Hello there", seed=1, max_tokens=12) for each in targets)
    assert ours.token_ids == expected.token_ids != other.token_ids


def test_a_field_that_neuron_config_lacks_is_refused(cluster, neuron):
    with pytest.raises(ConfigError, match="NeuronConfig has no field trace_tokengen_model"):
        cluster.target(**neuron(trace_tokengen_model=True))


def test_a_model_is_compiled_once_for_each_configuration(stand_in, monkeypatch):
    monkeypatch.setattr("draftwire.engine.runners.neuron.compilation.configure_logging", lambda name, level: None)
    cache = stand_in["neuron_cache_dir"]
    result = CliRunner().invoke(
        app, ["compile", "--model", TARGET, "--max-model-len=128", f"--neuron-cache-dir={cache}"]
    )
    assert result.exit_code == 0 and result.stdout.startswith(cache)
    compiled = NeuronLlamaForCausalLM.compiled
    load(TARGET, **stand_in)
    assert len(compiled) == 1
    for changes in (
        {"longest": 300},
        {"drafter": True},
        {"tensor_parallel_size": 2},
        {"neuron_aux_layers": "3"},
        {"override_neuron_config": '{"fused_qkv": true}'},
    ):
        load(TARGET, **{**stand_in, **changes})
    assert [config.speculation_length for config in compiled] == [6, 6, 0, 6, 6, 6]
    assert compiled[3].tp_degree == 2 and compiled[5].fused_qkv


def test_an_interrupted_compilation_is_not_taken_for_a_finished_one(stand_in, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(NeuronLlamaForCausalLM, "compile", lambda model, folder: 1 / 0)
        load(TARGET, **stand_in)
    load(TARGET, **stand_in)
    assert len(NeuronLlamaForCausalLM.compiled) == 1


@pytest.mark.parametrize(
    ("config", "flags", "cause"),
    [
        ({}, {"override_neuron_config": "{fused_qkv}"}, "is not JSON"),
        ({}, {"override_neuron_config": "[]"}, "must be a JSON object"),
        ({}, {"override_neuron_config": '{"batch_size": 0}'}, "batch_size must be a whole number"),
        ({}, {"override_neuron_config": '{"seq_len": 64}'}, "cannot set seq_len"),
        ({}, {"override_neuron_config": '{"enable_eagle_speculation": true}'}, "cannot set enable_eagle"),
        ({}, {"neuron_aux_layers": "2,9"}, "numbers from 0 to 8"),
        ({}, {"tensor_parallel_size": 3}, "must divide the 4 attention heads"),
        ({}, {"device": "cpu"}, "need --device neuron"),
        ({"model_type": "mistral", "sliding_window": 16}, {}, "has a sliding window"),
        ({"model_type": "gpt2"}, {}, "'gpt2' is not supported"),
        ({"num_hidden_layers": 9}, {}, "lacks the tensor model.layers.8"),
        ({"rope_scaling": {"rope_type": "linear", "factor": 2.0}}, {}, "not implemented by NxD Inference"),
    ],
)
def test_what_cannot_work_is_refused_before_compiling(stand_in, tmp_path, config, flags, cause):
    with pytest.raises(ConfigError, match=cause):
        load(copy_model(TARGET, tmp_path / "model", config=config), **{**stand_in, **flags})
    assert not NeuronLlamaForCausalLM.compiled


def test_a_head_is_sent_to_the_cpu(cluster):
    with pytest.raises(ConfigError, match=r"is a draft head.*use --device cpu"):
        cluster.drafter(str(FIXTURES / "eagle1-original"), target_model=TARGET, device="neuron", private=True)


def test_without_the_sdk_the_error_says_how_to_install_it(cluster, monkeypatch):
    monkeypatch.setitem(sys.modules, "neuronx_distributed_inference.models.config", None)
    with pytest.raises(ConfigError, match=r"pip install 'draftwire\[neuron\]' --extra-index-url"):
        cluster.target(device="neuron", private=True)
