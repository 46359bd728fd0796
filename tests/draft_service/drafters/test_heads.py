"""Hidden-state drafters: their logits, and their proposals through the three services."""

import logging
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from safetensors.torch import load_file

from draftwire.proposal import Budget
from tests.support.cluster import drafter_load, eventually, is_empty, read_trace
from tests.support.heads import (
    PUBLISHED,
    Formulas,
    read_config,
    read_tensors,
    save_head,
    target_of,
    variant,
)
from tests.support.models import FIXTURES, TARGET, VOCAB
from tests.support.service_calls import Proposing, opening, record_guesses

YARN = {
    "rope_type": "yarn",
    "rope_theta": 5000.0,
    "factor": 32.0,
    "original_max_position_embeddings": 16,
    "beta_fast": 4,
}
SLIDING = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 5}
BIASES = {f"layers.0.self_attn.{p}_proj.bias": [n] for p, n in zip("qkvo", (64, 32, 32, 32), strict=True)}
SECOND_LAYER = {
    **{f"layers.1.self_attn.{p}_proj.weight": [n, 32] for p, n in zip("qkvo", (32, 16, 16, 32), strict=True)},
    **{
        f"layers.1.mlp.{p}_proj.weight": shape
        for p, shape in (("gate", [48, 32]), ("up", [48, 32]), ("down", [32, 48]))
    },
    **{f"layers.1.{name}_layernorm.weight": [32] for name in ("input", "post_attention")},
}
SPECFORGE = {
    "architectures": ["LlamaForCausalLMEagle3"],
    "eagle_config": {"eagle_aux_hidden_state_layer_ids": [0, 3, 7]},
}
EAGLE3_A = {"base": "speculators-eagle3-a", "method": "eagle3", "aux": (2, 4, 5), "norm_before_residual": True}
ORIGINAL3 = {"base": "eagle3-original", "method": "eagle3", "aux": (2, 4, 5)}
PEAGLE = {"base": "speculators-peagle", "method": "peagle", "aux": (2, 4, 5)}
DFLASH = {"base": "speculators-dflash", "method": "dflash", "aux": (2, 4, 6)}
DFLASH2 = {"base": "dflash2-zlab", "method": "dflash2", "aux": (2, 4, 6)}
Z_LAB = {"target_layer_ids": [1, 3, 5], "mask_token_id": 261}

# How to make each head, and what it then means.
HEADS = {
    "eagle": {"base": "eagle1-original", "method": "eagle"},
    "eagle-two-layers": {"base": "eagle1-original", "method": "eagle", "add": SECOND_LAYER},
    "eagle-layernorms": {
        "base": "speculators-eagle",
        "method": "eagle",
        "config": {"layernorms": True},
        "add": {
            f"{name}_layernorm.weight" if "." not in name else f"{name}.weight": [32]
            for name in ("embedding", "pre_lm_head", "transformer.input_layernorm")
        },
    },
    "eagle3": EAGLE3_A,
    "eagle3.1": {"base": "speculators-eagle3-b", "method": "eagle3", "aux": (1, 3, 6), "norm_output": True},
    "eagle3-four-aux-yarn-window-biases": {
        **EAGLE3_A,
        "aux": (0, 2, 7, 8),
        "windows": {0: 5},
        "config": {"eagle_aux_hidden_state_layer_ids": [0, 2, 7, 8]},
        "layer": {"rope_parameters": YARN, "layer_types": ["sliding_attention"], "sliding_window": 5},
        "add": {"fc.weight": [32, 128], **BIASES},
    },
    "eagle3-borrowed-head-idle-window": {**EAGLE3_A, "drop": "lm_head", "layer": {"sliding_window": 3}},
    "specforge-fc-norm": {
        **ORIGINAL3,
        "aux": (1, 4, 8),
        "config": {**SPECFORGE, "fc_norm": True},
        "add": {f"fc_norm.{index}.weight": [32] for index in range(3)},
    },
    "angelslim-tied-forty-layers": {
        **ORIGINAL3,
        "config": {"architectures": ["Eagle3LlamaForCausalLM"], "tie_word_embeddings": True, "num_hidden_layers": 40},
    },
    "flat-ids-from-one": {**ORIGINAL3, "aux": (2, 4, 7), "config": {"eagle_aux_hidden_state_layer_ids": [1, 3, 6]}},
    "nvidia-no-aux": {
        **ORIGINAL3,
        "aux": (),
        "drop": "^fc",
        "config": {"eagle_config": {"use_aux_hidden_state": False}},
    },
    "overridden": {
        **ORIGINAL3,
        "aux": (0, 1, 3),
        "norm_before_residual": True,
        "norm_output": True,
        "flags": {"aux_layers": "0,1,3", "rope_theta": 77.0, "norm_before_residual": True, "norm_output": True},
        "meant_layer": {"rope_theta": 77.0},
    },
    "peagle": PEAGLE,
    "peagle-flat-window": {
        **PEAGLE,
        "flat": True,
        "config": {"ptd_token_id": 261},
        "layer": SLIDING,
        "windows": {0: 5},
        "rename": (r"^layers\.0", "midlayer"),
    },
    "dflash": DFLASH,
    "dflash-window-from-anchor": {
        **DFLASH,
        "layer": SLIDING,
        "windows": {0: 5},
        "config": {"sample_from_anchor": True},
        "sample_from_anchor": True,
    },
    "dflash-flat-window": {
        **DFLASH,
        "flat": True,
        "config": {"block_size": 6, "dflash_config": {"target_layer_ids": [1, 3, 5], "mask_token_id": 261}},
        "layer": SLIDING,
        "windows": {0: 5},
        "non_causal": True,
    },
    "dspark-rnn": {"base": "dspark-rnn", "method": "dspark", "aux": (2, 4, 6), "block": 7},
    "domino-unshifted": {
        "base": "domino-specforge",
        "method": "domino",
        "aux": (2, 4, 6),
        "config": {"dflash_config": {**Z_LAB, "projector_type": "domino"}},
    },
    "dflash2-two-way-window": {**DFLASH2, "non_causal": True},
    "dflash2-causal-scaled": {**DFLASH2, "config": {"is_causal": None, "input_embedding_scale": 2}, "input_scale": 2},
    "mtp": {"base": "speculators-mtp", "method": "mtp"},
    "medusa": {"base": "medusa-original", "method": "medusa"},
    "medusa-borrowed-head": {"base": "medusa-original", "method": "medusa", "drop": r"^\d\.1\.weight"},
    "medusa-vllm": {"base": "medusa-vllm", "method": "medusa"},
    "medusa-shared-uncut-scaled-two-blocks": {
        "base": "medusa-vllm",
        "method": "medusa",
        "drop": "lm_heads|bias",
        "add": {"lm_head.weight": [VOCAB, 32], **{f"blocks.{i}.layers.1.weight": [32, 32] for i in range(3)}},
        "config": {"original_lm_head": True, "logit_scale": 0.5},
        "scale": 0.5,
    },
}
TREE = [[0], [1], [0, 0], [0, 1], [1, 0], [0, 1, 0], [1, 0, 1]]


