"""When a model's own MTP layer drafts, and what is read for it."""

import json
import logging

import pytest
from safetensors.torch import save_file

from draft_service.options import DraftOptions
from draft_service.selection import load_drafter
from draftwire.errors import ConfigError
from draftwire.process.reporting import Reporter
from tests.support.cluster import with_flags
from tests.support.heads import read_config, read_tensors, variant
from tests.support.models import FIXTURES, TARGET

GLM, QWEN, DEEPSEEK = (str(FIXTURES / f"mtp-{name}") for name in ("glm4-moe", "qwen3-5", "deepseek-v3"))


def info(model, target=None):
    options = with_flags(DraftOptions(), model=str(model), target_model=target, threads=1)
    return load_drafter(options, Reporter()).info


def test_a_model_drafts_for_itself_by_its_layer_and_for_another_as_a_whole():
    assert (info(QWEN).method, info(QWEN).trained_for) == ("mtp", QWEN)
    assert info(QWEN, TARGET).method == "draft_model"


def test_auto_takes_the_targets_layer_if_it_can_and_else_suffix(tmp_path, caplog):
    assert [info("auto", target).method for target in (GLM, QWEN, DEEPSEEK, TARGET)] == ["mtp", "mtp", "mtp", "suffix"]
    dropped = variant(tmp_path, "mtp-qwen3-5", drop="^mtp")
    with caplog.at_level(logging.WARNING):
        assert info("auto", dropped).method == "suffix"
    assert "lacks the tensors" in caplog.text
    with pytest.raises(ConfigError, match="give --target-model"):
        info("auto")


def test_a_layer_with_several_streams_is_refused_from_the_index_alone(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(read_config(QWEN) | {"model_type": "qwen4_text"}))
    index = {"weight_map": dict.fromkeys(read_tensors(QWEN), "absent.safetensors")}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(ConfigError, match="Qwen4's residual streams, which is not supported"):
        info(tmp_path)


def test_inside_a_model_that_takes_images_only_the_layer_and_the_embeddings_are_read(tmp_path):
    tensors = {name.replace("model.", "model.language_model."): each for name, each in read_tensors(QWEN).items()}
    needed = {name: each for name, each in tensors.items() if name.startswith(("mtp.", "lm_head")) or "embed_t" in name}
    save_file(needed, tmp_path / "needed.safetensors")
    shards = {name: "needed.safetensors" if name in needed else "absent.safetensors" for name in tensors}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "qwen3_5", "text_config": read_config(QWEN)}))
    assert info(tmp_path).model.weights_fingerprint == info(QWEN).model.weights_fingerprint
