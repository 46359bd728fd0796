"""What every runner must do, with transformers as the reference. A device's cases run wherever it is present."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch

from draftwire.engine.runner import Segment
from draftwire.engine.sampling.draws import Draws
from draftwire.hidden_states import FINAL_NORM
from draftwire.sampling import SamplingParams
from draftwire.tree import TokenTree
from tests.support.models import make_model, reference_model
from tests.support.runners import NEURONS, freeze_graphs, load, needs_cuda, needs_native, neuron_flags, static_flags
from tests.support.triton_device import CAN_RUN, DEVICE

LONGEST = 160
TOKENS = np.random.default_rng(1).integers(0, 256, LONGEST).tolist()
MODELS = {
    "llama": {"rope_theta": 500.0},
    "qwen3": {"family": "qwen3", "use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1},
    "gpt2": {"family": "gpt2"},
    "gemma2": {"family": "gemma2", "sliding_window": 9, "attn_logit_softcapping": None},
    "bloom": {"family": "bloom"},
}
CASES = {
    "cpu": ("llama", {"runner": "cpu"}),
    "torch": ("llama", {"runner": "torch", "device": "cpu"}),
    "torch-bfloat16": ("llama", {"runner": "torch", "device": "cpu", "dtype": "bfloat16"}),
    "torch-float16": ("llama", {"runner": "torch", "device": "cpu", "dtype": "float16"}),
    "torch-frozen-graphs": ("qwen3", {"runner": "torch", "device": "cpu"}),
    "torch-static": ("qwen3", {"enforce_eager": True, "neuron_aux_layers": "0,1,2"}),
    "torch-native": ("qwen3", {"device": "neuron", "neuron_aux_layers": "0,1,2"}),
    "transformers-gpt2": ("gpt2", {"device": "cpu"}),
    "transformers-llama": ("llama", {"runner": "transformers", "device": "cpu"}),
    "transformers-window": ("gemma2", {"runner": "transformers", "device": "cpu"}),
    "transformers-alibi": ("bloom", {"device": "cpu"}),
    "cuda-triton": ("qwen3", {"device": DEVICE, "runner": "triton"}),
    "cuda": ("qwen3", {"device": "cuda", "runner": "torch"}),
    "cuda-eager": ("llama", {"device": "cuda", "runner": "torch", "enforce_eager": True, "dtype": "float16"}),
    "cuda-bfloat16": ("llama", {"device": "cuda", "runner": "torch", "dtype": "bfloat16"}),
    "cuda-transformers": ("gpt2", {"device": "cuda"}),
}
CHAINS_ONLY = ("transformers-window", "transformers-alibi")
TOLERANCES = {"float32": 1e-4, "float16": 0.02, "bfloat16": 0.12}  # of the error's norm, as a share of the result's


@dataclass
class Subject:
    name: str
    runner: object
    reference: object
    tolerance: float

    def start(self, sequence=0):
        self.runner.open(sequence)
        assert self.runner.can_reserve(sequence, LONGEST)
        self.runner.reserve(sequence, LONGEST)
        return sequence

    def run(self, *arguments, **options):
        return self.runner.run([Segment(*arguments, **options)])

    def expected(self, tokens):
        with torch.no_grad():
            return self.reference(torch.tensor([tokens]), output_hidden_states=True)

    def check(self, actual, expected):
        actual = torch.as_tensor(actual).float().cpu()
        assert actual.shape == expected.shape
        assert ((actual - expected).norm(dim=-1) <= self.tolerance * expected.norm(dim=-1)).all()

    def check_logits(self, logits, tokens):
        """They are those of the last rows of `tokens`."""
        assert len(logits)
        self.check(logits, self.expected(tokens).logits[0, -len(logits) :])


def needs(name):
    if name == "cuda-triton":
        return [pytest.mark.skipif(not CAN_RUN, reason="there is no CUDA device, and no TRITON_INTERPRET=1")]
    return [needs_cuda] * name.startswith("cuda") + [needs_native] * (name == "torch-native")


@pytest.fixture(scope="module", params=[*(pytest.param(name, marks=needs(name)) for name in CASES), *NEURONS])
def loaded(request, tmp_path_factory):
    name = request.param
    model, flags = CASES.get(name, ("llama", {}))
    # A device's fused kernels take only some head sizes.
    folder = make_model(tmp_path_factory.mktemp("model"), **MODELS[model], hidden_size=64, head_dim=16)
    with pytest.MonkeyPatch.context() as monkeypatch:
        if name == "torch-frozen-graphs":
            freeze_graphs(monkeypatch)
        if name == "torch-static":
            flags = {**flags, **static_flags(monkeypatch)}
        if name.startswith("neuron"):
            cache = tmp_path_factory.mktemp("compiled")
            flags = {**neuron_flags(name, monkeypatch, cache, batch_size=3), "neuron_aux_layers": "0,1,2"}
        model = load(folder, LONGEST, **flags)
    assert name.startswith((model.info.runner, "cuda"))
    may_downcast = name in ("neuron-device", "torch-native")  # Neuron's compiler
    tolerance = TOLERANCES["bfloat16" if may_downcast else model.info.dtype]
    return Subject(name, model.runner, reference_model(folder), tolerance)


@pytest.fixture
def subject(loaded):
    for sequence in range(3):
        loaded.start(sequence)
    yield loaded
    for sequence in range(3):
        loaded.runner.release(sequence)
    assert loaded.runner.free_slots == loaded.runner.total_slots


@pytest.mark.parametrize(("length", "outputs"), [(1, 1), (2, 2), (6, 1), (23, 23), (140, 1)])
def test_logits_of_a_prompt_and_of_the_token_after_it(subject, length, outputs):
    subject.check_logits(subject.run(0, TOKENS[:length], outputs=outputs).logits, TOKENS[:length])
    subject.check_logits(subject.run(0, [7], outputs=1).logits, [*TOKENS[:length], 7])


def test_a_prompt_may_come_in_pieces(subject):
    subject.run(1, TOKENS[:5])
    subject.run(1, TOKENS[5:14])
    subject.check_logits(subject.run(1, TOKENS[14:100], outputs=2).logits, TOKENS[:100])


def test_rejected_tokens_leave_no_trace(subject):
    committed = TOKENS[:115]
    subject.run(0, committed)
    for turn, accepted in enumerate([0, 5, 2, 0, 3, 1]):
        root, *chain = TOKENS[6 * turn : 6 * turn + 6]
        output = subject.run(0, [root], TokenTree.chain(chain), outputs=6)
        subject.check_logits(output.logits, [*committed, root, *chain])
        subject.runner.commit({0: range(accepted)})
        committed = [*committed, root, *chain[:accepted]]
        assert subject.runner.length(0) == len(committed)


def test_a_branch_grows_a_pass_at_a_time_up_to_the_last_position(subject):
    subject.run(2, TOKENS[:-3])
    for node, token in enumerate(TOKENS[-3:]):
        output = subject.run(2, branch=TokenTree((token,), (node - 1,)), outputs=1)
        subject.check_logits(output.logits, TOKENS[: LONGEST - 2 + node])
    assert subject.runner.branch(2) == TokenTree.chain(TOKENS[-3:])
    with pytest.raises(ValueError, match="fit its reservation"):
        subject.run(2, branch=TokenTree((1,), (2,)))


def test_a_tree_is_verified_or_else_declined(subject):
    prompt, tree = TOKENS[:20], TokenTree((5, 6, 7, 8), (-1, -1, 0, 1))
    assert subject.runner.capabilities.trees != subject.name.startswith(CHAINS_ONLY)
    if not subject.runner.capabilities.trees:
        with pytest.raises(ValueError, match="only chains"):
            subject.run(0, prompt, tree, outputs=4)
        return
    first = subject.run(0, prompt, tree, outputs=5).logits
    second = subject.run(0, branch=TokenTree((9, 10), (2, 3)), outputs=2).logits
    for row, path in zip([*first, *second], [[], [5], [6], [5, 7], [6, 8], [5, 7, 9], [6, 8, 10]], strict=True):
        subject.check_logits(row[None], prompt + path)
    subject.runner.commit({0: [1, 3, 5]})
    subject.check_logits(subject.run(0, [11], outputs=1).logits, [*prompt, 6, 8, 10, 11])


def test_rounds_of_random_trees_that_keep_any_path(subject):
    if not subject.runner.capabilities.trees:
        pytest.skip("it verifies only chains")
    random, committed = np.random.default_rng(2), TOKENS[:118]
    subject.run(1, committed)
    for root, nodes in enumerate([5, 5, 11, 5, 2, 5]):
        tree = TokenTree(tuple(range(nodes)), tuple(int(random.integers(-1, node)) for node in range(nodes)))
        output = subject.run(1, [root], tree, outputs=1 + nodes, taps=(FINAL_NORM,))
        path = [nodes - 1]  # each node's token is its number
        while tree.parents[path[0]] >= 0:
            path.insert(0, tree.parents[path[0]])
        expected = subject.expected([*committed, root, *path])
        rows = [0, *(1 + node for node in path)]
        subject.check(output.logits[rows], expected.logits[0, len(committed) :])
        subject.check(output.taps[1][rows, 0], expected.hidden_states[-1][0, len(committed) :])
        subject.runner.commit({1: path})
        committed = [*committed, root, *path]


def test_hidden_states_of_a_prompt_and_of_a_round(subject):
    taps = (0, 1, 2, FINAL_NORM)
    prompt = subject.run(0, TOKENS[:20], TokenTree.chain([1, 2]), outputs=3, taps=taps)
    subject.runner.commit({0: [0, 1]})
    later = subject.run(0, [3], TokenTree.chain([4]), outputs=2, taps=taps)
    base = subject.reference.base_model
    final_norm = base.norm if hasattr(base, "norm") else base.ln_f
    residuals = []
    with final_norm.register_forward_pre_hook(lambda module, inputs: residuals.extend(inputs)):
        *entering, final = subject.expected([*TOKENS[:20], 1, 2, 3, 4]).hidden_states
    subject.check(torch.cat([prompt.taps[0], later.taps[0]]), torch.stack([*entering, *residuals, final], dim=2)[0])
    subject.check(prompt.states, final[0, 19:22])


def test_a_pass_mixes_prompts_rounds_and_idle_sequences(subject):
    a, b, c = TOKENS[:30], TOKENS[40:47], TOKENS[50:130]
    subject.runner.run([Segment(2, a), Segment(1, b)])
    output = subject.runner.run([
        Segment(2, [1], TokenTree.chain([2, 3]), outputs=3),
        Segment(0, c, TokenTree.chain([4]), outputs=2),
        Segment(1, [5], outputs=1, taps=(FINAL_NORM,)),
    ])  # fmt: skip
    for logits, tokens in zip(output.logits.split([3, 2, 1]), [[*a, 1, 2, 3], [*c, 4], [*b, 5]], strict=True):
        subject.check_logits(logits, tokens)
    assert list(output.taps) == [1] and len(output.states) == 6
    subject.runner.commit({2: [0], 0: ()})
    for token in (6, 7):
        subject.run(1, [token])
    first, second = subject.runner.run([Segment(2, [8], outputs=1), Segment(0, [9], outputs=1)]).logits.split(1)
    subject.check_logits(first, [*a, 1, 2, 8])
    subject.check_logits(second, [*c, 9])


def test_one_commit_keeps_another_path_of_each_sequence(subject):
    if not subject.runner.capabilities.trees:
        pytest.skip("it verifies only chains")
    tree, paths = TokenTree((5, 6, 7, 8), (-1, -1, 0, 1)), {0: [1, 3], 1: [0, 2], 2: [1]}
    prompts = {sequence: TOKENS[sequence : 14 + 2 * sequence] for sequence in paths}
    subject.runner.run([Segment(sequence, prompt, tree, outputs=4) for sequence, prompt in prompts.items()])
    subject.runner.commit(paths)
    for sequence, path in paths.items():
        tokens = [*prompts[sequence], *(tree.tokens[node] for node in path), 9]
        subject.check_logits(subject.run(sequence, [9], outputs=1).logits, tokens)


def test_an_output_outlives_later_passes_and_its_sampler_reads_it(subject):
    output = subject.run(0, TOKENS[:4], outputs=2, taps=(FINAL_NORM,))
    subject.run(1, TOKENS[50:54], outputs=2, taps=(FINAL_NORM,))
    final = subject.expected(TOKENS[:4]).hidden_states[-1][0]
    subject.check_logits(output.logits, TOKENS[:4])
    subject.check(output.states, final[2:])
    subject.check(output.taps[0][:, 0], final)
    picks = subject.runner.sampler.sample(output.logits, Draws([1, 0], [SamplingParams(temperature=0)] * 2, [4, 3]))
    assert picks.tokens.tolist() == output.logits.argmax(1).tolist()[::-1]
