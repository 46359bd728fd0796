"""Random token trees."""

from hypothesis import strategies as st

from draftwire.tree import ROOT, TokenTree


def paths_of(tree):
    """The tokens on the way to each node."""
    paths = []
    for token, parent in zip(tree.tokens, tree.parents, strict=True):
        paths.append((*(() if parent == ROOT else paths[parent]), token))
    return paths


@st.composite
def token_trees(draw, tokens=3):
    edges = {}
    for _ in range(draw(st.integers(0, 12))):
        parent = draw(st.just(len(edges) - 1) | st.integers(ROOT, len(edges) - 1))  # so that some are deep
        edges[parent, draw(st.integers(0, tokens - 1))] = None
    return TokenTree(tuple(token for _, token in edges), tuple(parent for parent, _ in edges))
