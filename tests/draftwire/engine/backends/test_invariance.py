"""On the native runner, a row's logits are the same bits however the row came to be computed."""

from functools import cache

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from draftwire.engine.backends.cpu.cpu_backend import CpuBackend
from draftwire.engine.backends.cpu.kernels import _native
from draftwire.engine.runner import Segment
from draftwire.engine.runners.paged import PagedRunner
from draftwire.tree import TokenTree
from tests.support.models import load_network, make_model, start_sequence

FORMATS = [
    (torch.float32, "none"),
    (torch.bfloat16, "none"),
    (torch.float16, "none"),
    (torch.bfloat16, "int8"),
    (torch.float32, "int4"),
    (torch.bfloat16, "int8-a8"),
    (torch.float32, "int4-a8"),
]
tokens = st.integers(0, 261)
formats = st.sampled_from(FORMATS)
threads = st.integers(1, 5)
kernels = st.sampled_from(_native.instruction_sets())


def prompts(longest):
    return st.builds(
        lambda seed, n: np.random.default_rng(seed).integers(0, 262, n).tolist(),
        st.integers(0, 99),
        st.integers(1, longest),
    )


@st.composite
def trees(draw):
    size = draw(st.integers(1, 20))
    parents = [draw(st.integers(-1, node - 1) | st.just(node - 1)) for node in range(size)]
    return TokenTree(tuple(draw(st.lists(tokens, min_size=size, max_size=size))), tuple(parents))


@pytest.fixture(scope="module")
def new_runner(tmp_path_factory):
    """Widths that fill no vector or block evenly, grouped heads with norms, and a window on one of the layers."""
    window = {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}
    folder = make_model(
        tmp_path_factory.mktemp("model"), "qwen3", hidden_size=70, head_dim=20, num_attention_heads=6, **window
    )

    @cache
    def load(dtype, quantization, *arguments):
        weights, _, narrow = quantization.partition("-")
        backend = CpuBackend(dtype, weights, *arguments, activations="int8" if narrow else "int16")
        return load_network(folder, backend), backend

    return lambda format, threads=1, kernels="auto": PagedRunner(*load(*format, threads, kernels), 2048)


def one_by_one(runner, prompt):
    sequence = start_sequence(runner, 99)
    logits = np.concatenate([runner.run([Segment(sequence, [token], outputs=1)]).logits for token in prompt])
    runner.release(sequence)
    return logits


def assert_same_bits(actual, expected):
    assert np.isfinite(expected).all()
    np.testing.assert_array_equal(np.asarray(actual).view(np.uint32), expected.view(np.uint32))


@given(formats, prompts(200), st.sets(st.integers(1, 199), max_size=4), threads, kernels)
def test_prefill_splits_threads_and_instruction_sets(new_runner, format, prompt, cuts, threads, kernels):
    runner = new_runner(format, threads, kernels)
    start_sequence(runner)
    parts = [part.tolist() for part in np.split(np.array(prompt), sorted(cuts)) if len(part)]
    logits = np.concatenate([runner.run([Segment(0, part, outputs=len(part))]).logits for part in parts])
    assert_same_bits(logits, one_by_one(new_runner(format), prompt))


@given(formats, st.lists(prompts(40), min_size=2, max_size=5), threads)
def test_other_sequences_in_the_pass(new_runner, format, batch, threads):
    runner = new_runner(format, threads)
    segments = [Segment(start_sequence(runner, i), prompt, outputs=len(prompt)) for i, prompt in enumerate(batch)]
    logits = runner.run(segments).logits
    assert_same_bits(logits, np.concatenate([one_by_one(new_runner(format), prompt) for prompt in batch]))


@given(formats, prompts(40), trees(), st.data(), threads, kernels)
def test_trees_and_rollback(new_runner, format, prompt, tree, data, threads, kernels):
    runner = new_runner(format, threads, kernels)
    output = runner.run([Segment(start_sequence(runner), prompt, tree, outputs=len(tree))])
    path = [data.draw(st.integers(0, len(tree) - 1))]
    while tree.parents[path[0]] >= 0:
        path.insert(0, tree.parents[path[0]])
    runner.commit({0: path})
    after = runner.run([Segment(0, [7], outputs=1)])
    expected = one_by_one(new_runner(format), [*prompt, *(tree.tokens[node] for node in path), 7])
    assert_same_bits(np.concatenate([output.logits[path], after.logits]), expected[len(prompt) :])


@given(formats, prompts(100), prompts(30))
def test_a_cached_prefix_in_scattered_pages(new_runner, format, shared, rest):
    runner = new_runner(format)
    for slots in range(16, 129, 16):  # two sequences take pages in turn
        for sequence in (0, 1):
            start_sequence(runner, sequence, slots) if slots == 16 else runner.reserve(sequence, slots)
    runner.run([Segment(0, shared), Segment(1, rest)])
    runner.release(0)
    prompt = shared + rest
    cached = runner.length(start_sequence(runner, 2, prefix=prompt[:-1]))
    assert cached >= len(shared) // 16 * 16
    output = runner.run([Segment(2, prompt[cached:], outputs=1)])
    assert_same_bits(output.logits, one_by_one(new_runner(format), prompt)[-1:])
