"""What the torch runner promises an accelerator: fixed shapes, no stray host tensors, and one wait in a round."""

import gc
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from draftwire.engine.backends.devices import choose_device
from draftwire.engine.backends.torch import torch_cache
from draftwire.engine.backends.torch.torch_backend import TorchBackend
from draftwire.engine.backends.torch.torch_ops import TorchMatrix, TorchOps
from draftwire.engine.backends.torch.torch_steps import CudaGraphs
from draftwire.engine.models.layers.cache.plan import PagePlan
from draftwire.engine.runner import Segment
from draftwire.engine.runners.paged import PagedRunner
from draftwire.engine.runners.pages import PagePool
from draftwire.engine.runners.sizing import build_runner, largest_pass, size_cache
from draftwire.engine.sampling.draws import NO_TOKEN, Draws
from draftwire.engine.state_packing import pack_states
from draftwire.errors import ConfigError
from draftwire.hidden_states import FINAL_NORM
from draftwire.process.options import CapacityOptions, DeviceOptions
from draftwire.sampling import SamplingParams
from draftwire.tree import TokenTree
from tests.support.draws import draws_after, sampled_sequence
from tests.support.frozen_graph import FrozenGraph
from tests.support.models import FIXTURES, TARGET, load_network, load_runner, make_model, start_sequence
from tests.support.runners import freeze_graphs, load, needs_cuda

aten = torch.ops.aten
TREE = TokenTree((5, 6, 7, 8, 9), (-1, -1, 0, 1, 3))
SAMPLED = {"temperature": 0.8, "top_k": 40, "top_p": 0.9, "min_p": 0.01, "repetition_penalty": 1.2, "logprobs": 2}
GIB = 1 << 30


class DeviceWatch(TorchDispatchMode):
    """Treats `meta` as a real device, which would refuse host operands and make the host wait for its values."""

    def __init__(self):
        super().__init__()
        self.strays, self.waits, self.operations = [], 0, 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        if any(tensor.is_meta for tensor in tensors):
            self.operations += 1
            if any(not tensor.is_meta for tensor in tensors):
                self.strays.append(operation)
            if operation is aten._local_scalar_dense.default:
                self.waits += 1
                return 0
            if operation is aten._to_copy.default and kwargs.get("device") == torch.device("cpu"):
                self.waits += 1
                return torch.ones(args[0].shape, dtype=kwargs.get("dtype", args[0].dtype))
        return operation(*args, **kwargs)


def play_round(runner, taps=()):
    """Two trees beside a prompt, their tokens, the rollback, and perhaps their hidden states."""
    trees = [Segment(start_sequence(runner, sequence, 64), [1, 2, 3, 4], TREE, 6, taps=taps) for sequence in (0, 1)]
    output = runner.run([*trees, Segment(start_sequence(runner, 2, 64), [1, 2, 3])])
    sequences = [sampled_sequence(**SAMPLED), sampled_sequence(temperature=0)]
    runner.sampler.sample(output.logits, draws_after(sequences, [[5] * depth for depth in (0, *TREE.depths)]))
    runner.commit({0: [1, 3], 1: [0, 2]})
    for states in output.taps.values():
        pack_states(0, states[[3, 5]], "bfloat16")
    for sequence in range(3):
        runner.release(sequence)


def watch_round(taps=()):
    backend = TorchBackend(torch.bfloat16, "meta")
    runner = PagedRunner(load_network(TARGET, backend), backend, 256)
    with DeviceWatch() as watch:
        play_round(runner, taps)
    return watch


def test_a_round_waits_for_the_device_once_and_gives_it_no_host_operand():
    watch = watch_round()
    assert (watch.waits, watch.strays) == (1, []) and watch.operations > 300


def test_the_hidden_states_of_all_sequences_take_one_more_wait():
    watch = watch_round(taps=(1, FINAL_NORM))
    assert (watch.waits, watch.strays) == (2, [])


def test_a_pass_without_outputs_waits_for_the_device_so_that_it_can_be_timed(monkeypatch):
    waits = []
    monkeypatch.setattr("draftwire.engine.runners.paged.wait_for", waits.append)
    runner = load_runner(TARGET, TorchBackend(torch.float32, "meta"))
    runner.run([Segment(start_sequence(runner), [1, 2], outputs=1)])
    assert not waits
    runner.run([Segment(0, [3])])
    assert waits == [torch.device("meta")]


