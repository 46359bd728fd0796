"""Every family, on both backends, against transformers."""

import numpy as np
import pytest
import torch

from draftwire.engine.backends.cpu.cpu_backend import CpuBackend
from draftwire.engine.backends.torch.torch_backend import TorchBackend
from draftwire.engine.runner import Segment
from draftwire.hidden_states import FINAL_NORM
from draftwire.tree import TokenTree
from tests.support.models import load_runner, make_model, reference_model, start_sequence

LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
TRAINED = {"original_max_position_embeddings": 64}
MODELS = {
    "llama": {"family": "llama"},
    "llama-tied-sharded": {"family": "llama", "tie_word_embeddings": True, "shard_size": "60KB"},
    "llama-biases-mha": {"family": "llama", "attention_bias": True, "mlp_bias": True, "num_key_value_heads": 4},
    "llama3-rope": {"family": "llama", "rope_scaling": {**LLAMA3, **TRAINED}},
    "linear-rope": {"family": "llama", "rope_scaling": {"rope_type": "linear", "factor": 2.0}},
    "mistral-window": {"family": "mistral", "sliding_window": 7},
    "qwen2-window": {"family": "qwen2", "use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1},
    "qwen3-yarn": {"family": "qwen3", "head_dim": 80, "rope_scaling": {"rope_type": "yarn", "factor": 4.0, **TRAINED}},
}
PROMPT = np.random.default_rng(0).integers(0, 256, 45).tolist()


@pytest.fixture(scope="module", params=MODELS)
def model(request, tmp_path_factory):
    folder = make_model(tmp_path_factory.mktemp("model"), **MODELS[request.param])
    return folder, reference_model(folder)


@pytest.fixture(params=[CpuBackend, TorchBackend])
def runner(request, model):
    return load_runner(model[0], request.param(torch.float32))


def reference_logits(model, tokens):
    with torch.no_grad():
        return model[1](torch.tensor([tokens])).logits[0].numpy()


def test_logits_equal_transformers(model, runner):
    (output,) = runner.run([Segment(start_sequence(runner), PROMPT, outputs=len(PROMPT))])
    np.testing.assert_allclose(output.logits, reference_logits(model, PROMPT), atol=2e-4)


def test_tree_nodes_see_only_their_ancestors_and_a_path_can_be_kept(model, runner):
    tree = TokenTree((5, 6, 7, 8, 9), (-1, -1, 0, 1, 3))
    (output,) = runner.run([Segment(start_sequence(runner), PROMPT, tree, outputs=5)])
    for node, path in enumerate([[5], [6], [5, 7], [6, 8], [6, 8, 9]]):
        np.testing.assert_allclose(output.logits[node], reference_logits(model, PROMPT + path)[-1], atol=2e-4)
    runner.commit(0, [1, 3, 4])
    (output,) = runner.run([Segment(0, [10], outputs=1)])
    np.testing.assert_allclose(output.logits[0], reference_logits(model, [*PROMPT, 6, 8, 9, 10])[-1], atol=2e-4)


def test_each_sequence_in_a_pass_gets_its_own_taps(model, runner):
    first = Segment(start_sequence(runner, 0), PROMPT, taps=(0, 1))
    second = Segment(start_sequence(runner, 1), PROMPT[:9], outputs=1, taps=(FINAL_NORM,))
    outputs = runner.run([first, second])
    with torch.no_grad():
        states = model[1](torch.tensor([PROMPT]), output_hidden_states=True).hidden_states
    np.testing.assert_allclose(outputs[0].taps, torch.stack([states[0][0], states[1][0]], 1), atol=2e-4)
    np.testing.assert_allclose(outputs[1].taps[:, 0], states[-1][0, :9], atol=2e-4)


def test_greedy_output_through_the_services_equals_transformers(model, cluster):
    client = cluster.client(cluster.target(model[0], private=True), cluster.drafter(), num_speculative_tokens=3)
    ids = client.complete(PROMPT, temperature=0, max_tokens=24, ignore_eos=True).token_ids
    assert ids == reference_logits(model, PROMPT + ids)[len(PROMPT) - 1 : -1].argmax(-1).tolist()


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
    (output,) = runner.run([Segment(start_sequence(runner), PROMPT, outputs=len(PROMPT))])
    expected = reference_logits((folder, reference_model(folder)), PROMPT)
    assert np.linalg.norm(output.logits - expected) < error * np.linalg.norm(expected)
