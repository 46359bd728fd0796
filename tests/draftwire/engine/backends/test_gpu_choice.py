"""What a GPU host is told and given, with the GPU's answers stood in for. None of this needs Triton."""

import pytest
import torch

from draftwire.engine.backends import devices, selection, triton_choice
from draftwire.engine.backends.shapes import Shapes
from draftwire.engine.weights.checkpoint import Checkpoint
from draftwire.engine.weights.hub import ModelFiles
from draftwire.errors import ConfigError
from draftwire.info import ModelInfo, TargetInfo
from draftwire.process.options import DeviceOptions
from orchestrator.replicas.pairing import check_target
from tests.support.models import TARGET


@pytest.fixture
def gpu(monkeypatch):
    """Chooses a back end for bfloat16 weights, on a GPU where the self-check fails."""
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr(selection, "open_device", lambda *arguments: None)
    monkeypatch.setattr(triton_choice, "run_self_check", lambda *arguments, **options: "attention: it differs")

    def choose(capability=(9, 0), has_triton=True, **flags):
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
        monkeypatch.setattr(triton_choice, "find_spec", lambda name: has_triton)
        options = DeviceOptions(**{"device": "cuda", "enforce_eager": True, **flags})
        return selection.choose_backend(options, Checkpoint(ModelFiles(TARGET)), torch.bfloat16, drafter=False)

    return choose


@pytest.mark.parametrize(
    ("host", "cause"),
    [
        ({}, "self-check failed .attention: it differs"),
        ({"has_triton": False}, "Triton is not installed"),
        ({"capability": (7, 5)}, "older than Ampere"),
    ],
)
@pytest.mark.parametrize("runner", ["auto", "triton"])
def test_kernels_that_cannot_serve_end_the_start_with_the_cause_and_the_way_out(gpu, runner, host, cause):
    with pytest.raises(ConfigError, match=f"Triton kernels cannot be used: .*{cause}.*--runner torch"):
        gpu(runner=runner, **host)


def test_the_kernels_need_a_gpu_or_the_interpreter(gpu):
    with pytest.raises(ConfigError, match=r"need a GPU \(or TRITON_INTERPRET=1"):
        gpu(runner="triton", device="cpu")


def test_torch_is_not_held_up_by_the_self_check(gpu, own_log):
    assert gpu(runner="torch").name == "torch" and not own_log.text


def test_a_self_check_whose_process_dies_has_failed(monkeypatch):
    monkeypatch.setattr(triton_choice, "_SELF_CHECK", "no_such_module")
    assert "No module named" in triton_choice.run_self_check(Shapes(), torch.float32, "cpu", with_graphs=False)


def test_bfloat16_weights_run_in_float16_before_ampere_unless_told(gpu, own_log):
    assert gpu((8, 0), runner="torch").dtype == gpu((7, 5), runner="torch", dtype="bfloat16").dtype == torch.bfloat16
    assert not own_log.text
    assert gpu((7, 5), runner="torch").dtype == torch.float16 and "runs in float16" in own_log.text


@pytest.mark.parametrize(
    ("cuda", "visible", "said"),
    [("13.0", "0", "needs driver 580 or later"), (None, "0", "built without CUDA"), ("13.0", "", None)],
)
def test_a_gpu_that_torch_cannot_use_is_spoken_of_once(monkeypatch, tmp_path, own_log, cuda, visible, said):
    monkeypatch.setattr(devices, "_NVIDIA_DRIVER", tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    devices._explain_idle_gpu.cache_clear()
    assert {devices.choose_device(DeviceOptions(), drafter=True) for _ in range(2)} == {"cpu"}
    assert [said in message for message in own_log.messages] == [True] * bool(said)


def test_replicas_on_other_architectures_do_not_share_an_identity():
    first, other = (ModelInfo(runner="triton", arithmetic=f"{each}, Triton 3.9.0") for each in ("sm_90", "sm_80"))
    with pytest.raises(ConfigError, match=r"kernels \(sm_80, Triton 3.9.0, not sm_90"):
        check_target(*(TargetInfo(each, repr(each.identity), 8, True, ()) for each in (other, first)))
