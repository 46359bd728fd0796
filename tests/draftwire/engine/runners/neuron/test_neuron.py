"""The Neuron runner through the three services, and against transformers."""

import logging
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
import torch
from safetensors.torch import load_file

from draftwire.engine.runner import Segment
from draftwire.engine.runners.neuron.neuron_runner import NeuronRunner
from draftwire.errors import ConfigError
from draftwire.tree import TokenTree
from draftwire.v1 import target_pb2, target_pb2_grpc
from tests.support.cluster import Tree, eventually, is_empty, read_trace, target_load
from tests.support.models import FIXTURES, TARGET, copy_model, make_model, reference_model, start_sequence
from tests.support.runners import load

TREE = "[[0], [1], [2], [0, 0], [1, 0]]"


def head(cluster, name):
    return cluster.drafter(str(FIXTURES / name), target_model=TARGET, device="cpu")


def test_an_eagle_draft_without_lm_head_gives_plain_decodings_text_up_to_the_limit(cluster, neuron):
    target = cluster.target(**neuron(fused_qkv=True), max_speculative_tokens=5)
    with grpc.insecure_channel(target.address) as channel:
        info = target_pb2_grpc.TargetStub(channel).Info(target_pb2.TargetInfoRequest())
    assert (info.model.runner, info.model.max_model_len, info.max_tree_nodes, info.trees) == ("neuron", 128, 5, True)
    assert info.fixed_shapes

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
def test_a_head_proposes_the_trees_that_it_does_beside_a_cpu_target(cluster, neuron, tmp_path, name):
    proposals = []
    for target in (cluster.target(**neuron(), neuron_aux_layers="2,4,5"), cluster.target(private=True)):
        trace = tmp_path / f"trace{len(proposals)}"
        client = cluster.client(target, head(cluster, name), speculative_token_tree=TREE, trace=str(trace))
        client.complete("Hello there", temperature=0, max_tokens=8)
        proposals.append([line["tokens"] for line in read_trace(trace)])
    assert proposals[0] == proposals[1] and any(proposals[0])


def test_trees_whose_later_branches_are_accepted_take_one_call_and_give_plain_decodings_tokens(
    cluster, neuron, monkeypatch
):
    prompts = {seed: list(range(seed, 4 * seed)) for seed in (1, 2)}
    options = {"max_tokens": 21, "ignore_eos": True, "top_p": 0.95, "repetition_penalty": 1.2}

    def complete(client):
        with ThreadPoolExecutor() as pool:
            return list(pool.map(lambda seed: client.complete(prompts[seed], seed=seed, **options), prompts))

    expected = [each.token_ids for each in complete(cluster.client())]
    texts = {seed: [*prompts[seed], *tokens, 0, 0, 0] for seed, tokens in zip(prompts, expected, strict=True)}

    def right_path_last(tokens, budget):
        first, second, third = texts[tokens[0]][len(tokens) :][:3]
        return Tree((first ^ 1, first, second ^ 1, second, third), (-1, -1, 1, 1, 3), (1.0,) * 5)

    client = cluster.client(
        cluster.target(**neuron(batch_size=2)), cluster.scripted(right_path_last), num_speculative_tokens=5
    )
    stepped, step = [], NeuronRunner._step
    monkeypatch.setattr(NeuronRunner, "_step", lambda runner, feeds: (stepped.extend(feeds), step(runner, feeds)))
    results = complete(client)
    assert [each.token_ids for each in results] == expected
    assert [each.finish.acceptance.accepted_tokens for each in results] == [15, 15] and len(stepped) == 10


def test_the_planner_asks_for_trees_of_the_compiled_width(cluster, neuron, other_model, monkeypatch):
    plain, budgets = cluster.client(cluster.target(other_model)), []
    options = {"seed": 7, "max_tokens": 12, "ignore_eos": True}
    text = [3, 4, *plain.complete([3, 4], **options).token_ids, 0, 0]

    def second_guess_is_right(tokens, budget):
        budgets.append(budget)
        first, second = text[len(tokens) :][:2]
        return Tree((first ^ 1, first, second), (-1, -1, 1), (0.5, 0.5, 0.45))

    # The planner asks for nothing if a pass is quicker than the drafter's reply.
    step = NeuronRunner._step
    monkeypatch.setattr(NeuronRunner, "_step", lambda runner, feeds: (time.sleep(0.05), step(runner, feeds)))
    target = cluster.target(other_model, **neuron(), max_speculative_tokens=9)
    client = cluster.client(target, cluster.scripted(second_guess_is_right), draft_timeout=10)

    def is_drafted():
        result = client.complete([3, 4], **options)
        assert result.token_ids == text[2:-2]
        return result.finish.acceptance.accepted_tokens

    eventually(is_drafted)
    assert budgets[0].max_nodes == 9 and budgets[0].max_children > 1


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


