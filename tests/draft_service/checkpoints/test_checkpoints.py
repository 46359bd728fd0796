"""Reading heads as they are published: what is borrowed, what is refused, and what `inspect` says."""

import json
import logging
import re
import shutil
from pathlib import Path

import pytest
import torch

from draft_service.inspection import inspect
from draft_service.options import TargetChoice
from draftwire.errors import ConfigError
from draftwire.process.options import HeadOptions
from draftwire.process.progress import no_progress
from tests.support.cluster import read_trace
from tests.support.heads import PUBLISHED, read_config, read_tensors, save_head, variant
from tests.support.models import FIXTURES, TARGET, copy_model, make_model
from tests.support.processes import error_line, run, run_forked

EAGLE3 = "speculators-eagle3-a"


def facts(path, target=None):
    return dict(inspect(str(path), None, TargetChoice(target), HeadOptions(), no_progress))


def first_proposal(cluster, tmp_path, head, target=TARGET):
    drafter = cluster.drafter(str(head), private=True, target_model=target)
    client = cluster.client(cluster.target(target), drafter, num_speculative_tokens=3, trace=str(tmp_path / "trace"))
    client.complete("Hello", temperature=0, max_tokens=6)
    tokens = read_trace(tmp_path / "trace")[1]["tokens"]
    assert len(tokens) == 3
    return tokens


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"drop": "hidden_norm"}, "lacks the tensor layers.0.hidden_norm.weight"),
        ({"drop": "d2t"}, "lacks the tensor d2t"),
        ({"base": "eagle1-original", "drop": "^fc"}, "lacks the tensor fc.weight"),
        ({"base": "medusa-vllm", "drop": r"lm_heads\.1"}, "lacks the tensor lm_heads.1.weight"),
        ({"base": "speculators-peagle", "drop": r"layers\.1"}, "lacks the tensor layers.1"),
        ({"add": {"surprise.weight": [2]}}, "does not use: surprise.weight"),
        ({"config": {"speculators_model_type": "xpress"}}, "'xpress' is not supported"),
        ({"base": "dspark-gated", "config": {"markov_head_type": "lstm"}}, "'lstm' is not one of"),
        ({"base": "dspark-rnn", "drop": "markov_w2"}, "lacks the tensor markov_head.markov_w2"),
        (
            {"base": "domino-specforge", "drop": "prefix_gru", "config": {"dflash_config": {"projector_type": "x"}}},
            "'x' is not",
        ),
        ({"base": "dflash2-zlab", "config": {"sliding_window": 4}}, "shorter than the block"),
        ({"base": "speculators-mtp", "layer": {"model_type": "mimo"}}, "'mimo' is not supported"),
        ({"config": {"norm_output": "yes"}}, "norm_output must be true or false"),
        ({"config": {"norm_before_fc": True}}, "lacks the tensor input_norm.weight"),
        ({"config": {"eagle_aux_hidden_state_layer_ids": [1, 2]}}, "joins 3 layers' states"),
        ({"config": {"eagle_aux_hidden_state_layer_ids": [1, 2, 9]}}, "reads layer 9"),
        (
            {"config": {"speculators_config": {"proposal_methods": [{"speculative_tokens": 0}]}}},
            r"methods\[0\].speculative_tokens",
        ),
        ({"layer": {"num_attention_heads": None}}, "transformer_layer_config.num_attention_heads is missing"),
        ({"base": "speculators-dflash", "config": {"mask_token_id": None}}, "mask_token_id is missing"),
        ({"base": "speculators-dflash", "config": {"mask_token_id": 999}}, "outside the vocabulary"),
    ],
)
def test_a_broken_head_is_refused_by_name_by_serve_and_inspect_alike(cluster, tmp_path, changes, cause):
    head = variant(tmp_path, **{"base": EAGLE3, **changes})
    with pytest.raises(ConfigError, match=cause):
        cluster.drafter(head, private=True, target_model=TARGET)
    with pytest.raises(ConfigError, match=cause):
        facts(head, TARGET)


@pytest.mark.parametrize(("name", "file"), [(EAGLE3, "model.safetensors"), ("eagle3-original", "pytorch_model.bin")])
def test_a_truncated_file_is_refused(cluster, tmp_path, name, file):
    weights = Path(copy_model(FIXTURES / name, tmp_path), file)
    weights.write_bytes(weights.read_bytes()[:30_000])
    with pytest.raises(ConfigError, match=f"{file} is truncated"):
        cluster.drafter(str(tmp_path), private=True, target_model=TARGET)


def test_a_pickles_code_never_runs(cluster, tmp_path):
    class Payload:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    torch.save({"fc.weight": Payload()}, Path(copy_model(FIXTURES / "eagle1-original", tmp_path), "pytorch_model.bin"))
    with pytest.raises(ConfigError, match="more than tensors"):
        cluster.drafter(str(tmp_path), private=True, target_model=TARGET)
    assert not (tmp_path / "ran").exists()


def test_vocabulary_maps_that_disagree_are_refused(cluster, tmp_path):
    tensors = read_tensors(FIXTURES / EAGLE3)
    head = save_head(tmp_path, read_config(FIXTURES / EAGLE3), {**tensors, "t2d": tensors["t2d"].roll(1)})
    with pytest.raises(ConfigError, match="d2t and t2d disagree"):
        cluster.drafter(head, private=True)


