"""The draft-model drafter."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from draftwire.proposal import Budget
from tests.support.families import LONGROPE
from tests.support.models import TARGET, VOCAB, copy_model, make_model, reference_model
from tests.support.service_calls import SLOT_BYTES, Proposing, opening

PROMPT = list(b"Hello there")


@pytest.fixture
def call(cluster):
    with Proposing(cluster.drafter(private=True)) as call:
        yield call


def test_a_fixed_tree_holds_the_models_ranked_tokens_round_after_round(call):
    model, shape = reference_model(TARGET), [[0], [1], [0, 0], [1, 2], [1, 2, 0]]
    call.open(1, opening(PROMPT))
    for accepted in ([1, 2, 0], [0], [], [1, 2], [0, 0]):
        paths = {(): []}
        for ranks in map(tuple, shape):
            logits = model(torch.tensor([call.tokens[1] + paths[ranks[:-1]]])).logits[0, -1]
            paths[ranks] = [*paths[ranks[:-1]], int(logits.topk(3).indices[ranks[-1]])]
        tree = call.ask({1: Budget.fixed(shape)})[1]
        assert tree.tokens == tuple(paths[tuple(ranks)][-1] for ranks in shape)
        assert tree.parents == (-1, -1, 0, 1, 3)
        call.commit(1, [*paths[tuple(accepted)], 65])


def test_the_least_chance_ends_a_chain(call):
    call.open(1, opening(PROMPT))
    whole = call.ask({1: Budget.chain(4)})[1]
    call.open(2, opening(PROMPT))
    cut = call.ask({2: Budget(4, 4, min_chance=whole.chances[1] * 1.01)})[2]
    assert len(whole) == 4
    assert cut.tokens == whole.tokens[:1]


def test_a_budget_of_nothing_gets_an_empty_tree_and_a_later_round_catches_up(call):
    call.open(1, opening(PROMPT))
    call.commit(1, [1, 2])
    assert not call.ask({1: Budget(0, 4, 0)})[1]
    call.commit(1, [3])
    call.open(2, opening([*PROMPT, 1, 2, 3]))
    trees = call.ask({1: Budget.chain(4), 2: Budget.chain(4)})
    assert trees[1] == trees[2] and len(trees[1]) == 4


def test_a_sequence_that_is_refused_more_memory_drafts_in_what_it_has_and_harms_nobody(cluster):
    drafter = cluster.drafter(private=True, max_model_len=128, kv_cache_memory_bytes=128 * SLOT_BYTES)
    with Proposing(drafter) as call:
        call.open(1, opening(range(70)))
        call.open(2, opening(range(100, 139)))
        first = call.ask({1: Budget.chain(4), 2: Budget.chain(4)})
        for sequence, tree in first.items():
            call.commit(sequence, tree.tokens[:1] + (65,) * sequence)
        second = call.ask({1: Budget.chain(4), 2: Budget.chain(12)})
    assert not call.errors
    assert [len(tree) for tree in (*first.values(), *second.values())] == [4, 4, 4, 7]


def padded(folder):
    copy_model(TARGET, folder, config={"vocab_size": VOCAB + 128})
    tensors = load_file(Path(TARGET, "model.safetensors"))
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        tensors[name] = torch.cat([tensors[name], torch.zeros(128, 32)])
    save_file(tensors, folder / "model.safetensors")
    return str(folder)


@pytest.mark.parametrize("side", ["target", "drafter"])
def test_either_vocabulary_may_be_padded(cluster, tmp_path, side):
    models = {"target": TARGET, "drafter": TARGET, side: padded(tmp_path)}
    target, drafter = cluster.target(models["target"], private=True), cluster.drafter(models["drafter"], private=True)
    options = {
        "seed": 3,
        "max_tokens": 60,
        "ignore_eos": True,
        "logit_bias": {VOCAB + 5: 3} if side == "target" else {},
    }
    drafted = cluster.client(target, drafter, num_speculative_tokens=4).complete(PROMPT, **options)
    assert drafted.token_ids == cluster.client(target).complete(PROMPT, **options).token_ids
    assert (max(drafted.token_ids) >= VOCAB) == (side == "target")
    assert drafted.finish.acceptance.drafts >= drafted.finish.acceptance.rounds - 2
    assert drafted.finish.acceptance.accepted_tokens > 5


def test_a_drafter_with_a_shorter_context_stops_drafting_and_nothing_else(cluster, tmp_path):
    short = cluster.drafter(copy_model(TARGET, tmp_path, config={"max_position_embeddings": 64}), private=True)
    options = {"seed": 1, "max_tokens": 150, "ignore_eos": True}
    drafted = cluster.client(drafter=short, num_speculative_tokens=4).complete(PROMPT, **options)
    assert drafted.token_ids == cluster.client().complete(PROMPT, **options).token_ids
    assert 35 < drafted.finish.acceptance.accepted_tokens < 64


@pytest.mark.parametrize("prompt_length", [10, 50])
def test_a_long_rope_model_drafts_with_the_factors_that_its_target_has(cluster, tmp_path, prompt_length):
    model = make_model(tmp_path, "phi3", **LONGROPE, original_max_position_embeddings=40)
    target, drafter = cluster.target(model, private=True), cluster.drafter(model, private=True)
    client = cluster.client(target, drafter, num_speculative_tokens=3)
    result = client.complete(list(range(prompt_length)), temperature=0, max_tokens=25, ignore_eos=True)
    assert result.finish.acceptance.accepted_tokens == result.finish.acceptance.draft_tokens > 0
