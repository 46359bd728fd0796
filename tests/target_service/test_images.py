from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from draft_service.drafters.base.head_drafter import HeadSequence
from draft_service.drafters.draft_model import ModelDrafter
from draftwire.client import Chat, Completion, Image
from draftwire.errors import ContextLengthError, InvalidRequestError
from target_service import images
from tests.support.cluster import eventually, is_empty, target_load
from tests.support.heads import read_config, variant
from tests.support.models import TARGET, copy_model, reference_model
from tests.support.towers import MODELS, make_vision_model, picture, reference_inputs, saved

PICTURES = [picture(1), picture(2, 14, 50)]
FIRST, SECOND = (Image(saved(each)) for each in PICTURES)
SEEDED = {"seed": 3, "max_tokens": 20, "ignore_eos": True, "logprobs": 1}


def asking(*parts):
    return Chat([{"role": "user", "content": list(parts)}])


BOTH = asking("Tell this one", FIRST, "from", SECOND, "briefly.")


def bits(completion):
    return [(each.chosen.token_id, each.chosen.logprob) for each in completion.logprobs]


@pytest.fixture
def decoded(monkeypatch):
    """The files that any target decodes."""
    files, prepare = [], images.prepare
    monkeypatch.setattr("target_service.target.prepare", lambda tower, data: files.append(data) or prepare(tower, data))
    return files


@pytest.mark.parametrize(
    ("name", "runner"),
    [*((name, "cpu") for name in MODELS), ("gemma3", "torch"), ("gemma4", "torch"), ("qwen3_5", "torch")],
)
def test_every_tower_gives_transformers_tokens_and_their_probabilities(
    cluster, vision_model, monkeypatch, name, runner
):
    monkeypatch.setattr("draftwire.engine.models.towers.encoder._SLICE_ROWS", 50)
    client = cluster.client(cluster.target(vision_model(name), **{"runner": runner} if runner != "cpu" else {}))
    result = client.complete(
        BOTH,
        temperature=0,
        max_tokens=6,
        ignore_eos=True,
        logprobs=0,
        echo=True,
        logit_bias={258: -100, 262: -100},
        cache_salt="reference",
    )
    inputs = reference_inputs(name, result.prompt_token_ids + result.token_ids[:-1], PICTURES)
    with torch.no_grad():
        expected = reference_model(vision_model(name))(**inputs).logits[0, -6:].log_softmax(-1)
    expected[:, [258, 262]] = -torch.inf
    assert result.token_ids == expected.argmax(-1).tolist()
    np.testing.assert_allclose([logprob for _, logprob in bits(result)], expected.amax(-1), atol=2e-4)


@pytest.mark.parametrize("name", ["idefics3", "gemma3", "qwen3_5"])
def test_the_bits_are_the_same_with_any_drafter_under_load_and_from_a_warm_cache(cluster, vision_model, name):
    target = cluster.target(vision_model(name))
    plain = cluster.client(target)
    alone = plain.complete(BOTH, **SEEDED, cache_salt="alone")
    warm = plain.complete(BOTH, **SEEDED, cache_salt="alone")
    assert bits(warm) == bits(alone) and warm.finish.usage.cached_tokens > alone.finish.usage.cached_tokens == 0

    drafted = cluster.client(
        target, cluster.drafter(vision_model(name)), speculative_token_tree="[[0],[1],[0,0]]", draft_timeout=300
    )
    chats = [BOTH, asking(SECOND, "What?"), "Some text", BOTH]
    with ThreadPoolExecutor(len(chats)) as threads:
        first, *_, last = threads.map(lambda chat: drafted.complete(chat, **SEEDED, cache_salt="busy"), chats)
    assert bits(first) == bits(last) == bits(alone) and first.finish.acceptance.draft_tokens


def test_a_draft_model_reads_the_text_around_the_images(cluster, vision_model, monkeypatch):
    read, open = [], ModelDrafter.open
    monkeypatch.setattr(ModelDrafter, "open", lambda *arguments: read.append(open(*arguments)) or read[-1])
    model = vision_model("idefics3")
    client = cluster.client(cluster.target(model), cluster.drafter(model), num_speculative_tokens=2, draft_timeout=300)
    client.complete(asking("Is", FIRST, "blue?"), **SEEDED)
    fence, first_tile = 263, 265
    assert read[0].own[:15] == [*b"user:Is", fence, first_tile, fence, *b"blue?"]


def test_a_head_gets_the_states_of_an_images_positions(cluster, tmp_path, monkeypatch):
    width = read_config(TARGET)["hidden_size"]
    model = make_vision_model("idefics3", tmp_path / "target", hidden_size=width)
    head = variant(tmp_path / "head", "eagle1-original", {"vocab_size": 280}, drop="embed_tokens")
    positions, receive = set(), HeadSequence.receive

    def noting(sequence, states):
        positions.update(range(states.start, states.end))
        receive(sequence, states)

    monkeypatch.setattr(HeadSequence, "receive", noting)
    monkeypatch.setattr("orchestrator.rounds.prompt_states._GRACE_SECONDS", 300)
    target, drafter = cluster.target(model, private=True), cluster.drafter(head, private=True, target_model=model)
    client = cluster.client(target, drafter, num_speculative_tokens=2, draft_timeout=300)
    drafted = client.complete(asking(FIRST), **SEEDED)
    assert bits(drafted) == bits(cluster.client(target).complete(asking(FIRST), **SEEDED, cache_salt="plain"))
    assert drafted.finish.acceptance.draft_tokens and positions >= set(range(drafted.finish.usage.prompt_tokens))