def test_the_watch_sees_a_planted_host_index(monkeypatch):
    monkeypatch.setattr(TorchMatrix, "rows", lambda matrix, ids: matrix.weight[torch.tensor(ids)])
    assert watch_round().strays == [aten.index.Tensor]


def test_the_watch_sees_a_planted_wait(monkeypatch):
    norm = TorchOps.norm
    monkeypatch.setattr(TorchOps, "norm", lambda ops, x, weights: norm(ops, x + x.sum().item(), weights))
    assert watch_round().waits == 1 + 2 * 8 + 1  # two norms in each layer, and the final one


@needs_cuda
def test_cuda_itself_counts_one_wait_in_a_round(recwarn):
    runner = load(TARGET, device="cuda", runner="torch", dtype="bfloat16").runner
    play_round(runner)  # records the graph
    torch.cuda.set_sync_debug_mode("warn")
    try:
        play_round(runner)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert sum("called a synchronizing" in str(warning.message) for warning in recwarn) == 1


def test_after_the_warm_up_every_pass_is_a_replay_that_reads_the_cache_in_place(monkeypatch, other_model):
    freeze_graphs(monkeypatch)
    runner = load(other_model, longest=200, sequences=2, runner="torch", device="cpu").runner
    monkeypatch.setattr(torch_cache, "masked_attention", None)  # no Python of a layer may run again
    before = FrozenGraph.replays
    for sequence, rows in enumerate((1, 5, 37, 150)):
        runner.run([Segment(start_sequence(runner, sequence, rows), range(rows), outputs=1)])
    assert FrozenGraph.replays == before + 4


def test_attention_is_given_views_of_the_cache(monkeypatch, other_model):
    backend, seen = TorchBackend(torch.float32), set()
    runner = PagedRunner(load_network(other_model, backend), backend, 256)
    attention = torch.nn.functional.scaled_dot_product_attention

    def spy(queries, keys, values, mask, scale):
        seen.update(part.untyped_storage().data_ptr() for part in (keys, values))
        return attention(queries, keys, values, mask, scale=scale)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", spy)
    play_round(runner)
    assert seen == {runner._storage.items.untyped_storage().data_ptr()}


def test_one_sequences_overflow_does_not_reach_another(tmp_path):
    backend = TorchBackend(torch.float32)
    network = load_network(make_model(tmp_path), backend)
    network._embed.__self__.weight[9] = torch.inf
    runner = PagedRunner(network, backend, 64)
    logits = runner.run([
        Segment(start_sequence(runner, 0, 2), [1, 9], outputs=1),
        Segment(start_sequence(runner, 1, 2), [1, 2], outputs=1),
    ]).logits  # fmt: skip
    picks = runner.sampler.sample(logits, Draws([0], [SamplingParams(temperature=0)], [2]))
    assert picks.tokens.tolist() == [NO_TOKEN] and logits[1].isfinite().all()


def test_finished_prompts_stay_only_in_the_low_pages():
    pool = PagePool(8, cacheable=2)
    pages = [pool.take(1) for _ in range(4)]
    for page in pages:
        pool.publish(page, bytes(page))
    pool.give_back(pages)
    assert bytes([2]) not in pool and pool.share(bytes([0])) == (0,)
    assert [pool.take(1), pool.take(1)] == [(1,), (2,)]


@pytest.mark.parametrize(
    "draft", ["target", "speculators-eagle3-a", "speculators-dflash", "speculators-peagle", "medusa-vllm"]
)
def test_replayed_services_give_the_native_runners_tokens_and_acceptance(cluster, monkeypatch, draft):
    monkeypatch.setattr("draftwire.engine.backends.torch.torch_steps._RECORDED_ROWS", (6,))  # a shorter warm-up
    freeze_graphs(monkeypatch)
    flags = {"runner": "torch", "device": "cpu", "private": True, "max_model_len": 100, "max_num_seqs": 2}
    drafter = {"model": str(FIXTURES / draft), "target_model": TARGET}
    native = cluster.client(cluster.target(private=True), cluster.drafter(**drafter), num_speculative_tokens=3)
    replayed = cluster.client(cluster.target(**flags), cluster.drafter(**drafter, **flags), num_speculative_tokens=3)
    for options in ({"top_p": 0.9}, {"temperature": 0}, {"min_tokens": 5}, {"repetition_penalty": 1.3, "logprobs": 1}):
        expected, result = (each.complete("Hello", seed=4, max_tokens=8, **options) for each in (native, replayed))
        assert result.token_ids == expected.token_ids
        assert result.finish.acceptance.accepted_tokens == expected.finish.acceptance.accepted_tokens
        assert result.finish.acceptance.draft_tokens > 0


