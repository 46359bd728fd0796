"""`heads` has what train stored for the test target, whose path is replaced by TARGET.

Those of the method mtp are from release 9b6a734, and the others from c2e7450.
"""

import json
import logging
import shutil
import time
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from draft_service.options import TrainOptions
from draft_service.training.command import METHODS, train_head
from draftwire.process.reporting import Reporter
from tests.support.models import TARGET


def restore(name, tmp_path):
    folder = shutil.copytree(Path(__file__).with_name("heads") / name, tmp_path / name)
    for path in folder.glob("*.json"):
        path.write_text(path.read_text().replace('"TARGET"', json.dumps(str(Path(TARGET).resolve()))))
    return folder


@pytest.mark.parametrize("name", ["eagle3", "medusa", "mtp"])
def test_a_finished_head_drafts(cluster, tmp_path, name):
    target, request = cluster.target(), {"seed": 1, "max_tokens": 20, "ignore_eos": True}
    drafter = cluster.drafter(str(restore(name, tmp_path)), private=True)
    result = cluster.client(target, drafter, num_speculative_tokens=2).complete("Hello", **request)
    assert result.token_ids == cluster.client(target).complete("Hello", **request).token_ids
    assert result.finish.acceptance.draft_tokens > 10


CHATS = str(Path(__file__).with_name("files") / "chats.jsonl")


@pytest.mark.parametrize(
    ("method", "flags"), [("eagle3", {"max_model_len": 24}), ("mtp", {"max_model_len": 32, "conversations": CHATS})]
)
def test_an_unfinished_run_resumes_with_its_texts_and_weights(tmp_path, monkeypatch, caplog, method, flags):
    folder = restore(f"unfinished-{method}", tmp_path)
    saved = load_file(folder / "unfinished/weights.safetensors")["fc.weight"].clone()
    monkeypatch.setattr(METHODS[method], "learning_rate", 0.0)
    options = TrainOptions(
        TARGET, str(folder), method, device="cpu", threads=1, max_epochs=4, draft_vocab_size=64, **flags
    )
    with caplog.at_level(logging.INFO):
        train_head(options, Reporter(), time.monotonic())
    assert "resuming" in caplog.text and "until minute" not in caplog.text
    finished = load_file(folder / "model.safetensors").values()
    assert any(torch.equal(each, saved) for each in finished)
