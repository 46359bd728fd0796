"""How large a tree pays: a node must be likelier to be accepted than the tokens that its row's time would yield."""

from collections.abc import Callable, Sequence
from itertools import pairwise

from draftwire.proposal import Budget, Proposal
from orchestrator.planning.experience import Experience
from orchestrator.planning.plan import Situation

MAX_NODES = 31
_MAX_CHILDREN = 4
_NODE_MS = 0.1  # of processor time in the three programs, to grow, send and walk a node
_LEAST_CHANCE = 0.04  # even a row that costs nothing is not worth its bookkeeping below this
_HIGHEST_THRESHOLD = 0.9  # for the first node, so that a fast spell in the past cannot rule out all proposals


def least_chances(pass_ms: Callable[[int], float], most_nodes: int, tokens_per_ms: float) -> tuple[float, ...]:
    """For each place in one stream's tree, given the time of a pass by that stream's nodes.

    `tokens_per_ms` is of all the streams, since all wait for each row. So under load every stream gets nearly the same
    threshold, and rows go to the likeliest nodes, whichever streams they are in.
    """
    chances: list[float] = []
    for without, with_it in pairwise(map(pass_ms, range(min(most_nodes, MAX_NODES) + 1))):
        chance = (with_it - without + _NODE_MS) * tokens_per_ms
        if chance >= 1 and chances:
            break
        chances.append(max(chance if chances else min(chance, _HIGHEST_THRESHOLD), _LEAST_CHANCE))
    return tuple(chances)


def budget_for(
    chances: Sequence[float], situation: Situation, experience: Experience, tokens_per_ms: float, trees: bool
) -> Budget:
    """`tokens_per_ms` is of one stream."""
    suggested = 0 if experience.step_ms else situation.drafter.suggested_depth
    depth = min(len(chances), situation.room, suggested or MAX_NODES)
    # A drafter that has been claiming too much would go on for longer than `worth_verifying` would keep.
    trust = experience.trust
    while depth > 2 and trust**depth < chances[depth - 1]:
        depth -= 1
    # A node's k-th likeliest child has a chance of at most 1/k.
    children = min(int(1 / min(chances)), _MAX_CHILDREN) if trees else 1
    step_gain = experience.step_ms * tokens_per_ms
    return Budget(len(chances), depth, children, tuple(chances), (), step_gain, suffix_matches=True)


def worth_verifying(offered: Proposal, asked: Budget, trust: float) -> Proposal:
    best, reached, depths = offered.best_first(), offered.path_confidences, offered.tree.depths
    gain, most, count = 0.0, 0.0, 0
    for place, node in enumerate(best):
        gain += reached[node] * trust ** depths[node] - asked.min_confidence(place)
        if gain > most:
            most, count = gain, place + 1
    # Depth first, so that the likeliest path lies where the target's cache will keep it.
    nodes = offered.depth_first(best[:count])
    return offered if nodes == list(range(len(best))) else offered.subtree(nodes)
