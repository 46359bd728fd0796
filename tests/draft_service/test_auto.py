"""The drafter that `auto` finds."""

import logging
import shutil
from pathlib import Path

import pytest

from draft_service import candidates, selection
from draft_service.candidates import sibling_of
from draft_service.options import DraftOptions
from draftwire.engine.backends.host_memory import FreeMemory
from draftwire.engine.weights.formats.gguf.gguf_files import choose_file
from draftwire.engine.weights.repository import Repository
from draftwire.process.reporting import Reporter
from tests.draftwire.engine.weights.test_hub import hub  # noqa: F401
from tests.support.cluster import with_flags
from tests.support.gguf_files import write_gguf
from tests.support.models import FIXTURES, TARGET, copy_model

HEADS = FIXTURES / "gguf"
WEIGHTS = Path(TARGET, "model.safetensors").stat().st_size


def chosen(target):
    options = with_flags(DraftOptions(), model="auto", target_model=str(target), threads=1, device="cpu")
    return selection.load_drafter(options, Reporter()).info


@pytest.fixture
def sibling(hub, monkeypatch, caplog):  # noqa: F811
    """The Hub, on which every target's sibling is a copy of the fixture target."""
    hub.files = {path.name: path.read_bytes() for path in Path(TARGET).iterdir()}
    monkeypatch.setattr(candidates, "SIBLINGS", {".": "acme/model"})
    caplog.set_level(logging.INFO, "draft_service")
    return hub


def has_downloaded_weights(tmp_path):
    return bool(list(tmp_path.rglob("snapshots/*/model.safetensors")))


@pytest.mark.parametrize(
    ("target", "drafter"),
    [
        ("HuggingFaceTB/SmolLM2-1.7B-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"),
        ("models/smollm2-1.7b-instruct-q4_k_m.gguf", "HuggingFaceTB/SmolLM2-135M-Instruct"),
        ("someone/Qwen3-32B-GGUF:Q4_K_M", "Qwen/Qwen3-0.6B"),
        ("gemma-4-12b-it-Q6_K.gguf", "google/gemma-4-12B-it-assistant"),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", None),
        ("Qwen/Qwen3-30B-A3B", None),  # too few of its weights are read for a token
    ],
)
def test_a_sibling_is_known_by_the_targets_name(target, drafter):
    assert sibling_of(target) == drafter


def test_a_sibling_is_announced_with_its_download_once(sibling, caplog):
    assert chosen(TARGET).model.name == "acme/model"
    assert f"a download of {WEIGHTS / 1e6:.0f} MB; --draft-model names another" in caplog.text
    assert chosen(TARGET).method == "draft_model" and "nothing to download" in caplog.text


def test_a_download_that_fails_leaves_suffix(sibling, caplog):
    def refuse_the_second_request(path):
        """The first asks for the size."""
        asked = [each for each, _ in sibling.requests if each.endswith("model.safetensors")]
        return path.endswith("model.safetensors") and len(asked) > 1 and (403, b"{}", {})

    sibling.busy = refuse_the_second_request
    assert chosen(TARGET).method == "suffix"
    assert "a download of" in caplog.text and "could not be downloaded" in caplog.text


def test_a_sibling_with_another_vocabulary_is_not_downloaded(sibling, caplog, tmp_path):
    assert chosen(copy_model(TARGET, tmp_path / "target", config={"vocab_size": 999})).method == "suffix"
    assert "a vocabulary of 262, and the target one of 999" in caplog.text and not has_downloaded_weights(tmp_path)


def test_a_sibling_that_would_crowd_out_its_target_is_not_downloaded(sibling, caplog, monkeypatch, tmp_path):
    free = 5 * WEIGHTS // 2  # enough for either alone
    monkeypatch.setattr(selection, "free_memory", lambda: FreeMemory(free, free, ""))
    assert chosen(TARGET).method == "suffix"
    assert "the target leaves" in caplog.text and not has_downloaded_weights(tmp_path)


def test_a_head_beside_the_target_comes_first_and_one_that_fails_gives_way(sibling, tmp_path):
    (folder := tmp_path / "models").mkdir()
    target = write_gguf(TARGET, folder / "Tiny-8L-F32.gguf")
    shutil.copy(HEADS / "speculators-dspark.gguf", folder / "dspark-Other-Q8_0.gguf")
    assert chosen(target).method == "draft_model"
    shutil.copy(HEADS / "eagle3-original.gguf", folder / "eagle3-Tiny-8L-Q8_0.gguf")
    (folder / "eagle3-Tiny-8L-BF16.gguf").touch()
    (folder / "mtp-Tiny-8L-Q8_0.gguf").write_bytes(b"GGUF, cut short")
    assert chosen(target).method == "eagle3"


def test_an_mtp_layer_is_found_in_a_file_of_its_own_on_the_hub(hub, tmp_path):  # noqa: F811
    def without_the_layer(writer, tensors):
        for key in [key for key in writer.kv_data[0] if key.endswith("nextn_predict_layers")]:
            writer.kv_data[0][key].value = 0
            writer.kv_data[0][f"{writer.arch}.block_count"].value -= 1

    target = write_gguf(FIXTURES / "mtp-qwen3-5", tmp_path / "target.gguf", "qwen35", edit=without_the_layer)
    hub.files = {"a-F32.gguf": Path(target).read_bytes(), "mtp-a-F32.gguf": (HEADS / "mtp-qwen3-5.gguf").read_bytes()}
    info = chosen("acme/model")
    assert (info.method, info.model.name) == ("mtp", "acme/model:mtp-a-F32.gguf")


def test_a_repositorys_usual_gguf_is_llama_cpps(hub):  # noqa: F811
    hub.files = dict.fromkeys(("a-F16.gguf", "a-Q8_0.gguf", "a-q4_k_m.gguf", "mtp-a-Q4_K_M.gguf"), b"")
    assert choose_file(Repository("acme/model"), "") == "a-q4_k_m.gguf"
