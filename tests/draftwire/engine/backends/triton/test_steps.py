"""What a step asks of the host: one wait, and no Python of a layer once its graph is recorded."""

from dataclasses import replace

import pytest
import torch

from benchmarks.gpu.host import Rounds
from draftwire.engine.backends.triton import triton_ops
from draftwire.engine.backends.triton.launching import handing_launches_to
from draftwire.engine.backends.triton.tiles import Tiles, describe_arithmetic
from draftwire.engine.backends.triton.triton_backend import TritonBackend
from draftwire.engine.models.layers.cache.spec import CacheSpec, Paged
from draftwire.engine.runner import Segment
from draftwire.engine.runners.paged import LargestPass, PagedRunner
from draftwire.hidden_states import FINAL_NORM, HiddenStateIndices
from draftwire.tree import TokenTree
from tests.draftwire.engine.runners.test_torch import DeviceWatch, play_round
from tests.support.families import make_family
from tests.support.models import load_network, start_sequence
from tests.support.runners import needs_cuda
from tests.support.triton_device import DEVICE
from tests.support.triton_runners import new_recorder, triton_runner


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    """It has attention, linear attention and experts."""
    return make_family("qwen3_5_moe_text", tmp_path_factory)


@pytest.fixture(scope="module")
def windowed(tmp_path_factory):
    """It has two page tables, of which one has two groups."""
    return make_family("gemma3_text", tmp_path_factory)


def test_a_round_waits_for_the_device_once_and_gives_it_no_host_operand(hybrid):
    backend, launches = TritonBackend(torch.bfloat16, "meta", architecture="sm_90"), []
    runner = PagedRunner(load_network(hybrid, backend), backend, 256)
    with handing_launches_to(launches.append), DeviceWatch() as watch:
        play_round(runner)
    operands = [each for launch in launches for each in launch.arguments if isinstance(each, torch.Tensor)]
    assert watch.waits == 1 and set(watch.strays) == {torch.ops.aten.copy_.default}  # which fills the tables
    assert len(launches) > 50 and all(each.is_meta and each.is_contiguous() for each in operands)


class Traffic(DeviceWatch):
    """Also lists what the device is asked to do: copies from the host, kernels, and a graph's replays."""

    def __init__(self):
        super().__init__()
        self.asked = []

    def record(self, step):
        outputs = step()
        return lambda: self.asked.append("replay") or outputs

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        waits, result = self.waits, super().__torch_dispatch__(operation, types, args, kwargs)
        self.asked += ["wait"] * (self.waits - waits)
        if getattr(result, "is_meta", False) and not operation.is_view and "empty" not in operation.__name__:
            from_host = any(getattr(each, "is_cpu", False) for each in args)
            self.asked.append("upload" if from_host else operation.__name__)
        return result


def traffic_of_a_round(folder, sequences, taps=()):
    """The watch gives every row the token 1, so each walk takes a path that has to be moved."""
    traffic = Traffic()
    backend = TritonBackend(torch.bfloat16, "meta", traffic.record, architecture="sm_90")
    runner = PagedRunner(load_network(folder, backend), backend, 4096, prefix_reuse=False)
    with handing_launches_to(lambda launch: traffic.asked.append(launch.kernel.__name__)), traffic:
        rounds = Rounds(runner, sequences, prompt_tokens=3)
        for _ in range(2):  # the first records the graph
            request = rounds.request([TokenTree((5, 1, 1), (-1, -1, 1))] * sequences)
            request.wanted_states = dict.fromkeys(range(sequences), HiddenStateIndices(taps))
            traffic.asked, traffic.waits = [], 0
            rounds.play(request)
    assert rounds.replies[-1].result.tokens == [[1, 1, 1]] * sequences
    return traffic.asked, traffic.waits