@pytest.fixture
def guessed(monkeypatch):
    return record_guesses(monkeypatch)


def head_drafter(cluster, name, **flags):
    return cluster.drafter(str(FIXTURES / name), target_model=target_of(name), **flags)


@pytest.mark.parametrize("runner", ["cpu", "torch"])
@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_format_gives_the_upstream_logits_and_tokens(cluster, tmp_path, guessed, name, runner):
    expected = load_file(FIXTURES / name / "expected.safetensors")
    tokens, chain = expected["tokens"].tolist(), expected["draft_tokens"].tolist()
    drafter = head_drafter(cluster, name, private=True, runner=runner)
    client = cluster.client(
        cluster.target(target_of(name)), drafter, num_speculative_tokens=3, trace=str(tmp_path / "trace")
    )
    client.complete(tokens[:-1], temperature=0, max_tokens=8)
    second = read_trace(tmp_path / "trace")[1]
    assert (second["committed"], second["tokens"]) == (16, chain)
    logits = [guessed[tuple(tokens), tuple(chain[:depth])] for depth in range(3)]
    np.testing.assert_allclose(logits, expected["draft_logits"], atol=1e-4, rtol=0)


def draft_with_partial_acceptance(call):
    """Play the target for two sequences: accept a random path of each tree, and send the true states along it."""
    rng, new = random.Random(0), {}
    for sequence, length in ((1, 20), (2, 23)):
        call.open(sequence, opening([rng.randrange(256) for _ in range(length)]))
        new[sequence] = [rng.randrange(256)]
    for index in range(9):
        for sequence, tokens in new.items():
            call.commit(sequence, tokens)
        for sequence, tree in call.ask(dict.fromkeys(new, Budget() if index == 4 else Budget.fixed(TREE))).items():
            assert len(tree) == (0 if index == 4 else len(TREE))
            new[sequence], node = [rng.randrange(256)], rng.randrange(-1, len(tree))
            while node >= 0:
                new[sequence].insert(0, tree.tokens[node])
                node = tree.parents[node]


@pytest.mark.parametrize("runner", ["cpu", "torch"])
@pytest.mark.parametrize("name", HEADS)
def test_logits_after_many_rounds_equal_a_recomputation_with_no_cache(cluster, tmp_path, guessed, name, runner):
    case = HEADS[name]
    folder = variant(tmp_path, **case)
    flags = {"target_model": TARGET, "runner": runner, "max_num_batched_tokens": 8, **case.get("flags", {})}
    with Proposing(cluster.drafter(folder, private=True, **flags)) as call:
        draft_with_partial_acceptance(call)
    formulas = Formulas(folder, **{**case, "layer": case.get("meant_layer", {})})
    assert len(guessed) == 2 * 8 * 5
    for (tokens, path), logits in list(guessed.items())[::3]:
        np.testing.assert_allclose(logits, formulas.logits(list(tokens), path), atol=1e-4, rtol=0)


