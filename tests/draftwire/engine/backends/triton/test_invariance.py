"""A row's logits are the same bits however the row came to be computed."""

import importlib.util
import inspect
from unittest import mock

import numpy as np
import pytest
import torch

from draftwire.engine.backends.triton import placement, tables, triton_ops
from draftwire.engine.backends.triton.kernels import attention
from draftwire.engine.backends.triton.tiles import INTERPRETER, TILES
from draftwire.engine.models.layers.cache.plan import PAGE
from draftwire.engine.runner import Segment
from draftwire.tree import TokenTree
from tests.support.families import make_family
from tests.support.models import make_model, reference_model, start_sequence
from tests.support.triton_device import DEVICE, same_bits
from tests.support.triton_runners import logits_of_pass, new_recorder, one_by_one, triton_runner
from tests.support.triton_tiles import HOPPER_IN_BRIEF

PARENTS = (-1, -1, 1, 0, 2, 2, 3, 5, 5, 8, 6, 9)
PATH = [1, 2, 5, 8, 9, 11]
TOKENS = np.random.default_rng(0).integers(len(PARENTS), 256, 2048).tolist()  # the lower ids are for the other nodes
ALONE = 12  # the last tokens, which plain decoding takes one by one


class Decoded:
    """Plain decoding of a path that crosses from one of attention's partitions into another."""

    def __init__(self, folder, dtype, interpreted_tiles=TILES[INTERPRETER]):
        self.folder, self.dtype, self.interpreted_tiles = folder, dtype, interpreted_tiles
        self.base = 2 * self._new_runner()._backend.tiles.run - 3
        self.tokens = TOKENS[: self.base + len(PATH) + 1]
        self.prompt, self.path, self.last = self.tokens[: self.base], self.tokens[self.base : -1], self.tokens[-1]
        held = dict(zip(PATH, self.path, strict=True))
        self.tree = TokenTree(tuple(held.get(node, node) for node in range(len(PARENTS))), PARENTS)
        runner, middle = self.runner(), self.tokens[2:-ALONE]
        first = one_by_one(runner, 0, self.tokens[:2])
        between = logits_of_pass(runner, Segment(0, middle, outputs=len(middle)))
        self.logits = np.concatenate([first, between, one_by_one(runner, 0, self.tokens[-ALONE:])])

    def _new_runner(self, **options):
        with mock.patch.dict(TILES, {INTERPRETER: self.interpreted_tiles}):
            return triton_runner(self.folder, self.dtype, 8192, **options)

    def runner(self, **options):
        """With three sequences, whose pages alternate."""
        runner = self._new_runner(**options)
        for sequence in range(3):
            runner.open(sequence)
        for slots in range(PAGE, self.base + 4 * PAGE, PAGE):
            for sequence in range(3):
                runner.reserve(sequence, slots)
        return runner


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Widths that fill no tile, three query heads to a KV head, and a window on one of the layers."""
    window = {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}
    sizes = {"hidden_size": 70, "head_dim": 20, "num_attention_heads": 6, "max_position_embeddings": 2048}
    return make_model(tmp_path_factory.mktemp("model"), "qwen3", **sizes, **window)


@pytest.fixture(scope="module", params=["float32", "bfloat16"])
def plain(request, model):
    if request.param == "float32":
        return Decoded(model, torch.float32)
    return Decoded(model, torch.bfloat16, HOPPER_IN_BRIEF)


def test_plain_decoding_gives_transformers_logits(plain):
    with torch.no_grad():
        expected = reference_model(plain.folder)(torch.tensor([plain.tokens])).logits[0].numpy()
    tolerance = 1e-5 if plain.dtype == torch.float32 else 0.08
    assert np.linalg.norm(plain.logits - expected) < tolerance * np.linalg.norm(expected)


def test_a_prompt_in_parts_and_a_chain_beside_other_sequences(plain):
    runner, chain = plain.runner(), TokenTree.chain(plain.path)
    first = logits_of_pass(runner, Segment(1, TOKENS[99:110]), Segment(0, plain.prompt[:7], outputs=7))
    rest = logits_of_pass(
        runner, Segment(0, plain.prompt[7:], chain, plain.base - 7 + len(chain)), Segment(1, [3], plain.tree)
    )
    assert same_bits(np.concatenate([first, rest]), plain.logits[:-1])


def test_a_tree_and_the_token_after_its_path(plain):
    runner = plain.runner()
    rows = logits_of_pass(runner, Segment(0, plain.prompt, plain.tree, outputs=len(plain.tree)))
    runner.commit({0: PATH})
    logits = np.concatenate([rows[PATH], one_by_one(runner, 0, [plain.last])])
    assert same_bits(logits, plain.logits[plain.base :])


def test_a_tree_that_grows_over_two_passes(plain):
    runner, tokens = plain.runner(), plain.tree.tokens
    shallow = logits_of_pass(runner, Segment(0, plain.prompt, TokenTree(tokens[:4], PARENTS[:4]), outputs=4))
    deep = logits_of_pass(runner, Segment(0, branch=TokenTree(tokens[4:], PARENTS[4:]), outputs=len(PARENTS) - 4))
    assert same_bits(np.concatenate([shallow, deep])[PATH], plain.logits[plain.base : -1])


def test_a_warm_cache(plain):
    runner = plain.runner()
    runner.run([Segment(0, plain.tokens)])
    runner.release(0)
    cached = runner.length(start_sequence(runner, 3, len(plain.tokens), plain.tokens[:-1]))
    rows = logits_of_pass(runner, Segment(3, plain.tokens[cached:], outputs=1))
    assert cached > plain.base and same_bits(rows, plain.logits[-1:])


def test_a_pass_that_attends_in_several_waves(plain, monkeypatch):
    for module in (placement, tables, attention):
        monkeypatch.setattr(module, "WAVE", 19)
    segment = Segment(0, plain.prompt, plain.tree, outputs=len(plain.tree))
    rows = logits_of_pass(plain.runner(), Segment(1, TOKENS[:3]), segment)
    assert same_bits(rows[PATH], plain.logits[plain.base : -1])


def test_a_neighbour_and_a_sibling_whose_numbers_overflow(plain):
    runner, poison = plain.runner(), plain.tree.tokens[0]
    embed = runner._network.embed

    def overflowing(tokens):
        return embed(tokens).masked_fill(torch.tensor(tokens, device=DEVICE)[:, None] == poison, torch.inf)

    runner._network.embed = overflowing
    segments = Segment(1, [poison] * 2, outputs=1), Segment(0, plain.prompt, plain.tree, outputs=len(plain.tree))
    (broken,), rows = np.split(logits_of_pass(runner, *segments), [1])
    assert np.isnan(broken).all() and same_bits(rows[PATH], plain.logits[plain.base : -1])


def test_graphs_of_each_bucket_follow_the_layout_of_each_pass(plain):
    runner = plain.runner(recorder=new_recorder())
    runner.run([Segment(1, TOKENS[50:59]), Segment(2, [1, 2])])  # records the bucket that the tree will replay
    runner.run([Segment(0, plain.prompt)])
    tree = logits_of_pass(runner, Segment(0, branch=plain.tree, outputs=len(plain.tree)), Segment(2, [3]))
    runner.commit({0: PATH[:3]})
    logits = np.concatenate([tree[PATH[:3]], one_by_one(runner, 0, plain.tokens[plain.base + 3 :])])
    assert same_bits(logits, plain.logits[plain.base :])


def test_graphs_hold_experts_and_recurrent_states_and_a_prefix_resumes_from_one(tmp_path_factory):
    folder, tokens = make_family("qwen3_5_moe_text", tmp_path_factory), TOKENS[:19]
    eager, recorded = triton_runner(folder), triton_runner(folder, recorder=new_recorder())
    expected = logits_of_pass(eager, Segment(start_sequence(eager), tokens, outputs=3))
    recorded.run([Segment(start_sequence(recorded), tokens[:16])])
    assert same_bits(one_by_one(recorded, 0, tokens[16:18]), expected[:2])
    assert recorded.length(start_sequence(recorded, 1, prefix=tokens[:-1])) == 16
    assert same_bits(logits_of_pass(recorded, Segment(1, tokens[16:], outputs=3)), expected)


@pytest.fixture
def ordinary_tree_mask(monkeypatch, tmp_path):
    """The same kernel, but a node reads the branch in the order of its slots, and masks those that it may not see."""
    source = inspect.getsource(attention)
    for old, new in {
        "written = exists[:, None]": "written = (exists & (entry >= 0))[:, None]",
        "tl.where(seen, scores": "tl.where(seen & (entry >= 0)[None, :], scores",
    }.items():
        assert source.count(old) == 1
        source = source.replace(old, new)
    (tmp_path / "masked.py").write_text(source)
    specification = importlib.util.spec_from_file_location("masked", tmp_path / "masked.py")
    specification.loader.exec_module(masked := importlib.util.module_from_spec(specification))

    path_to, slots = placement.path_to, placement.Placement._slots

    def masked_path(node, parents):
        """A node keeps the length that it would have in a chain."""
        return [each if each in path_to(node, parents) else -len(TOKENS) for each in range(node + 1)]

    def masked_slots(placed, pages, indices, groups):
        return np.where(indices[:, None] < 0, -1, slots(placed, pages, indices.clip(min=0), groups))

    def install():
        monkeypatch.setattr(triton_ops, "attend", masked.attend)
        monkeypatch.setattr(placement, "_shape_of", placement._shape_of.__wrapped__)
        monkeypatch.setattr(placement, "path_to", masked_path)
        monkeypatch.setattr(placement.Placement, "_slots", masked_slots)

    return install


def test_the_control_with_an_ordinary_tree_mask_is_close_and_differs(tmp_path, ordinary_tree_mask):
    plain = Decoded(make_model(tmp_path / "model", num_hidden_layers=1), torch.float32)
    ordinary_tree_mask()
    segments = [
        Segment(i, plain.prompt, each, len(each)) for i, each in enumerate([plain.tree, TokenTree.chain(plain.path)])
    ]
    tree, chain = np.split(logits_of_pass(plain.runner(), *segments), [len(plain.tree)])
    expected = plain.logits[plain.base : -1]
    np.testing.assert_allclose(tree[PATH], expected, atol=1e-4)
    assert same_bits(chain, expected) and not same_bits(tree[PATH], expected)
