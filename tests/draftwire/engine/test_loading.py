"""A model that cannot be served is refused in one line that names the cause."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import ClassVar

import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import load_file, save_file

from draftwire.engine.hub import ModelFiles
from draftwire.errors import ConfigError
from tests.support.models import TARGET, copy_model


def refusal(cluster, model, **flags):
    with pytest.raises(ConfigError) as caught:
        cluster.target(str(model), private=True, **flags)
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"quantization_config": {"quant_method": "gptq"}}, "quantized with gptq"),
        ({"model_type": "mamba"}, "is a 'mamba' model, whose state cannot be rolled back"),
        ({"model_type": "abacus"}, "'abacus' is not known to transformers"),
        ({"model_type": "t5"}, "not a decoder-only language model"),
        ({"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}, "depends on the sequence's length"),
        ({"intermediate_size": None}, "intermediate_size is missing"),
        ({"hidden_size": "32"}, "hidden_size must be a whole number"),
        ({"intermediate_size": 65}, "has shape [64, 32], but [65, 32] is expected"),
        ({"num_hidden_layers": 9}, "lacks the tensor model.layers.8"),
        ({"num_hidden_layers": 7}, "does not use: model.layers.7"),
    ],
)
def test_a_config_that_cannot_work(cluster, tmp_path, config, cause):
    assert cause in refusal(cluster, copy_model(TARGET, tmp_path, config=config))


def test_weights_that_are_truncated_quantized_or_absent(cluster, tmp_path):
    weights = Path(copy_model(TARGET, tmp_path), "model.safetensors")
    tensors = load_file(Path(TARGET, "model.safetensors"))
    save_file({**tensors, "lm_head.weight": tensors["lm_head.weight"].to(torch.int8)}, weights)
    assert "quantized to torch.int8" in refusal(cluster, tmp_path)
    weights.write_bytes(weights.read_bytes()[:-100])
    assert "truncated or damaged" in refusal(cluster, tmp_path)
    weights.unlink()
    assert "has no weights" in refusal(cluster, tmp_path)


def test_flags_that_do_not_fit_the_model(cluster):
    assert "more than the 2048 positions" in refusal(cluster, TARGET, max_model_len=4096)
    assert "fewer than --max-model-len" in refusal(cluster, TARGET, max_model_len=2048, kv_cache_memory_bytes=100_000)
    assert "cannot use --device" in refusal(cluster, TARGET, device="abacus")
    assert "does not exist" in refusal(cluster, "./no/such/folder")


def test_json_files_may_have_a_bom_and_crlf(cluster, tmp_path):
    copy_model(TARGET, tmp_path)
    for name in ("config.json", "generation_config.json", "tokenizer_config.json"):
        (tmp_path / name).write_bytes(b"\xef\xbb\xbf" + (tmp_path / name).read_bytes().replace(b"\n", b"\r\n"))
    saved = cluster.client(cluster.target(str(tmp_path), private=True))
    assert (
        saved.complete("Hi", seed=1, max_tokens=8).token_ids
        == cluster.client().complete("Hi", seed=1, max_tokens=8).token_ids
    )


class RefusingHub(BaseHTTPRequestHandler):
    requests: ClassVar = []

    def do_GET(self):
        self.requests.append((self.path, self.headers["Authorization"]))
        status, code = (
            (403, "GatedRepo")
            if "gated" in self.path
            else (404, "RevisionNotFound" if "v9" in self.path else "RepoNotFound")
        )
        body = json.dumps({"error": code}).encode()
        self.send_response(status)
        self.send_header("X-Error-Code", code)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(monkeypatch, tmp_path):
    server = ThreadingHTTPServer(("127.0.0.1", 0), RefusingHub)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{server.server_port}")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setenv("HF_TOKEN", "hf_test")
    RefusingHub.requests.clear()
    yield RefusingHub.requests
    server.shutdown()
    server.server_close()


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
    assert {token for path, token in hub if name in path} == {"Bearer hf_test"}


def test_offline_mode_asks_nobody(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(ConfigError, match="HF_HUB_OFFLINE is set"):
        ModelFiles("acme/model")
    assert not hub
