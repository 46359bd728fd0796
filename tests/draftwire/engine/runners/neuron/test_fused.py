"""An EAGLE head that is compiled into its target."""

import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest
import torch
from safetensors.torch import save_file

from draftwire.client import Client
from draftwire.engine.runner import Segment
from draftwire.errors import ConfigError
from tests.support import heads
from tests.support.cluster import ANY_PORT, read_trace
from tests.support.heads import Formulas, read_config, read_tensors, save_head, variant
from tests.support.models import FIXTURES, TARGET, make_model, reference_model, start_sequence
from tests.support.neuron_stand_in import NeuronLlamaForCausalLM
from tests.support.runners import load

REQUESTS = [
    {"temperature": 0},
    {"temperature": 0.7, "top_p": 0.9, "logprobs": 1},
    {"temperature": 0, "repetition_penalty": 1.5, "presence_penalty": 1},
    {"json_schema": '{"type": "array", "items": {"type": "boolean"}}'},
]
BIASES = {f"layers.0.self_attn.{name}_proj.bias": (size,) for name, size in {"q": 32, "k": 16, "v": 16}.items()}
HEADS = {
    "eagle": {"base": "eagle1-original"},
    "speculators": {"base": "speculators-eagle"},
    "biases-and-input-norm": {"base": "eagle1-original", "add": {**BIASES, "layers.0.input_layernorm.weight": (32,)}},
    "eagle3": {"base": "eagle3-original"},
    "eagle3-speculators": {"base": "speculators-eagle3-a", "config": {"norm_before_residual": False}},
}


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """A target whose next token depends mostly on its last, and a head without lm_head that often guesses it."""

    def weakened(tensors):
        return {
            name: value / 16 if "o_proj" in name or "down_proj" in name else value for name, value in tensors.items()
        }

    folder, sizes = tmp_path_factory.mktemp("pair"), {"hidden_size": 32, "head_dim": 8}
    target = make_model(folder / "target", **sizes)
    tensors = weakened(read_tensors(target))
    tensors["model.norm.weight"] = torch.full((32,), 3.0)
    save_file(tensors, Path(target, "model.safetensors"), {"format": "pt"})
    head = weakened(read_tensors(FIXTURES / "eagle1-original"))
    del head["embed_tokens.weight"], head["fc.bias"]
    head["fc.weight"] = 8 * torch.eye(32, 64) + 0.01 * head["fc.weight"]
    return target, save_head(folder / "head", read_config(FIXTURES / "eagle1-original"), head)


def check_requests(cluster, pair, **flags):
    target, head = pair
    fused = cluster.target(target, fused_draft_model=head, max_speculative_tokens=3, **flags)
    orchestrator = cluster.orchestrator(fused, http=ANY_PORT)
    ours, plain = Client(orchestrator.address), cluster.client(cluster.target(target))
    greedy = reference_model(target).generate(torch.tensor([[7]]), max_new_tokens=14, do_sample=False)[0, 1:].tolist()
    requests = [*REQUESTS, {"temperature": 0, "stop_token_ids": [greedy[2]]}, {"prompt_logprobs": 0}]

    def complete(client):
        def one(index):
            return client.complete(list(range(7, 8 + index)), seed=index, max_tokens=14, **requests[index])

        with ThreadPoolExecutor() as pool:
            return list(pool.map(one, range(len(requests))))

    results = complete(ours)
    assert [each.token_ids for each in results] == [each.token_ids for each in complete(plain)]
    assert results[0].token_ids == greedy
    accepted = [each.finish.acceptance.accepted_tokens for each in results]
    assert accepted[0] and accepted[1]
    metrics = httpx.get(f"{orchestrator.url}/metrics", timeout=60).text
    assert re.search(rf"spec_decode_num_accepted_tokens_total\S* {sum(accepted)}\.0\n", metrics)
    assert not ours.info().resting
    return fused, results[0]


def test_every_kind_of_request_gets_plain_decodings_tokens_without_a_draft_service(cluster, neuron, pair, tmp_path):
    fused, greedy = check_requests(cluster, pair, **neuron(batch_size=2))

    # The orchestrator is told the head's chain, though it proposed nothing.
    cluster.client(fused, trace=str(tmp_path / "trace")).complete([7], temperature=0, max_tokens=14)
    prefill, first_round, *_ = read_trace(tmp_path / "trace")
    assert not prefill["tokens"] and first_round["parents"] == [-1, 0, 1]
    accepted = [first_round["tokens"][node] for node in first_round["accepted"]]
    assert accepted == greedy.token_ids[1 : 1 + len(accepted)]

    with pytest.raises(ConfigError, match="the target has a fused head"):
        cluster.orchestrator(fused, cluster.scripted(lambda tokens, budget: []), num_speculative_tokens=2)


def test_on_two_cores_with_fused_qkv(cluster, real_sdk, pair):
    check_requests(cluster, pair, **real_sdk(fused_qkv=True), tensor_parallel_size=2, private=True, max_model_len=128)


def test_a_sequence_runs_to_the_last_position(cluster, neuron, pair):
    target, head = pair
    fused = cluster.target(target, fused_draft_model=head, **{**neuron(), "max_model_len": 122})
    clients = cluster.client(fused), cluster.client(cluster.target(target))
    options = {"seed": 1, "temperature": 0.5, "max_tokens": 12, "ignore_eos": True}
    ours, expected = (each.complete(list(range(110)), **options) for each in clients)
    assert ours.token_ids == expected.token_ids