def test_a_head_of_the_wrong_width_is_refused_by_whoever_sees_it_first(cluster, other_model):
    head = str(FIXTURES / "speculators-eagle3-b")
    with pytest.raises(ConfigError, match=r"width 32, but .* has 48"):
        cluster.drafter(head, private=True, target_model=other_model)
    with pytest.raises(ConfigError, match=r"width 32, but .* has 48"):
        cluster.orchestrator(cluster.target(other_model), cluster.drafter(head))


@pytest.mark.parametrize("family", ["gpt2", "mpt"])
def test_a_target_whose_config_has_older_names_is_measured_too(tmp_path, family):
    with pytest.raises(ConfigError, match=r"width 32, but .* has 48"):
        facts(FIXTURES / "speculators-eagle3-b", make_model(tmp_path, family))


def test_a_head_that_borrows_needs_a_target_and_another_targets_name_only_warns(cluster, tmp_path, caplog):
    with pytest.raises(ConfigError, match="give --target-model"):
        cluster.drafter(str(FIXTURES / "eagle3-original"), private=True)
    head = variant(
        tmp_path / "head", EAGLE3, config={"speculators_config": {"verifier": {"name_or_path": "/their/chat-model"}}}
    )
    with caplog.at_level(logging.WARNING):
        assert first_proposal(cluster, tmp_path, head) == first_proposal(cluster, tmp_path, FIXTURES / EAGLE3)
    assert "was trained for /their/chat-model" in caplog.text


@pytest.mark.parametrize("tied", [False, True])
def test_borrowing_reads_only_the_shards_that_hold_the_parts(cluster, tmp_path, tied):
    target = Path(make_model(tmp_path / "target", hidden_size=32, shard_size="35KB", tie_word_embeddings=tied))
    shards = json.loads((target / "model.safetensors.index.json").read_text())["weight_map"]
    needed = {shards["model.embed_tokens.weight"], shards.get("lm_head.weight")}
    for shard in set(shards.values()) - needed:
        (target / shard).unlink()
    assert len(set(shards.values())) > len(needed)
    drafter = cluster.drafter(str(FIXTURES / "speculators-eagle"), private=True, target_model=str(target))
    assert "serving" in drafter.announcement


def test_the_vllm_wrapper_and_a_whole_medusa_model(cluster, tmp_path):
    eagle, medusa = FIXTURES / "eagle1-original", FIXTURES / "medusa-original"
    backbone = read_tensors(TARGET)
    wrapped = save_head(
        tmp_path / "wrapped",
        {"model_type": "eagle", "model": read_config(eagle)},
        {**read_tensors(eagle), "lm_head.weight": backbone["lm_head.weight"]},
    )
    assert first_proposal(cluster, tmp_path, wrapped) == first_proposal(cluster, tmp_path, eagle)

    heads = {f"medusa_head.{name}": tensor for name, tensor in read_tensors(medusa).items()}
    whole = save_head(copy_model(TARGET, tmp_path / "whole"), read_config(TARGET), backbone | heads)
    assert facts(whole)["target"] == whole
    assert first_proposal(cluster, tmp_path, whole, whole) == first_proposal(cluster, tmp_path, medusa)


def test_the_draft_model_flag_alone_finds_the_target(tmp_path):
    result = run(
        "draftwire",
        "generate",
        "Hi",
        "--max-tokens",
        "6",
        "--draft-model",
        FIXTURES / EAGLE3,
        "--trace",
        tmp_path / "t",
    )
    assert (result.returncode, result.stderr) == (0, "")
    assert read_trace(tmp_path / "t")[0]["committed"] == 6  # in the fixture target's byte tokens


def test_inspect_prints_what_a_head_is(tmp_path):
    lines = run_forked("draftwire-draft", "inspect", FIXTURES / "eagle3-original", "--target-model", TARGET).stdout
    for expected in ("eagle3", "layers [2, 4, 5]", "96 of the target's 262", "borrowed:   embedding\n", "384 bytes"):
        assert expected in lines
    (tmp_path / "config.json").write_text('{"speculators_model_type": ')
    assert "not valid JSON" in error_line(run_forked("draftwire-draft", "inspect", tmp_path))


@pytest.mark.parametrize("name", [*PUBLISHED, "target"])
def test_a_config_alone_shows_the_method_also_with_a_bom_and_crlf(tmp_path, name):
    saved = Path(shutil.copy(FIXTURES / name / "config.json", tmp_path))
    saved.write_bytes(b"\xef\xbb\xbf" + saved.read_bytes().replace(b"\n", b"\r\n"))
    assert facts(saved) == facts(tmp_path)
    assert facts(saved)["method"] == facts(FIXTURES / name)["method"]
    in_name = re.search("dspark|domino|dflash2?|mtp|peagle|eagle3?|medusa", name)
    assert facts(saved)["method"].split()[0] == (in_name[0] if in_name else "draft_model")
    assert "config alone" in facts(saved)["read from"]
    assert name != "medusa-original" or facts(FIXTURES / name)["layers"].startswith("5 heads")