def check_a_tree_against_transformers(model, prompt, **flags):
    runner = load(model, **flags).runner
    tree = TokenTree((5, 6, 7), (-1, -1, 1))
    output = runner.run([Segment(start_sequence(runner, 0, 128), prompt, tree, outputs=4)])
    with torch.no_grad():
        expected = reference_model(model)(torch.tensor([[*prompt, 6, 7]])).logits[0, -3:]
    assert output.logits[[0, 2, 3]].numpy() == pytest.approx(expected.numpy(), abs=2e-3)


@pytest.mark.parametrize("fused_qkv", [False, True], ids=["apart", "fused_qkv"])
@pytest.mark.parametrize(
    "settings",
    [
        {"family": "mistral", "sliding_window": None},
        {"family": "mistral", "sliding_window": None, "head_dim": 24},
        {"family": "qwen2", "tie_word_embeddings": True},
        {"family": "qwen3", "head_dim": 24},
        {"family": "llama", "rope_scaling": {"rope_type": "llama3", **LLAMA3}},
        {"family": "llama", "attention_bias": True, "mlp_bias": True},
    ],
    ids=lambda settings: "-".join([settings["family"], *list(settings)[-1:]]),
)
def test_other_architectures(real_sdk, tmp_path, settings, fused_qkv):
    model = make_model(tmp_path / "model", **settings)
    check_a_tree_against_transformers(model, list(range(50)), **real_sdk(fused_qkv=fused_qkv))


def test_a_tree_on_two_cores_that_do_not_divide_the_vocabulary(real_sdk, tmp_path):
    model = make_model(tmp_path / "model", vocab_size=263, attention_bias=True)
    check_a_tree_against_transformers(model, list(range(50)), **real_sdk(fused_qkv=True), tensor_parallel_size=2)


def test_a_long_prompt_in_the_default_context(real_sdk, tmp_path):
    narrow = {"num_hidden_layers": 1, "num_attention_heads": 2, "head_dim": 24}
    model = make_model(tmp_path / "model", max_position_embeddings=8192, **narrow)
    check_a_tree_against_transformers(model, [index % 251 for index in range(4093)], **real_sdk(), longest=None)


def test_a_config_is_read_as_the_other_runners_read_it(cluster, real_sdk, tmp_path):
    rope = {"rope_theta": 10000.0, "rope_parameters": {"rope_type": "default", "rope_theta": 7.0}}
    model = copy_model(TARGET, tmp_path / "model", config={**rope, "sliding_window": 4})
    on_neuron = cluster.target(model, **real_sdk(), private=True, max_model_len=128)
    targets = on_neuron, cluster.target(model, private=True), cluster.target()
    ours, expected, other = (cluster.client(each).complete("Hello there", seed=1, max_tokens=12) for each in targets)
    assert ours.token_ids == expected.token_ids != other.token_ids


def test_a_field_that_neuron_config_lacks_is_refused(cluster, neuron):
    with pytest.raises(ConfigError, match="NeuronConfig has no field trace_tokengen_model"):
        cluster.target(**neuron(trace_tokengen_model=True))


def test_a_head_is_sent_to_the_cpu(cluster):
    with pytest.raises(ConfigError, match=r"is a draft head.*use --device cpu"):
        cluster.drafter(
            str(FIXTURES / "eagle1-original"), target_model=TARGET, runner="neuron", device="neuron", private=True
        )


def test_without_the_sdk_the_error_says_how_to_install_it(cluster, monkeypatch):
    monkeypatch.setitem(sys.modules, "neuronx_distributed_inference.models.config", None)
    with pytest.raises(ConfigError, match=r"pip install 'draftwire\[neuron\]' --extra-index-url"):
        cluster.target(runner="neuron", device="neuron", private=True)
