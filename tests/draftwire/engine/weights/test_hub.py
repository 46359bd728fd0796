"""Downloading, from a stand-in for the Hub that has what every mirror has: a model's facts, and its files by name."""

import hashlib
import json
import os
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pytest
import torch
from huggingface_hub import constants, file_download, hf_hub_download
from safetensors.torch import save

from draftwire.engine.weights import retries
from draftwire.engine.weights.checkpoint import Checkpoint
from draftwire.engine.weights.hub import ModelFiles
from draftwire.errors import ConfigError
from tests.support.gguf_files import Type, write_gguf
from tests.support.models import TARGET, VOCAB, copy_model

COMMIT = "c" * 40
FILES = {
    "config.json": b'{"model_type": "llama"}',
    "generation_config.json": b'{"eos_token_id": 7}',
    "model.safetensors": bytes(2_000_000),
    "onnx/model.onnx": b"not wanted",
}


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append((self.path, self.headers["Authorization"]))
        status, body, headers = self._answer()
        self.send_response(status)
        for name, value in {"Content-Length": str(len(body)), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def do_HEAD(self):
        self.do_GET()

    def log_message(self, *arguments):
        pass

    def _answer(self):
        path, files = self.path.partition("?")[0], self.server.files
        if busy := self.server.busy(path):
            return busy
        if self.server.down:
            return 403, b"{}", {}
        if path in ("/api/models/acme/model", "/api/models/acme/gated"):
            siblings = [{"rfilename": name} for name in files]
            return 200, json.dumps({"id": "acme/model", "sha": COMMIT, "siblings": siblings}).encode(), {}
        if path.startswith("/acme/model/resolve/"):
            body = files[path.split("/", 5)[-1]]
            if self.server.ranges and self.headers["Range"]:
                first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
                return 206, body[first : last + 1], {}
            return 200, body, {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha256(body).hexdigest()}
        if "gated" in path:
            return 403, b"{}", {"X-Error-Code": "GatedRepo"}
        return 404, b"{}", {"X-Error-Code": "RevisionNotFound" if "v9" in path else "RepoNotFound"}


@pytest.fixture
def hub(monkeypatch, tmp_path):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.requests, server.files, server.down = [], dict(FILES), False
    server.busy, server.ranges = lambda path: None, False
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    url = f"http://127.0.0.1:{server.server_port}"
    monkeypatch.setattr(constants, "ENDPOINT", url)
    template = url + "/{repo_id}/resolve/{revision}/{filename}"
    for module in (constants, file_download):  # before 1.0, huggingface_hub reads the second
        monkeypatch.setattr(module, "HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setenv("HF_TOKEN", "hf_test")
    if huggingface_hub.__version__ < "1":  # where a session stays offline if it began so
        huggingface_hub.utils.reset_sessions()
    yield server
    server.shutdown()
    server.server_close()


def test_settings_come_at_once_and_weights_when_asked_for(hub):
    reports = []
    files = ModelFiles("acme/model", progress=lambda *report: reports.append(report))
    assert sorted(path.name for path in files.folder.iterdir()) == ["config.json", "generation_config.json"]
    (weights,) = files.fetch(["model.safetensors", "pytorch_model.bin"])
    assert weights.read_bytes() == FILES["model.safetensors"]
    if huggingface_hub.__version__ >= "1":  # the one before draws its own bar
        assert reports[-1] == ("Downloading acme/model/model.safetensors", 2_000_000, 2_000_000)


@pytest.mark.parametrize("ranges", [True, False])
def test_a_few_tensors_come_without_their_shard_if_the_hub_serves_ranges(hub, tmp_path, ranges):
    tensors = {f"{name}.weight": torch.randn(size) for name, size in zip("abcde", (3, 50_000, 5, 7, 9), strict=True)}
    index = json.dumps({"weight_map": dict.fromkeys(tensors, "1.safetensors")}).encode()
    hub.files = {"config.json": b"{}", "model.safetensors.index.json": index, "1.safetensors": save(tensors)}
    hub.ranges, wanted = ranges, ("a.weight", "c.weight", "d.weight")
    for hub.down in (False, True):
        checkpoint = Checkpoint(ModelFiles("acme/model"), only=wanted)
        assert sorted(checkpoint.shapes) == list(wanted)
        assert all(torch.equal(checkpoint.peek(name), tensors[name]) for name in wanted)
    assert (sum(path.stat().st_size for path in tmp_path.rglob("*.safetensors")) < 1000) == ranges


def test_a_cache_that_another_program_left_partial_is_completed(hub):
    hf_hub_download("acme/model", "config.json")
    assert ModelFiles("acme/model").settings("generation_config.json").values == {"eos_token_id": 7}


@pytest.mark.parametrize("offline", [False, True])
def test_a_cached_model_opens_without_the_hub(hub, monkeypatch, offline):
    weights = ModelFiles("acme/model").fetch(["model.safetensors"])
    hub.down = True
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
    assert ModelFiles("acme/model").fetch(["model.safetensors"]) == weights


@pytest.mark.parametrize(
    ("name", "revision", "cause"),
    [
        ("acme/gated", None, "is gated.*HF_TOKEN"),
        ("acme/unknown", None, "does not have it"),
        ("acme/model", "v9", "no revision v9"),
    ],
)
def test_what_the_hub_refuses(hub, name, revision, cause):
    with pytest.raises(ConfigError, match=cause):
        ModelFiles(name, revision)
    assert {token for path, token in hub.requests if name in path} == {"Bearer hf_test"}


def test_a_repository_of_another_format_is_refused(hub):
    del hub.files["config.json"]
    with pytest.raises(ConfigError, match=r"lacks both config\.json and a GGUF"):
        ModelFiles("acme/model")


def test_offline_mode_asks_nobody(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(ConfigError, match="HF_HUB_OFFLINE is set"):
        ModelFiles("acme/model")
    assert not hub.requests


@pytest.mark.parametrize(
    ("status", "headers", "pause"),
    [
        (429, {"Retry-After": "7"}, 7),
        (503, {"Retry-After": "7"}, 7),
        (429, {"RateLimit": '"api";r=0;t=55'}, 55),
        (503, {"RateLimit": '"api";r=400;t=55'}, 1),
    ],
)
def test_a_busy_hub_is_asked_again_when_it_says(hub, monkeypatch, status, headers, pause):
    pauses, seen = [], set()
    monkeypatch.setattr(retries, "time", SimpleNamespace(sleep=pauses.append))

    def once_for_each_path(path):
        if path not in seen:
            seen.add(path)
            return status, b"{}", headers if "/api/" in path else {"Retry-After": "0"}
        return None

    hub.busy = once_for_each_path
    (weights,) = ModelFiles("acme/model").fetch(["model.safetensors"])
    assert weights.read_bytes() == FILES["model.safetensors"] and pauses[0] == pause


def test_a_hub_that_stays_busy_is_given_up(hub, monkeypatch):
    monkeypatch.setattr(retries, "_PAUSES", (0, 0))
    hub.busy = lambda path: (503, b"{}", {})
    with pytest.raises(ConfigError, match="503"):
        ModelFiles("acme/model")


def test_shards_download_side_by_side(hub):
    shards = {f"model-{index}.safetensors": bytes([index]) for index in range(3)}
    hub.files |= shards
    files, together = ModelFiles("acme/model"), threading.Barrier(len(shards), timeout=120)

    def once_all_have_asked(path):
        together.wait()

    hub.busy = once_all_have_asked
    assert [path.read_bytes() for path in files.fetch(list(shards))] == list(shards.values())


def test_a_token_that_cannot_be_read_costs_only_the_gated_models(hub, monkeypatch, tmp_path, caplog):
    monkeypatch.delenv("HF_TOKEN")
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path))  # a folder, since root can read any file
    assert ModelFiles("acme/model").fetch(["model.safetensors"])
    assert "make that file readable by user" in caplog.text
    with pytest.raises(ConfigError, match=r"is gated.*make that file readable"):
        ModelFiles("acme/gated")


def test_an_adapter_on_the_hub_brings_its_base(hub):
    config = json.dumps({"base_model_name_or_path": TARGET, "lora_alpha": 4})
    factors = {"lora_A.weight": torch.ones(2, 32), "lora_B.weight": torch.ones(VOCAB, 2)}
    weights = save({f"base_model.model.lm_head.{name}": factor for name, factor in factors.items()})
    hub.files = {"adapter_config.json": config.encode(), "adapter_model.safetensors": weights}
    merged, base = (Checkpoint(ModelFiles(name)).peek("lm_head.weight") for name in ("acme/model", TARGET))
    assert torch.equal(merged, base + 4)


@pytest.fixture
def gguf_hub(hub, tmp_path_factory):
    folder = tmp_path_factory.mktemp("gguf")
    write_gguf(TARGET, folder / "m-Q4_0.gguf", kind=Type.Q4_0)
    write_gguf(TARGET, folder / "m-Q8_0.gguf", kind=Type.Q8_0, split_max_tensors=40)
    hub.files = {"Q8_0/" * ("Q8_0" in path.name) + path.name: path.read_bytes() for path in folder.iterdir()}
    hub.files |= {"m-Q4_0_4_4.gguf": b"not wanted", "mmproj-Q4_0.gguf": b"not wanted", "config.json": b"{}"}
    return hub


@pytest.mark.parametrize(
    ("wanted", "kind", "count"), [(":q4_0", "Q4_0", 1), ("/m-Q4_0.gguf", "Q4_0", 1), (":Q8_0", "Q8_0", 2)]
)
def test_one_gguf_is_downloaded_alone_and_then_opens_offline(gguf_hub, monkeypatch, wanted, kind, count):
    files = ModelFiles(f"acme/model{wanted}")
    downloads = {path.rpartition("/")[2] for path, _ in gguf_hub.requests if "/resolve/" in path}
    assert Checkpoint(files).quantization == kind and len(downloads) == count
    gguf_hub.down = True
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert ModelFiles(f"acme/model{wanted}").location == ModelFiles(files.location).location == files.location
    with pytest.raises(ConfigError, match="what is cached of it lacks a GGUF file for Q6_K"):
        ModelFiles("acme/model:Q6_K")


def test_a_repository_with_several_gguf_files_and_no_usual_type_lists_them(gguf_hub):
    gguf_hub.files = {name: data for name, data in gguf_hub.files.items() if "Q8_0" not in name}
    with pytest.raises(ConfigError, match=r"name one, as in acme/model:Q4_0: .*m-Q4_0, m-Q4_0_4_4$"):
        ModelFiles("acme/model")


@contextmanager
def as_a_user_other_than_root():
    own = os.geteuid()
    os.seteuid(own or 10001)
    try:
        yield
    finally:
        os.seteuid(own)


@pytest.mark.parametrize(
    ("model", "adapter", "closed"),
    [
        ("models/folder", None, "models/folder"),
        ("models/folder", None, "models/folder/config.json"),
        ("models/folder", None, "models/folder/tokenizer.json"),
        ("models/folder", None, "models/folder/model.safetensors"),
        ("models/x.gguf", None, "models/x.gguf"),
        ("models/x.gguf", None, "models"),
        ("models/folder", "models/adapter", "models/adapter"),
    ],
)
def test_a_file_that_the_user_may_not_read_is_named(tmp_path, monkeypatch, model, adapter, closed):
    monkeypatch.chdir(tmp_path)
    copy_model(TARGET, "models/folder")
    Path("models/adapter").mkdir()
    Path("models/x.gguf").touch()
    for path in (tmp_path, *tmp_path.rglob("*")):
        path.chmod(0o755)
    Path(closed).chmod(0)
    with as_a_user_other_than_root(), pytest.raises(ConfigError, match=f"user {os.geteuid()} may not read {closed}"):
        Checkpoint(ModelFiles(model).with_adapter(adapter))
    Path(closed).chmod(0o755)


def test_a_link_out_of_a_mounted_folder_is_named(tmp_path):
    (tmp_path / "x.gguf").symlink_to("/elsewhere/x")
    with pytest.raises(ConfigError, match="is a link to /elsewhere/x, which does not exist here"):
        ModelFiles(str(tmp_path / "x.gguf"))
