"""The `Trees` of common.proto. They are apart from its other messages so that a client imports no numpy."""

import numpy as np

from draftwire.errors import require
from draftwire.packed_trees import PackedTrees, ints
from draftwire.proposal import NO_PROPOSALS, Proposals
from draftwire.v1 import common_pb2 as pb


def fill_proposals(message: pb.Trees, proposals: Proposals) -> None:
    """In place, which is several times as fast as nesting messages."""
    trees = proposals.trees
    message.sequences.extend(proposals.sequences)
    message.bases.extend(proposals.bases)
    message.counts.extend(trees.counts.tolist())
    if trees.nodes:
        message.tokens.extend(trees.tokens.tolist())
        message.parents.extend(trees.parents.tolist())
        message.chances.extend(trees.chances.tolist())


def decode_proposals(message: pb.Trees) -> Proposals:
    """The trees themselves are yet to be checked."""
    if not message.sequences:
        return NO_PROPOSALS
    # A slice copies a repeated field in one call, where iterating would make one for each item.
    sequences, bases, counts = message.sequences[:], message.bases[:], message.counts[:]
    require(len(sequences) == len(bases) == len(counts), "each tree needs a sequence, a base and a count")
    require(len(set(sequences)) == len(sequences), "a sequence has two trees")
    nodes = sum(counts)
    sizes = {len(message.tokens), len(message.parents), len(message.chances)}
    require(sizes == {nodes}, f"each of the trees' {nodes} nodes needs a token, a parent and a chance")
    trees = PackedTrees(ints(counts), ints(message.tokens[:]), ints(message.parents[:]), np.array(message.chances[:]))
    return Proposals(sequences, bases, trees)