@pytest.mark.parametrize(
    ("flags", "drafter", "free", "gibibytes"),
    [
        ({}, False, 64, 52),
        ({"gpu_memory_utilization": 0.5}, False, 64, 24),
        ({"gpu_memory_utilization": 0.5}, False, 10, 9),
        ({}, True, 64, 4),
        ({"kv_cache_memory_bytes": 2 * GIB}, False, 64, 2),
        ({"gpu_memory_utilization": 0.1}, False, 64, 0),
    ],
)
def test_the_cache_of_an_80_gib_gpu_with_16_of_weights(monkeypatch, flags, drafter, free, gibibytes):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (free * GIB, 80 * GIB))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: 16 * GIB)
    arguments = DeviceOptions(**flags), CapacityOptions(), torch.device("cuda")
    model = {"longest": 4096, "slot_bytes": 1 << 20, "drafter": drafter}
    if gibibytes:
        assert size_cache(*arguments, **model).slots == gibibytes << 10
    else:
        with pytest.raises(ConfigError, match="raise --gpu-memory-utilization"):
            size_cache(*arguments, **model)


@pytest.mark.parametrize(("drafter", "free", "gibibytes"), [(False, 64, 50), (False, 10, 7), (True, 5, 2.5)])
def test_the_largest_pass_runs_first_and_its_memory_is_set_aside(monkeypatch, other_model, drafter, free, gibibytes):
    """The CPU stands in for a GPU, on which that pass is said to take 2 GiB."""
    backend, passes, run = TorchBackend(torch.float32), [], PagedRunner.run
    network, backend.device = load_network(other_model, backend), torch.device("cuda")
    monkeypatch.setattr(backend, "cache", TorchBackend(torch.float32).cache)
    monkeypatch.setattr(PagePlan, "slot_bytes", 1 << 20)
    monkeypatch.setattr(PagedRunner, "run", lambda runner, batch: passes.extend(batch) or run(runner, batch))
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (free * GIB, 80 * GIB))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: 16 * GIB)
    monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", lambda device: None)
    monkeypatch.setattr(torch.cuda, "max_memory_reserved", lambda device: (16 + 2 * len(passes)) * GIB)
    runner = build_runner(network, backend, DeviceOptions(), CapacityOptions(max_num_seqs=80), 4096, drafter=drafter)
    outputs = runner.capabilities.max_outputs
    assert [(each.rows, each.outputs) for each in passes] == [(264 + outputs, 320 if drafter else 640)]
    assert runner.total_slots == gibibytes * 1024


def test_only_the_triton_runner_on_a_gpu_takes_longer_chunks_of_a_prompt_by_default():
    def chunk(name, device, rows=None):
        backend = SimpleNamespace(name=name, device=torch.device(device))
        network = SimpleNamespace(cache=SimpleNamespace(paged=["layer"]))
        options = DeviceOptions(max_num_batched_tokens=rows)
        largest = largest_pass(network, backend, options, CapacityOptions(), drafter=False)
        return largest and largest.prefill_rows

    assert [chunk("triton", "cuda"), chunk("triton", "cuda", 99), chunk("torch", "cuda")] == [2048, 99, 264]
    assert chunk("triton", "cpu") is None


def test_the_collector_is_off_during_a_capture_and_on_again_after_one_that_fails(monkeypatch):
    monkeypatch.setattr(torch, "cuda", MagicMock())
    collecting = []

    def step():
        collecting.append(gc.isenabled())
        assert len(collecting) < 2

    with pytest.raises(AssertionError):
        CudaGraphs(torch.device("cuda"))(step)
    assert collecting == [True, False] and gc.isenabled()


def test_the_default_context_shrinks_to_the_cache():
    model = load(TARGET, longest=None, runner="torch", device="cpu", kv_cache_memory_bytes=100_000)
    assert model.info.max_model_len == model.runner.total_slots < 2048


def test_the_default_device_is_a_gpu_unless_a_flag_needs_the_cpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    choices = ({}, {"quantization": "int8"}, {"runner": "cpu"}, {"device": "mps"})
    assert [choose_device(DeviceOptions(**flags), drafter=False) for flags in choices] == ["cuda", "cpu", "cpu", "mps"]
