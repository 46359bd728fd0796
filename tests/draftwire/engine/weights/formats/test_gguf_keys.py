"""Every key of a GGUF is applied, changes nothing, or gets the file refused."""

from contextlib import suppress
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch

from draft_service.checkpoints.opening import open_draft
from draft_service.mtp_layers import declares_mtp_layers
from draft_service.options import DraftOptions, TargetChoice
from draft_service.selection import load_drafter
from draftwire.engine.models.families import parse_config
from draftwire.engine.weights.formats.gguf.gguf_config import read_config
from draftwire.engine.weights.hub import ModelFiles
from draftwire.errors import ConfigError
from draftwire.process.options import HeadOptions
from draftwire.process.reporting import Reporter
from tests.draftwire.engine.weights.test_hub import hub  # noqa: F401
from tests.support.cluster import with_flags
from tests.support.gguf_files import GGUF_MODELS, make_original, with_keys, write_gguf
from tests.support.models import FIXTURES, TARGET, prompt_logits

YARN = {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0}


@pytest.fixture(scope="module")
def parse(tmp_path_factory):
    """The config of one of GGUF_MODELS, with some of its architecture's keys set or removed."""
    headers = {}

    def parse(name, keys=None):
        if name not in headers:
            folder, architecture = make_original(name, tmp_path_factory.mktemp(name))
            headers[name] = ModelFiles(write_gguf(folder, f"{folder}/model.gguf", architecture)).gguf
        header, prefix = headers[name], GGUF_MODELS[name][0]
        metadata = header.metadata.updated({f"{prefix}.{key}": value for key, value in (keys or {}).items()})
        return parse_config(read_config(header._replace(metadata=metadata)))

    return parse


@pytest.mark.parametrize(
    ("name", "usual", "other", "value"),
    [
        ("llama", "rope.scaling.factor", "rope.scale_linear", 4.0),
        ("llama", "attention.layer_norm_rms_epsilon", "attention.layer_norm_epsilon", 1e-3),
        ("gemma3", "rope.freq_base", "rope.global.freq_base", 5e4),
        ("gemma3", "rope.freq_base_swa", "rope.local.freq_base", 70.0),
        ("ministral3", "attention.temperature_scale", "rope.scaling_beta", 0.1),
        ("ministral3", "rope.scaling.yarn_log_multiplier", "rope.scaling.mscale_all_dim", 0.5),
        ("ministral3", "rope.scaling.yarn_beta_fast", "rope.scaling.beta_fast", 0.1),
        ("ministral3", "rope.scaling.yarn_beta_slow", "rope.scaling.beta_slow", 0.01),
        ("qwen3_moe", "expert_weights_norm", "norm_top_k_prob", False),
    ],
)
def test_a_key_under_its_older_or_ollamas_name(parse, name, usual, other, value):
    assert parse(name, {usual: None, other: value}) == parse(name, {usual: value}) != parse(name)


def test_what_a_file_leaves_unsaid(parse):
    assert parse("gemma2", {"attention.sliding_window": None}).windows == (4096, 0, 4096)
    assert parse("granite", {"attention.scale": None}).score_scale == 16**-0.5
    as_ollama = dict.fromkeys(("rope.freq_base", "rope.scaling.type", "rope.scaling.factor"))
    assert parse("gemma3", {**as_ollama, "context_length": 131072}).rope == parse("gemma3").rope
    assert parse("gemma3", as_ollama).rope == parse("gemma3", {"rope.scaling.type": "none"}).rope


def test_ollamas_empty_fields_and_lists_for_each_layer(parse):
    empty = {"rope.scaling.type": "", "rope.scaling.factor": 0.0, "rope.scaling.yarn_beta_fast": 0.0}
    assert parse("llama", {**empty, "expert_count": 0, "expert_used_count": 0}) == parse("llama")
    hybrid = {"attention.head_count_kv": [0, 2, 0], "mrope_sections": [1, 1], "ssm.v_head_reordered": True}
    assert parse("qwen3_5", hybrid) == parse("qwen3_5")


def test_windows(parse):
    assert parse("llama", {"attention.sliding_window": 5}).windows == (5, 5)
    assert parse("gemma2", {"attention.sliding_window_pattern": 3}).windows == (7, 7, 0)


@pytest.mark.parametrize(
    ("keys", "magnitude"),
    [
        ({}, 1.1386),
        ({"rope.scaling.yarn_attn_factor": 0.87825}, 1.0),
        ({"rope.scaling.attn_factor": 0.87825}, 1.0),
        ({"rope.scaling.yarn_attn_factor": 1.13863}, 1.1386),  # an `attention_factor` that spells out YaRN's own
    ],
)
def test_yarns_magnitude(parse, keys, magnitude):
    assert parse("qwen3", keys).rope.magnitude == pytest.approx(magnitude, abs=1e-4)


# The tensors show these, or they are not about generating text, or another key makes them count.
INERT = {
    *("vocab_size", "attention.value_length", "tensor_data_layout", "pooling_type", "n_deepstack_layers"),
    *("expert_feed_forward_length", "expert_shared_feed_forward_length", "expert_shared_count", "feed_forward_length"),
    *("rope.dimension_sections", "rope.scaling.finetuned", "rope.scaling.original_context_length"),
    "attention.layer_norm_epsilon",
    "rope.scale_linear",
}


