"""Each operation on a batch of trees against what it means for one: a map from each node's path to its chance."""

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from draftwire.packed_trees import PackedTrees, ints
from draftwire.tree import ROOT, TokenTree
from tests.support.trees import paths_of, token_trees

VOCAB, MAX_NODES = 5, 6


@st.composite
def batches(draw, size=None):
    trees = draw(st.lists(token_trees(), min_size=size or 0, max_size=4 if size is None else size))
    chances = []
    for tree in trees:
        own = {ROOT: 1.0}
        for node, parent in enumerate(tree.parents):
            own[node] = own[parent] * draw(st.sampled_from([1.0, 0.5, 0.25]))  # exact, and with many ties
            chances.append(own[node])
    return PackedTrees.of(trees).with_chances(np.array(chances))


def plain(trees):
    """Each tree's (path, chance) pairs, in the order of its nodes."""
    chances = iter(trees.chances.tolist())
    return [[(path, next(chances)) for path in paths_of(tree)] for tree in trees.unpacked()]


def every_path(trees):
    return [(index, path) for index, tree in enumerate(trees.unpacked()) for path in paths_of(tree)]


def one_each(data, count, values):
    return data.draw(st.lists(values, min_size=count, max_size=count))


@given(batches(), st.data())
def test_take(trees, data):
    indices = data.draw(st.lists(st.integers(-1, len(trees) - 1), max_size=6))
    assert plain(trees.take(indices)) == [[*plain(trees), []][index] for index in indices]


@given(st.lists(batches(), min_size=1, max_size=3))
def test_joined(parts):
    assert plain(PackedTrees.joined(parts)) == [tree for part in parts for tree in plain(part)]


@settings(max_examples=100)
@given(batches(), st.data())
def test_after(trees, data):
    paths, expected = [], []
    for tree in plain(trees):
        start = data.draw(st.sampled_from([(), *dict(tree)]))
        done = (*start, *data.draw(st.lists(st.integers(0, 2), max_size=2)))
        paths.append(done)
        below = [(path, chance) for path, chance in tree if len(path) > len(done) and path[: len(done)] == done]
        expected.append([(path[len(done) :], chance / dict(tree).get(done, 1.0)) for path, chance in below])
    assert plain(trees.after(paths)) == expected


@given(batches(), st.data())
def test_select_hangs_orphans_from_the_root(trees, data):
    kept = one_each(data, trees.nodes, st.booleans())
    wanted, expected = iter(kept), []
    for tree in plain(trees):
        new_paths = {}
        for path, _ in tree:
            if next(wanted):
                new_paths[path] = (*new_paths.get(path[:-1], ()), path[-1])
        expected.append([(new_paths[path], chance) for path, chance in tree if path in new_paths])
    assert plain(trees.select(np.array(kept, bool))) == expected


@given(batches(), st.data())
def test_within(trees, data):
    max_nodes, max_depths = (one_each(data, len(trees), st.integers(0, 8)) for _ in range(2))
    expected = []
    for tree, nodes, depth in zip(plain(trees), max_nodes, max_depths, strict=True):
        best = sorted((node for node in tree if len(node[0]) <= depth), key=lambda node: -node[1])[:nodes]
        expected.append([node for node in tree if node in best])
    assert plain(trees.within(ints(max_nodes), ints(max_depths))) == expected


@given(batches(), st.data())
def test_find_in(trees, data):
    other = data.draw(batches(len(trees)))
    places = {path: node for node, path in enumerate(every_path(other))}
    assert trees.find_in(other).tolist() == [places.get(path, -1) for path in every_path(trees)]


@given(batches(), st.data())
def test_with_ancestors(trees, data):
    kept, nodes = one_each(data, trees.nodes, st.sampled_from([False, False, True])), every_path(trees)
    marked = [node for node, is_kept in zip(nodes, kept, strict=True) if is_kept]
    above = {(tree, path[:end]) for tree, path in marked for end in range(1, len(path) + 1)}
    assert trees.with_ancestors(np.array(kept, bool)).tolist() == [node in above for node in nodes]


def test_some_trees_are_replaced():
    one, two, three, new = (TokenTree.chain(range(length)) for length in (1, 2, 3, 4))
    trees = PackedTrees.of([one, two, three])
    assert trees.replaced([0, 2], PackedTrees.of([new, TokenTree()])).unpacked() == [new, two, TokenTree()]


def test_the_deepest_chain_has_its_depths():
    assert PackedTrees.of([TokenTree.chain([0] * 256)] * 2).depths.tolist() == [*range(1, 257)] * 2


def is_sound(nodes, chains_only):
    for node, (token, parent, chance) in enumerate(nodes):
        if not ROOT <= parent < node or token >= VOCAB or (chains_only and parent != node - 1):
            return False
        if not 0 <= chance <= (1 if parent == ROOT else nodes[parent][2]):
            return False
    return len(nodes) <= MAX_NODES and len({node[:2] for node in nodes}) == len(nodes)


JUNK_NODES = st.tuples(
    st.integers(0, VOCAB) | st.integers(0, 2**32 - 1),
    st.integers(-2, 3) | st.integers(-(2**31), 2**31 - 1),
    st.sampled_from([1.0, 0.5]) | st.floats(),
)
SOUND_NODES = token_trees().map(lambda tree: [(*edge, 1.0) for edge in zip(tree.tokens, tree.parents, strict=True)])


@settings(max_examples=200)
@given(st.lists(SOUND_NODES | st.lists(JUNK_NODES, max_size=4), max_size=4), st.booleans())
@example([[(1, 1023, 1.0)], [(1, ROOT, 1.0)]], False)
@pytest.mark.filterwarnings("error")
def test_faults_name_the_unsound_trees_and_no_others(trees, chains_only):
    tokens, parents, chances = ([node[field] for nodes in trees for node in nodes] for field in range(3))
    packed = PackedTrees(ints(list(map(len, trees))), ints(tokens), ints(parents), np.array(chances))
    unsound = {index for index, nodes in enumerate(trees) if not is_sound(nodes, chains_only)}
    assert packed.faults(VOCAB, MAX_NODES, chains_only).keys() == unsound