@pytest.mark.parametrize(
    ("model", "taps"), [("other_model", ()), ("other_model", (1, FINAL_NORM)), ("hybrid", ()), ("windowed", ())]
)
def test_launches_uploads_and_waits_do_not_grow_with_the_sequences(request, model, taps):
    few, (asked, waits) = (traffic_of_a_round(request.getfixturevalue(model), count, taps) for count in (2, 24))
    assert few == (asked, waits) and waits == 1 + bool(taps)
    assert asked[: asked.index("replay")].count("upload") == 1
    assert asked.count("upload") == 3 + bool(taps)  # then the sampler's, the commit's, and the accepted rows'
    assert asked.count("replay") == asked.count("_move_slots") == 1


def test_in_plain_decoding_a_pass_starts_before_the_last_ones_tokens_are_waited_for(other_model):
    traffic = Traffic()
    backend = TritonBackend(torch.bfloat16, "meta", traffic.record, architecture="sm_90")
    runner = PagedRunner(load_network(other_model, backend), backend, 256)

    def order_of(request):
        traffic.asked = []
        rounds.play(request)
        return " ".join(each for each in traffic.asked if each in ("replay", "wait"))

    with handing_launches_to(lambda launch: None), traffic:
        rounds = Rounds(runner, 2, prompt_tokens=13)
        plain = order_of(rounds.request([TokenTree()] * 2, passes=4))
        after_a_round = order_of(replace(rounds.request([TokenTree()] * 2, passes=3), round=1))
    assert plain == "replay replay wait replay wait replay wait wait"
    assert after_a_round == "replay wait replay wait replay wait"  # a proposal may come at any moment
    trunk = next(iter(runner._sequences.values())).trunk
    assert trunk[13:] == [1] * 7 and runner.length(start_sequence(runner, -1, 32, prefix=trunk)) == 16


def test_trees_are_cut_to_the_logits_that_there_is_memory_for(other_model):
    backend = TritonBackend(torch.bfloat16, "meta", architecture="sm_90")
    runner = PagedRunner(load_network(other_model, backend), backend, 256, largest=LargestPass(64, outputs=7))
    with handing_launches_to(lambda launch: None), DeviceWatch():
        rounds = Rounds(runner, 2, prompt_tokens=3)
        rounds.play(rounds.request([TokenTree.chain([1] * 5)] * 2))
    assert rounds.replies[-1].result.tokens == [[1, 1, 1]] * 2


def test_a_commit_of_many_turns_reads_each_slot_before_it_is_overwritten():
    backend, spec = TritonBackend(torch.bfloat16, DEVICE), CacheSpec()
    spec.add(Paged("layer", 2, 200))
    cache = backend.cache(backend.plan(spec), 4)
    expected = cache.items.normal_().clone()
    expected[:, 2:42] = cache.items[:, 3:43]
    cache.copy([range(3, 43)], [range(2, 42)])
    assert torch.equal(cache.items, expected)


@needs_cuda
def test_cuda_itself_counts_one_wait_in_a_round(hybrid, recwarn):
    runner = triton_runner(hybrid, torch.bfloat16, recorder=new_recorder())
    play_round(runner)  # records the graph
    torch.cuda.set_sync_debug_mode("warn")
    try:
        play_round(runner)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert sum("called a synchronizing" in str(warning.message) for warning in recwarn) == 1


def test_after_the_warm_up_every_pass_is_a_replay(other_model, monkeypatch):
    runner = triton_runner(other_model, slots=32, recorder=new_recorder())
    runner.warm_up()
    assert runner.free_slots == runner.total_slots
    monkeypatch.setattr(triton_ops, "attend", None)
    for rows in (1, 5, 20):
        output = runner.run([Segment(start_sequence(runner, slots=rows), range(rows), outputs=1)])
        assert output.logits.isfinite().all()
        runner.release(0)


def test_the_architecture_the_tiles_and_tritons_version_each_change_the_identity(monkeypatch):
    seen = {describe_arithmetic(*each) for each in (("sm_80", Tiles()), ("sm_86", Tiles()), ("sm_80", Tiles(keys=16)))}
    monkeypatch.setattr("triton.__version__", "9.9")
    assert len({*seen, describe_arithmetic("sm_80", Tiles())}) == 4