def keys_of_llama_cpp():
    groups = [group for group in vars(gguf.Keys).values() if isinstance(group, type)]
    names = {name for group in groups for name in vars(group).values() if isinstance(name, str)}
    return {name.removeprefix("{arch}.") for name in names if name.startswith("{arch}.")}


@pytest.mark.parametrize("name", GGUF_MODELS)
def test_no_key_is_passed_over(parse, name):
    def is_passed_over(key):
        configs = []
        for value in (0.01, 2, 3, 10**6):
            with suppress(ConfigError):
                configs.append(parse(name, {key: value}))
        return len(configs) > 1 and len(set(configs)) == 1

    keys = keys_of_llama_cpp() - INERT
    if not parse(name).rope.frequencies:  # the converter writes these for a model without RoPE too
        keys = {key for key in keys if not key.startswith("rope.")}
    assert list(filter(is_passed_over, [*keys, "of_tomorrow"])) == []


@pytest.mark.parametrize(
    ("name", "keys", "cause"),
    [
        ("llama", {"attention.clamp_kqv": 8.0}, r"llama\.attention\.clamp_kqv is 8\.0, which could change the output"),
        ("llama3", YARN, r"rope\.scaling\.factor is 4\.0, which"),
        ("glm4_moe", {"expert_gating_func": 1}, "expert_gating_func is 1"),
        ("qwen3_5", {"ssm.v_head_reordered": False}, "v_head_reordered is False"),
        ("gpt_oss", {"expert_count": 2**32 - 1}, "expert_count must be at most"),
        ("gpt_oss", {"expert_count": 2**31 - 1}, "experts must be at most 4096"),
        ("qwen3", {"rope.freq_base": 1.0}, r"rope\.freq_base must be above 1"),
        ("qwen3", {"nextn_predict_layers": 9}, "has only 2 layers"),
    ],
)
def test_the_refusal_names_the_key(parse, name, keys, cause):
    with pytest.raises(ConfigError, match=cause):
        parse(name, keys)


@pytest.mark.parametrize("name", ["ministral3", "gemma3", "phi3", "glm4_moe", "qwen3_5_moe"])
def test_an_absurd_value_is_refused_or_leaves_rope_finite(parse, name):
    for key in keys_of_llama_cpp():
        for value in (-1, 0, 1, 2**31 - 1, 2**64 - 1, 1e-40, 1e-29, 3e38, float("nan"), "text", [1, 2]):
            try:
                config = parse(name, {key: value})
            except ConfigError:
                continue
            assert np.isfinite(config.ropes.rotations([1000])).all(), (key, value)


def test_ollamas_file_with_a_vision_tower_and_its_own_tensor_names(tmp_path):
    def as_ollama(writer, tensors):
        with_keys({".vision.block_count": 1, ".image_token_id": 5})(writer, tensors)
        tensors |= {"v.blk.0.attn_q.weight": torch.ones(4, 4), "mm.0.weight": torch.ones(4, 4)}
        tensors["blk.0.ssm_dt"] = tensors.pop("blk.0.ssm_dt.bias")

    folder, architecture = make_original("qwen3_5", tmp_path)
    plain = write_gguf(folder, tmp_path / "plain.gguf", architecture)
    ollamas = write_gguf(folder, tmp_path / "sha256-1", architecture, edit=as_ollama)
    np.testing.assert_array_equal(prompt_logits(ollamas), prompt_logits(plain))


@pytest.mark.parametrize(("fixture", "architecture"), [("mtp-qwen3-5", "qwen35"), ("mtp-glm4-moe", "glm4moe")])
def test_auto_drafts_with_the_files_own_mtp_layer(cluster, tmp_path, fixture, architecture):
    original = FIXTURES / fixture
    model = write_gguf(original, tmp_path / "model.gguf", architecture)
    ours, theirs = (
        open_draft(ModelFiles(str(name)), None, TargetChoice(), HeadOptions()).checkpoint for name in (model, original)
    )
    assert ours.shapes == theirs.shapes
    for name in ours.shapes:
        np.testing.assert_allclose(ours.peek(name), theirs.peek(name), atol=1e-6)

    target, drafter = cluster.target(model, private=True), cluster.drafter("auto", private=True, target_model=model)
    plain, drafted = cluster.client(target), cluster.client(target, drafter, num_speculative_tokens=2)
    expected, actual = (client.complete("Hi", seed=1, max_tokens=12, ignore_eos=True) for client in (plain, drafted))
    assert actual.token_ids == expected.token_ids
    chosen = load_drafter(with_flags(DraftOptions(), model="auto", target_model=model), Reporter())
    assert chosen.info.method == "mtp"


@pytest.mark.parametrize("layers", [0, 1])
def test_an_mtp_layer_on_the_hub_is_found_without_a_download(hub, tmp_path, layers):  # noqa: F811
    model = write_gguf(TARGET, tmp_path / "model.gguf", edit=with_keys({".nextn_predict_layers": layers}))
    hub.files, hub.ranges = {"m-F32.gguf": Path(model).read_bytes().ljust(1 << 18)}, True
    assert declares_mtp_layers("acme/model:F32", None) == bool(layers)
    assert not list(tmp_path.rglob("blobs/*"))
