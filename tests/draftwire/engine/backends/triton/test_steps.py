"""What a step asks of the host: one wait, and no Python of a layer once its graph is recorded."""

import pytest
import torch

from draftwire.engine.backends.triton import triton_ops
from draftwire.engine.backends.triton.launching import handing_launches_to
from draftwire.engine.backends.triton.tiles import Tiles, describe_arithmetic
from draftwire.engine.backends.triton.triton_backend import TritonBackend
from draftwire.engine.runner import Segment
from draftwire.engine.runners.paged import PagedRunner
from tests.draftwire.engine.runners.test_torch import DeviceWatch, play_round
from tests.support.families import make_family
from tests.support.models import load_network, start_sequence
from tests.support.runners import needs_cuda
from tests.support.triton_runners import new_recorder, triton_runner


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    """It has attention, linear attention and experts."""
    return make_family("qwen3_5_moe_text", tmp_path_factory)


def test_a_round_waits_for_the_device_once_and_gives_it_no_host_operand(hybrid):
    backend, launches = TritonBackend(torch.bfloat16, "meta", architecture="sm_90"), []
    runner = PagedRunner(load_network(hybrid, backend), backend, 256)
    with handing_launches_to(launches.append), DeviceWatch() as watch:
        play_round(runner)
    operands = [each for launch in launches for each in launch.arguments if isinstance(each, torch.Tensor)]
    assert watch.waits == 1 and set(watch.strays) == {torch.ops.aten.copy_.default}  # which fills the tables
    assert len(launches) > 50 and all(each.is_meta and each.is_contiguous() for each in operands)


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