def check_rounds(target, head, method, tokens, **flags):
    """The host keeps more or less than the device accepted, and goes on with a token of its own."""
    formulas = Formulas(head, method, aux=(2, 4, 5) if method == "eagle3" else ())
    runner = load(target, head=head, nodes=3, longest=200, **flags).runner
    runner.run([Segment(start_sequence(runner, 0, 200), tokens, outputs=1, room=3)])
    for token, kept in enumerate([0, 3, 1, 2, 0], 40):
        output = runner.run([Segment(0, [token], outputs=1, room=3)])
        tokens, chain = [*tokens, token], list(output.drafted[0].tokens)
        assert chain == [int(formulas.logits(tokens, chain[:depth]).argmax()) for depth in range(3)]
        expected = heads.target()(torch.tensor([tokens + chain])).logits[0, -4:]
        assert output.logits.numpy() == pytest.approx(expected.numpy(), abs=2e-3)
        runner.commit({0: range(kept)})
        tokens += chain[:kept]


@pytest.mark.parametrize(("name", "prompt"), [*zip(HEADS, [120, 1, 9, 120, 1], strict=True)])
def test_a_head_drafts_by_its_formulas_wherever_the_host_stops(real_sdk, tmp_path, name, prompt):
    head = variant(tmp_path / "head", **HEADS[name])
    method = "eagle3" if name.startswith("eagle3") else "eagle"
    check_rounds(TARGET, head, method, list(range(prompt)), **real_sdk(fused_qkv=prompt > 1))


def test_eagle3_on_two_cores(real_sdk):
    head = str(FIXTURES / "eagle3-original")
    check_rounds(TARGET, head, "eagle3", [1, 2, 3], **real_sdk(fused_qkv=True), tensor_parallel_size=2)


def test_a_vocabulary_that_the_cores_do_not_divide(real_sdk, tmp_path):
    target = make_model(tmp_path / "target", hidden_size=32, head_dim=8, vocab_size=263)
    head = variant(tmp_path / "head", "eagle1-original", drop="embed_tokens", config={"vocab_size": 263})
    check_a_round(target, head, 2e-3, **real_sdk(), tensor_parallel_size=2)


def test_bfloat16_with_a_head_that_is_stored_in_float32(real_sdk):
    check_a_round(TARGET, str(FIXTURES / "eagle1-original"), 0.12, **real_sdk(), dtype="bfloat16")


def check_a_round(target, head, tolerance, **flags):
    runner = load(target, head=head, nodes=3, **flags).runner
    runner.run([Segment(start_sequence(runner, 0, 128), [1, 2, 3], outputs=1)])
    output = runner.run([Segment(0, [4], outputs=1, room=3)])
    with torch.no_grad():
        expected = reference_model(target)(torch.tensor([[1, 2, 3, 4, *output.drafted[0].tokens]])).logits[0, 3:]
    assert (output.logits - expected).norm() < tolerance * expected.norm()


@pytest.mark.parametrize("family", ["qwen2", "qwen3"])
def test_a_tied_target_of_another_family(real_sdk, monkeypatch, tmp_path, family):
    target = make_model(tmp_path / "target", family, hidden_size=32, head_dim=8, tie_word_embeddings=True)
    reference = reference_model(target).requires_grad_(False)
    monkeypatch.setattr(heads, "target", lambda: reference)
    check_rounds(target, str(FIXTURES / "speculators-eagle"), "eagle", [1, 2, 3], **real_sdk())


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"base": "medusa-vllm"}, "neither an EAGLE nor an EAGLE-3 head"),
        ({"base": "speculators-dflash"}, "neither an EAGLE nor an EAGLE-3 head"),
        ({"base": "speculators-peagle"}, "neither an EAGLE nor an EAGLE-3 head"),
        ({"base": "speculators-eagle3-a"}, "it has norm_before_residual"),
        ({"base": "eagle3-original", "config": {"eagle_aux_hidden_state_layer_ids": [0, 3, 6]}}, r"reads \[2, 4, 5\]"),
        ({"base": "eagle1-original", "config": {"vocab_size": 300}}, "the target's are 32 and 262"),
        ({"base": "eagle1-original", "config": {"rope_scaling": {"type": "linear", "factor": 2}}}, "'linear' is not"),
        ({"base": "eagle1-original", "add": {"layers.0.self_attn.q_norm.weight": (8,)}}, "no place for .*q_norm"),
    ],
)
def test_a_head_that_cannot_be_fused_is_refused_with_the_reason(stand_in, tmp_path, changes, reason):
    with pytest.raises(ConfigError, match=f"cannot fuse .*{reason}.*--draft-model"):
        load(TARGET, head=variant(tmp_path / "head", **changes), **stand_in)
    assert not NeuronLlamaForCausalLM.compiled


def test_a_head_that_lacks_a_tensor_is_refused(stand_in, tmp_path):
    with pytest.raises(ConfigError, match=r"lacks the tensor layers\.0\.mlp\.up_proj"):
        load(TARGET, head=variant(tmp_path / "head", "eagle1-original", drop="up_proj"), **stand_in)


def test_only_a_neuron_target_takes_one():
    with pytest.raises(ConfigError, match="--fused-draft-model needs --device neuron; on cpu"):
        load(TARGET, head=str(FIXTURES / "eagle1-original"), device="cpu")