@pytest.mark.parametrize("name", ["gemma3", "qwen3_5"])
def test_the_bits_do_not_depend_on_where_a_prompt_is_cut(cluster, vision_model, name):
    whole = cluster.client(cluster.target(vision_model(name))).complete(BOTH, **SEEDED)
    cutting = cluster.client(
        cluster.target(vision_model(name), private=True, max_num_batched_tokens=7, enable_prefix_caching=False)
    )
    assert (
        bits(cutting.complete(BOTH, **SEEDED))
        == bits(cutting.complete(BOTH, **SEEDED, prompt_logprobs=0))
        == bits(whole)
    )


@pytest.mark.parametrize("name", ["idefics3", "gemma3", "qwen3_5"])
def test_a_second_turn_encodes_only_its_new_image(cluster, vision_model, decoded, name):
    client = cluster.client(cluster.target(vision_model(name)))
    first = asking("What is in", FIRST)
    second = Chat([*first.messages, {"role": "assistant", "content": "Blocks."}, *asking(SECOND).messages])
    client.complete(first, **SEEDED, cache_salt="turns")
    warm = client.complete(second, **SEEDED, cache_salt="turns")
    assert decoded == [FIRST.data, SECOND.data] and warm.finish.usage.cached_tokens
    assert bits(warm) == bits(client.complete(second, **SEEDED, cache_salt="another's"))
    assert decoded == 2 * [FIRST.data, SECOND.data]


def test_two_images_of_one_size_share_only_the_pages_before_them(cluster, vision_model):
    client = cluster.client(cluster.target(vision_model("idefics3")))
    one, other = (asking("Some words to fill a page.", Image(saved(picture(seed)))) for seed in (5, 6))
    first, second = (client.complete(chat, **SEEDED, cache_salt="pages") for chat in (one, other))
    assert second.finish.usage.cached_tokens == 32
    assert bits(first) != bits(second) == bits(client.complete(other, **SEEDED, cache_salt="cold"))


def test_a_stream_with_images_goes_on_alike_on_another_target(cluster, vision_model, gate):
    lasting, lost = cluster.target(vision_model("gemma3")), cluster.target(vision_model("gemma3"), private=True)
    eventually(lambda: is_empty(target_load(lasting)))
    client = cluster.client([lost, lasting], **gate.flags)
    with ThreadPoolExecutor(1) as thread:
        moved = thread.submit(client.complete, BOTH, **SEEDED, cache_salt="moved")
        gate.wait()
        lost.stop()
        gate.opened.set()
        assert bits(moved.result()) == bits(cluster.client(lasting).complete(BOTH, **SEEDED))
    assert client.info().target_failovers == 1


def test_running_streams_get_passes_while_an_image_is_encoded(cluster, vision_model, monkeypatch):
    target = cluster.target(vision_model("idefics3"))
    client, other = cluster.client(target), []

    def until_another_has_finished(tower, tiles):
        other.append(threads.submit(client.complete, "Hi", **SEEDED))
        while not other[0].done():
            yield 1
        return (yield from encode(tower, tiles))

    encode = images.Tower.encode
    monkeypatch.setattr(images.Tower, "encode", until_another_has_finished)
    with ThreadPoolExecutor(1) as threads:
        assert len(client.complete(asking(FIRST), **SEEDED, cache_salt="slow").token_ids) == 20
    assert len(other[0].result().token_ids) == 20


def test_a_damaged_image_fails_only_its_own_request(cluster, vision_model, gate):
    target = cluster.target(vision_model("idefics3"))
    client = cluster.client(target, **gate.flags)
    running = client.generate(asking(FIRST), **SEEDED)
    chunks = [next(running)]
    with pytest.raises(InvalidRequestError, match="an image is damaged"):
        client.complete(asking(Image(saved(picture(1), "JPEG")[:-20])), **SEEDED)
    gate.opened.set()
    assert bits(Completion.join([*chunks, *running])) == bits(cluster.client(target).complete(asking(FIRST), **SEEDED))
    eventually(lambda: is_empty(target_load(target)))


def test_what_a_model_cannot_take_is_refused_by_name(cluster, vision_model):
    client = cluster.client(cluster.target(vision_model("qwen3_5")))
    with pytest.raises(InvalidRequestError, match=r"an image of 300 by 1 pixels: .*aspect ratio"):
        client.complete(asking(Image(saved(picture(1, 300, 1)))))
    with pytest.raises(ContextLengthError, match="the images alone take"):
        client.complete(asking(*[FIRST] * 20))
    with pytest.raises(InvalidRequestError, match="257 images; the limit is 256"):
        client.complete(asking(*[FIRST] * 257))
    with pytest.raises(InvalidRequestError, match="only a user's message or a tool's result"):
        client.complete(Chat([{"role": "system", "content": [FIRST]}]))


def test_without_its_tower_a_model_serves_text_and_refuses_images(cluster, vision_model, tmp_path, caplog):
    whole = vision_model("idefics3")
    expected = bits(cluster.client(cluster.target(whole)).complete("Hi", **SEEDED))
    copy_model(whole, tmp_path)
    (tmp_path / "preprocessor_config.json").unlink()
    for target in (
        cluster.target(whole, private=True, language_model_only=True),
        cluster.target(str(tmp_path), private=True),
        cluster.target(TARGET),
    ):
        client = cluster.client(target)
        assert target is cluster.target(TARGET) or bits(client.complete("Hi", **SEEDED)) == expected
        with pytest.raises(InvalidRequestError, match="served without images"):
            client.complete(asking(FIRST))
    assert "has no preprocessor_config.json" in caplog.text


def test_a_flag_changes_how_pictures_are_resized(cluster, vision_model):
    target = cluster.target(vision_model("qwen3_5"), private=True, mm_processor_kwargs='{"max_pixels": 100}')
    prompt = cluster.client(target).complete(asking(FIRST), max_tokens=1, echo=True).prompt_token_ids
    assert prompt.count(262) == 3
