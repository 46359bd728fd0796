"""Every family: against transformers on both back ends, and against itself to the bit on the native one."""

import re

import numpy as np
import pytest
import torch

from draftwire.engine.backends.cpu.cpu_backend import CpuBackend
from draftwire.engine.backends.cpu.kernels import _native
from draftwire.engine.backends.torch.torch_backend import TorchBackend
from draftwire.engine.models.decoder import Decoder
from draftwire.engine.models.families import FAMILIES, parse_config
from draftwire.engine.runner import Segment
from draftwire.engine.weights.checkpoint import Checkpoint
from draftwire.engine.weights.hub import ModelFiles
from draftwire.errors import ConfigError
from draftwire.hidden_states import FINAL_NORM
from draftwire.tree import TokenTree
from tests.support.families import MODELS, make_family
from tests.support.models import load_runner, make_model, reference_model, start_sequence

PROMPT = np.random.default_rng(0).integers(0, 256, 45).tolist()


@pytest.fixture(scope="module", params=MODELS)
def model(request, tmp_path_factory):
    folder = make_family(request.param, tmp_path_factory)
    return folder, reference_model(folder)


@pytest.fixture(params=[CpuBackend, TorchBackend])
def runner(request, model):
    return load_runner(model[0], request.param(torch.float32))


def reference_logits(model, tokens):
    with torch.no_grad():
        return model[1](torch.tensor([tokens])).logits[0].numpy()


def assert_same_bits(actual, expected):
    np.testing.assert_array_equal(np.asarray(actual).view(np.uint32), expected.view(np.uint32))


def test_logits_equal_transformers(model, runner):
    output = runner.run([Segment(start_sequence(runner), PROMPT, outputs=len(PROMPT))])
    np.testing.assert_allclose(output.logits, reference_logits(model, PROMPT), atol=3e-4)


def test_tree_nodes_see_only_their_ancestors_and_a_path_can_be_kept(model, runner):
    tree = TokenTree((5, 6, 7, 8, 9), (-1, -1, 0, 1, 3))
    output = runner.run([Segment(start_sequence(runner), PROMPT, tree, outputs=5)])
    dropped, kept = (reference_logits(model, PROMPT + path)[len(PROMPT) :] for path in ([5, 7], [6, 8, 9, 10]))
    np.testing.assert_allclose(output.logits[[0, 2]], dropped, atol=3e-4)
    np.testing.assert_allclose(output.logits[[1, 3, 4]], kept[:3], atol=3e-4)
    runner.commit({0: [1, 3, 4]})
    output = runner.run([Segment(0, [10], outputs=1)])
    np.testing.assert_allclose(output.logits[0], kept[3], atol=3e-4)


def test_each_sequence_in_a_pass_gets_its_own_taps(model, runner):
    first = Segment(start_sequence(runner, 0), PROMPT, taps=(0, 1))
    second = Segment(start_sequence(runner, 1), PROMPT[:19], outputs=1, taps=(FINAL_NORM,))
    taps = runner.run([first, second]).taps
    with torch.no_grad():
        states = model[1](torch.tensor([PROMPT]), output_hidden_states=True).hidden_states
    streams = torch.stack([states[0][0], states[1][0]], 1).unflatten(-1, (-1, states[-1].shape[-1]))
    np.testing.assert_allclose(taps[0], streams.mean(-2), atol=3e-4)  # most models have one
    np.testing.assert_allclose(taps[1][:, 0], states[-1][0, :19], atol=3e-4)


def test_every_family_is_among_these():
    assert {FAMILIES[settings["family"]] for settings in MODELS.values()} == set(FAMILIES.values())


