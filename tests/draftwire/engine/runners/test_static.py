"""The runner for native PyTorch on Neuron: whole graphs in a few shapes, all compiled before any traffic."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from draftwire.engine.backends.torch import static_backend, static_shapes
from draftwire.engine.backends.torch.static_backend import StaticBackend, whole_graphs
from draftwire.engine.runner import Segment
from draftwire.engine.runners.static_runner import StaticRunner
from draftwire.errors import ConfigError
from draftwire.process.options import DeviceOptions
from draftwire.tree import TokenTree
from tests.support.families import make_family
from tests.support.models import FIXTURES, SOME_TOKENS, TARGET, load_network, make_model, prompt_logits, start_sequence
from tests.support.runners import load, needs_native, static_flags

aten = torch.ops.aten
TREE = "[[0], [1], [0, 0], [1, 0]]"
REQUESTS = [
    (1, {"temperature": 0}),
    (5, {"top_p": 0.9, "logprobs": 1}),
    (70, {"repetition_penalty": 1.3}),
    (33, {"prompt_logprobs": 0}),
    (70, {"json_schema": '{"type": "array"}'}),
]


def traffic(client):
    def complete(request):
        length, options = request
        return client.complete(list(range(length)), seed=length, max_tokens=12, **options)

    with ThreadPoolExecutor() as pool:
        return list(pool.map(complete, REQUESTS))


@pytest.fixture
def small_shapes(monkeypatch):
    """So that short texts need every shape, and are cut into pieces."""
    monkeypatch.setattr(static_shapes, "ROWS", (6, 16))
    monkeypatch.setattr(static_shapes, "_LEAST_EXTENT", 96)


@pytest.mark.parametrize("device", ["cpu", pytest.param("neuron-native", marks=needs_native)])
def test_after_the_warm_up_mixed_traffic_compiles_nothing(cluster, monkeypatch, small_shapes, tmp_path, device):
    graphs = []

    def counting(graph, inputs):
        graphs.append(graph)
        return graph.forward if device == "cpu" else torch._dynamo.lookup_backend("neuron")(graph, inputs)

    model = make_model(tmp_path, num_hidden_layers=1, hidden_size=32, head_dim=8, tie_word_embeddings=True)
    head = cluster.drafter(str(FIXTURES / "eagle1-original"), target_model=model, private=True)
    drafters = [head, cluster.drafter(model, private=True), None]
    expected = [each.token_ids for each in traffic(cluster.client(cluster.target(model, private=True)))]

    monkeypatch.setattr(static_backend, "whole_graphs", lambda backend: whole_graphs(counting))
    flags = static_flags(monkeypatch) if device == "cpu" else {"device": "neuron"}
    target = cluster.target(model, **flags, private=True, max_model_len=96, max_num_seqs=3)
    assert len(graphs) == 2 * 2 + 1 + 1  # the layers, the output head and the commit
    for drafter in drafters:
        results = traffic(cluster.client(target, drafter, speculative_token_tree=TREE if drafter else None))
        assert [each.token_ids for each in results] == expected
        assert bool(drafter) == any(each.finish.acceptance.draft_tokens for each in results)
    assert len(graphs) == 6


@pytest.mark.parametrize("head", ["speculators-eagle3-a", "speculators-dflash", "medusa-vllm"])
def test_a_head_meets_only_the_shapes_that_it_warmed_up(cluster, monkeypatch, small_shapes, head):
    drafter = {"model": str(FIXTURES / head), "target_model": TARGET}
    native = cluster.client(cluster.target(private=True), cluster.drafter(**drafter), speculative_token_tree=TREE)
    shapes, run = set(), static_backend._StaticProgram._run

    def watched(program, inputs, layout):
        extent = layout and static_shapes.extent_for(layout, layout.cache.slots)
        shapes.add((program, static_shapes.rows_for(len(inputs[0])), extent))
        return run(program, inputs, layout)

    monkeypatch.setattr(static_backend._StaticProgram, "_run", watched)
    flags = {**static_flags(monkeypatch), "enforce_eager": True, "private": True, "max_model_len": 96}
    services = cluster.target(**flags, neuron_aux_layers="1,2,3,4,5,6"), cluster.drafter(**drafter, **flags)
    warmed_up = set(shapes)
    ours, expected = (
        each.complete(list(range(40)), seed=1, max_tokens=6)
        for each in (cluster.client(*services, speculative_token_tree=TREE), native)
    )
    assert ours.token_ids == expected.token_ids and shapes == warmed_up
    assert ours.finish.acceptance == expected.finish.acceptance and ours.finish.acceptance.draft_tokens


def test_the_device_gets_nothing_but_copies_outside_its_graphs(monkeypatch, other_model):
    class Watch(torch.utils._python_dispatch.TorchDispatchMode):
        operations, inside = set(), False

        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            on_device = any(getattr(each, "is_meta", False) for each in torch.utils._pytree.tree_leaves(args))
            if on_device and not self.inside:
                self.operations.add(operation)
            if on_device and (kwargs or {}).get("device") == torch.device("cpu"):
                return torch.zeros(args[0].shape)
            return operation(*args, **kwargs or {})

    def as_graph(function):
        def run(*arguments):
            with monkeypatch.context() as patch:
                patch.setattr(Watch, "inside", True)
                return function(*arguments)

        return run

    monkeypatch.setattr(static_backend, "whole_graphs", lambda backend: as_graph)
    backend = StaticBackend(torch.float32, "meta", DeviceOptions(neuron_aux_layers="1"))
    runner = StaticRunner(load_network(other_model, backend), backend, 256)
    with Watch():
        runner.run([Segment(start_sequence(runner), [1, 2], TokenTree((3, 4), (-1, -1)), outputs=3, taps=(1,))])
        runner.commit({0: [1]})
    assert Watch.operations == {aten._to_copy.default}


@pytest.mark.parametrize("family", ["gpt_oss", "glm4_moe"])
def test_experts_windows_and_sinks(monkeypatch, small_shapes, tmp_path_factory, family):
    model = make_family(family, tmp_path_factory)
    runner = load(model, sequences=1, **static_flags(monkeypatch), enforce_eager=True).runner
    output = runner.run([Segment(start_sequence(runner, 0, 64), SOME_TOKENS, outputs=len(SOME_TOKENS))])
    np.testing.assert_allclose(output.logits, prompt_logits(model), atol=1e-4)


def test_linear_attention_is_refused(monkeypatch, tmp_path_factory):
    with pytest.raises(ConfigError, match=r"state of model\.layers\.0\.linear_attn has no fixed shapes"):
        load(make_family("qwen3_5_text", tmp_path_factory), **static_flags(monkeypatch), enforce_eager=True)
