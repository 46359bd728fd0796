"""A draft model whose tokenizer is not the target's."""

import json
import logging
from pathlib import Path

import grpc
import numpy as np
import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from draft_service.inspection import inspect
from draft_service.mapping.servicer import MappingServicer
from draft_service.mapping.vocabulary_map import VocabularyMap
from draft_service.options import TargetChoice
from draftwire.errors import ConfigError
from draftwire.process.options import HeadOptions
from draftwire.process.progress import no_progress
from draftwire.spelling import Overlap, Spelling
from draftwire.v1 import mapping_pb2, mapping_pb2_grpc
from tests.support.cluster import drafter_load, eventually, is_empty
from tests.support.heads import read_config, read_tensors, save_head
from tests.support.models import TARGET, copy_model

REQUEST = {"seed": 3, "temperature": 1.5, "max_tokens": 25, "ignore_eos": True}


def tokenizer_model():
    return json.loads(Path(TARGET, "tokenizer.json").read_text())["model"]


@pytest.fixture(scope="module")
def renumbered(tmp_path_factory):
    """The target itself, with the ids of its bytes in reverse."""
    model, tensors = tokenizer_model(), read_tensors(TARGET)
    model["vocab"] = {piece: 255 - token if token < 256 else token for piece, token in model["vocab"].items()}
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        tensors[name] = torch.cat([tensors[name][:256].flip(0), tensors[name][256:]])
    folder = copy_model(TARGET, tmp_path_factory.mktemp("renumbered"), tokenizer={"model": model})
    return save_head(folder, read_config(TARGET), tensors)


@pytest.mark.parametrize("told", [None, TARGET], ids=["by the orchestrator", "by its flag"])
def test_the_noise_is_the_targets_so_the_same_model_is_always_right(cluster, renumbered, caplog, told):
    with caplog.at_level(logging.WARNING):
        drafter = cluster.drafter(renumbered, private=True, target_model=told)
        client = cluster.client(drafter=drafter, num_speculative_tokens=3)
    assert caplog.text.count("being mapped: 262 of the target's 262 tokens (100%)") == 1
    same_tokenizer = cluster.client(cluster.target(renumbered), drafter, num_speculative_tokens=3)
    result, beside = (each.complete("Hello", **REQUEST) for each in (client, same_tokenizer))
    assert result.token_ids == cluster.client().complete("Hello", **REQUEST).token_ids
    for acceptance in (result.finish.acceptance, beside.finish.acceptance):
        assert acceptance.accepted_tokens == acceptance.draft_tokens > 15


def test_tokens_that_split_or_do_not_map_cost_only_speed(cluster, tmp_path):
    model = tokenizer_model()
    pieces = {token: piece for piece, token in model["vocab"].items()}
    # The target's upper bytes become runs of three letters, and the drafter loses its digits.
    longer = {pieces[n % 26 + 97] + pieces[n // 26 + 97] + "x" if 128 <= n < 256 else pieces[n]: n for n in pieces}
    fewer = {f"no{piece}" if piece.isdigit() else piece: token for piece, token in model["vocab"].items()}
    target, small = (
        copy_model(TARGET, tmp_path / name, tokenizer={"model": {**model, "vocab": vocab}})
        for name, vocab in (("target", longer), ("drafter", fewer))
    )
    target, drafter = cluster.target(target, private=True), cluster.drafter(small, private=True, max_model_len=48)
    request = {**REQUEST, "max_tokens": 40}  # which outgrows the drafter's context
    plain = cluster.client(target).complete([49, 200, 261, 50], **request).token_ids
    for flags in ({}, {"speculative_token_tree": "[[0],[1],[2],[0,0],[1,0],[0,0,0]]"}):
        result = cluster.client(target, drafter, **flags).complete([49, 200, 261, 50], **request)
        assert result.token_ids == plain
    assert result.finish.acceptance.draft_tokens > 30
    eventually(lambda: is_empty(drafter_load(drafter)))


def test_a_map_between_sentence_pieces_and_bytes():
    pieces = ["<s>", "<0x0A>", "▁", "a", "b", "<", "s", ">", "▁a", "▁ab"]
    own = Tokenizer(models.BPE({piece: n for n, piece in enumerate(pieces)}, [("▁", "a"), ("▁a", "b")]))
    own.pre_tokenizer, own.decoder = pre_tokenizers.Metaspace(prepend_scheme="never"), decoders.Metaspace()
    own.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    own.add_special_tokens(["<s>"])
    target = Spelling((b" a", b"b", b"\n", b"bb", b"\xff", b"<s>", b"<", b"s>", b""), frozenset({5}))
    mapping = VocabularyMap(own.to_str(), len(pieces), target)

    assert mapping.overlap == Overlap(5, 8)
    assert [mapping.to_own(token) for token in (0, 2, 3, 5)] == [(8,), (1,), (4, 4), (0,)]
    assert all(len(mapping.to_own(token)) == 1 for token in (4, 8, 99))
    assert mapping.prompt_to_own([0, 1, 6, 7]) == [0, 9, 5, 6, 7]  # joined, and the special token's name is text
    chances = np.exp(mapping.to_target(np.log(np.arange(1, 11, dtype=np.float32))))
    np.testing.assert_allclose(chances, [9 + 10, 5, 2, 0, 0, 1, 6, 0, 0], rtol=1e-5)


def test_one_draft_model_is_mapped_for_each_model_that_needs_it(cluster, renumbered):
    targets = [cluster.target(), cluster.target(renumbered)]
    shared, own = cluster.drafter(private=True), cluster.drafter(renumbered, private=True)
    client = cluster.client(targets, shared, num_speculative_tokens=2)
    for name, target in zip((TARGET, renumbered), targets, strict=True):
        options = {"temperature": 0, "max_tokens": 20, "ignore_eos": True}
        drafted = client.complete("Hello", model=name, **options)
        assert drafted.token_ids == cluster.client(target).complete("Hello", **options).token_ids
        assert drafted.finish.acceptance.accepted_tokens

    client = cluster.client(targets, [shared, own])
    expected = {TARGET: [shared.address], renumbered: [own.address]}
    eventually(lambda: {m.model.name: [d.address for d in m.drafters] for m in client.info().models} == expected)


def test_inspect_says_that_it_is_mapped(renumbered):
    facts = dict(inspect(renumbered, None, TargetChoice(TARGET), HeadOptions(), no_progress))
    assert "mapped: 262 of" in facts["tokenizer"] and "can draft" in facts["verdict"]


def test_a_service_that_cannot_map_is_refused(cluster, renumbered, monkeypatch):
    monkeypatch.setattr(MappingServicer, "add_to", lambda self, server: None)
    with pytest.raises(ConfigError, match="different tokenizers, and the drafter cannot map"):
        cluster.orchestrator(drafter=cluster.drafter(renumbered, private=True))


@pytest.mark.parametrize(
    ("model", "fields", "cause"),
    [
        (TARGET, {"tokens": [b"a"]}, "no tokenizer_fingerprint"),
        (TARGET, {"tokenizer_fingerprint": "f", "tokens": [b"a"], "special_ids": [1]}, "outside the vocabulary"),
        ("suffix", {"tokenizer_fingerprint": "f"}, "only a draft model"),
    ],
)
def test_a_bad_vocabulary_is_refused(cluster, model, fields, cause):
    with grpc.insecure_channel(cluster.drafter(model).address) as channel, pytest.raises(grpc.RpcError, match=cause):
        mapping_pb2_grpc.MappingStub(channel).MapVocabulary(mapping_pb2.MapVocabularyRequest(**fields))