@pytest.mark.parametrize(
    ("dtype", "quantization"),
    [(torch.float32, "none"), (torch.bfloat16, "none"), (torch.float16, "int8"), (torch.bfloat16, "int4")],
)
def test_plain_chain_tree_batch_and_warm_cache_give_the_same_bits(model, dtype, quantization):
    def run(*segments):
        return runner.run(segments).logits.numpy()

    runner = load_runner(model[0], CpuBackend(dtype, quantization))
    tokens, base = [*PROMPT, 6, 8, 9, 10], len(PROMPT)
    start_sequence(runner)
    plain = np.concatenate([run(Segment(0, [token], outputs=1)) for token in tokens])
    assert np.isfinite(plain).all()

    for index, kernels in enumerate(_native.instruction_sets()):
        threads = 1 if index else 3
        runner = load_runner(model[0], CpuBackend(dtype, quantization, threads, kernels))
        for sequence in range(3):
            start_sequence(runner, sequence)
        # A prefill in two parts, beside one of so many rows that an expert has several bands of them.
        first = run(Segment(0, PROMPT[:5], outputs=5), Segment(1, PROMPT[::-1] * 5))
        rest = run(Segment(1, [3]), Segment(0, PROMPT[5:], TokenTree.chain([6, 7, 7]), base - 5 + 3))
        assert_same_bits(np.concatenate([first, rest[:-2]]), plain[: base + 1])

        # The chain is rejected whole. A tree then grows over two passes, as a drafter's does, and a path of it is kept.
        runner.commit({0: ()})
        shallow = run(Segment(0, branch=TokenTree((5, 6, 7, 8), (-1, -1, 0, 1)), outputs=4))
        deep = run(Segment(0, branch=TokenTree((4, 9, 9), (2, 3, 1)), outputs=3))
        runner.commit({0: [1, 3, 5]})
        assert_same_bits(np.concatenate([shallow[[1, 3]], deep[[1]], run(Segment(0, [10], outputs=1))]), plain[base:])

        runner.release(0)
        for length in (base, len(tokens)):
            cached = runner.length(start_sequence(runner, length, 64, tokens[: length - 1]))
            assert cached == (length - 1) // 16 * 16
            assert_same_bits(run(Segment(length, tokens[cached:length], outputs=1)), plain[length - 1 : length])


def test_as_target_and_as_drafter_it_is_native_and_gives_transformers_tokens(model, cluster):
    target, drafter = (
        cluster.target(model[0], private=True),
        cluster.drafter(model[0], private=True, quantization="int8"),
    )
    client = cluster.client(target, drafter, speculative_token_tree="[[0], [1], [0, 0], [1, 0], [0, 0, 0]]")
    assert client.info().model.runner == client.info().drafters[0].model.runner == "cpu"
    result = client.complete(PROMPT, temperature=0, max_tokens=24, ignore_eos=True)
    ids = result.token_ids
    assert ids == reference_logits(model, PROMPT + ids)[len(PROMPT) - 1 : -1].argmax(-1).tolist()
    assert result.finish.acceptance.accepted_tokens > 8


def test_no_tensor_of_the_language_model_may_be_missing(model):
    files = ModelFiles(model[0])
    config, names = parse_config(files.config), Checkpoint(files).shapes
    kinds = {re.sub(r"\d+\.", "", name): name for name in names if not re.search("vis(ion|ual)|projector", name)}
    for name in kinds.values():
        checkpoint = Checkpoint(files)
        checkpoint.skip(name)
        with pytest.raises(ConfigError, match=r"lacks the tensor|does not use"):
            config.tidy(checkpoint)
            Decoder(config, checkpoint, TorchBackend(torch.float32, "meta"))
            checkpoint.finish()


@pytest.mark.parametrize(
    ("dtype", "quantization", "error"),
    [
        (torch.bfloat16, "none", 0.002),
        (torch.float16, "none", 0.002),
        (torch.bfloat16, "int8", 0.05),
        (torch.bfloat16, "int4", 0.6),
    ],
)
def test_narrow_weights_stay_close_to_float32(tmp_path, dtype, quantization, error):
    folder = make_model(tmp_path, dtype=dtype, tie_word_embeddings=True)
    runner = load_runner(folder, CpuBackend(dtype, quantization))
    output = runner.run([Segment(start_sequence(runner), PROMPT, outputs=len(PROMPT))])
    expected = reference_logits((folder, reference_model(folder)), PROMPT)
    assert np.linalg.norm(output.logits.numpy() - expected) < error * np.linalg.norm(expected)