ONE_OF_EACH = ["eagle1-original", "speculators-eagle3-a", "speculators-peagle", "speculators-dflash", "medusa-vllm"]


@pytest.mark.parametrize(
    "name", [*ONE_OF_EACH, "dspark-rnn", "domino-specforge", "dflash2-zlab", "mtp-qwen3-5", "suffix"]
)
def test_output_is_identical_to_plain(cluster, name):
    drafter = cluster.drafter("suffix") if name == "suffix" else head_drafter(cluster, name)
    requests = [
        {"temperature": 0},
        {"seed": 1, "temperature": 0.8},
        {"seed": 2, "temperature": 9},
        {"seed": 3, "top_k": 2},
    ]

    def outputs(client):
        with ThreadPoolExecutor(4) as pool:
            return list(
                pool.map(lambda options: client.complete("abcabc" * 6, max_tokens=30, **options).token_ids, requests)
            )

    target = cluster.target(target_of(name))
    plain = outputs(cluster.client(target))
    assert outputs(cluster.client(target, drafter)) == plain
    assert outputs(fixed := cluster.client(target, drafter, speculative_token_tree=str(TREE))) == plain
    assert fixed.info().acceptance.accepted_tokens > 0
    eventually(lambda: is_empty(drafter_load(drafter)))


@pytest.mark.parametrize("name", ["speculators-eagle3-a", "speculators-dflash"])
def test_a_cached_prompt_is_reused_by_the_head_or_else_skipped(cluster, tmp_path, guessed, name):
    target, prompt = cluster.target(private=True), list(range(70))

    def proposals(drafter):
        guessed.clear()
        result = cluster.client(target, drafter, num_speculative_tokens=2).complete(prompt, temperature=0, max_tokens=9)
        assert result.finish.acceptance.drafts >= result.finish.acceptance.rounds - 2
        return result.finish.usage.cached_tokens, next(iter(guessed.values()))

    drafter = head_drafter(cluster, name, private=True)
    cold, warm, after_gap = proposals(drafter), proposals(drafter), proposals(head_drafter(cluster, name, private=True))
    assert (cold[0], warm[0], after_gap[0]) == (0, 64, 64)
    np.testing.assert_array_equal(warm[1], cold[1])
    assert not np.array_equal(after_gap[1], cold[1])


@pytest.mark.parametrize("name", ["eagle3-original", "speculators-peagle", "speculators-dflash"])
def test_a_head_goes_on_after_chunks_are_lost(cluster, name):
    def nodes(*spans):
        with Proposing(head_drafter(cluster, name, private=True)) as call:
            call.open(1, opening(range(60)))
            call.commit(1, [60], spans)
            return len(call.ask({1: Budget.chain(2)})[1])

    assert nodes((5, 25), (40, 60)) == 2
    assert nodes((0, 10)) == 0  # the newest state is the one that it cannot do without
    assert nodes((59, 60)) == 2


def test_an_eagle_slot_is_not_reused_when_the_next_token_differs(cluster, guessed):
    target, drafter = (
        cluster.target(enable_prefix_caching=False),
        head_drafter(cluster, "eagle1-original", private=True),
    )
    client, formulas = (
        cluster.client(target, drafter, num_speculative_tokens=1),
        Formulas(FIXTURES / "eagle1-original", "eagle"),
    )
    for prompt in ([1] * 16 + [2] * 9, [1] * 16 + [3] * 9, [4] + [1] * 15 + [3] * 9):
        client.complete(prompt, temperature=0, max_tokens=3)
    assert len(guessed) == 3
    for (tokens, path), logits in guessed.items():
        np.testing.assert_allclose(logits, formulas.logits(list(tokens), path), atol=1e-4)


def test_a_head_drafts_past_its_declared_positions_and_in_another_dtype(cluster, tmp_path):
    source = FIXTURES / "speculators-eagle3-b"
    config = read_config(source)
    config["transformer_layer_config"]["max_position_embeddings"] = 16
    head = save_head(tmp_path, config, {name: tensor.half() for name, tensor in read_tensors(source).items()})
    target, options = cluster.target(dtype="bfloat16"), {"seed": 1, "max_tokens": 60, "ignore_eos": True}
    result = cluster.client(
        target, cluster.drafter(head, private=True, quantization="int8"), num_speculative_tokens=2
    ).complete("Hi", **options)
    assert result.token_ids == cluster.client(target).complete("Hi", **options).token_ids
    assert result.finish.acceptance.drafts >= result.finish.acceptance.rounds - 2


def test_acceptance_near_zero_is_warned_of_once(cluster, caplog):
    with caplog.at_level(logging.WARNING):
        for drafter in (cluster.drafter(private=True), head_drafter(cluster, "eagle3-original", private=True)):
            cluster.client(drafter=drafter, num_speculative_tokens=1).complete(
                "Hi", temperature=0, max_tokens=200, ignore_eos=True
            )
    (warning,) = [message for message in caplog.messages if "near zero" in message]
    assert "eagle3-original" in warning and "--aux-layers" in warning
