"""The messages of draft.proto."""

from draftwire.errors import require_at_most
from draftwire.info import DraftInfo, Load, ModelInfo
from draftwire.limits import MAX_TREE_NODES
from draftwire.proposal import Ahead, Budget, Proposal
from draftwire.tree import Path
from draftwire.v1 import common_pb2
from draftwire.v1 import draft_pb2 as pb
from draftwire.wire import common


def encode_budget(budget: Budget) -> pb.Budget:
    return pb.Budget(
        max_nodes=budget.max_nodes,
        max_depth=budget.max_depth,
        max_children=budget.max_children,
        min_confidences=budget.min_confidences,
        shape=[pb.RankPath(ranks=path) for path in budget.shape],
        min_step_gain=budget.min_step_gain,
        suffix_matches=budget.suffix_matches,
    )


def decode_budget(message: pb.Budget) -> Budget:
    require_at_most(MAX_TREE_NODES, message.min_confidences, "a budget's min_confidences")
    require_at_most(MAX_TREE_NODES, message.shape, "the fixed tree", "paths")
    for path in message.shape:
        require_at_most(MAX_TREE_NODES, path.ranks, "a path of the fixed tree", "ranks")
    return Budget(
        message.max_nodes,
        message.max_depth,
        message.max_children,
        tuple(message.min_confidences),
        tuple(tuple(path.ranks) for path in message.shape),
        message.min_step_gain,
        message.suffix_matches,
    )


def encode_ahead(ahead: Ahead) -> pb.Ahead:
    tree, budget = common.encode_tree(ahead.tree), encode_budget(ahead.budget)
    return pb.Ahead(tree=tree, budget=budget, outcomes=ahead.outcomes, within_ms=ahead.within_ms)


def decode_ahead(message: pb.Ahead) -> Ahead:
    return Ahead(common.decode_tree(message.tree), decode_budget(message.budget), message.outcomes, message.within_ms)


def encode_proposal(proposal: Proposal, committed: int, assumed: Path, compute_ms: float) -> pb.ProposeResponse:
    return pb.ProposeResponse(
        committed=committed,
        assumed=assumed,
        tree=common.encode_tree(proposal.tree),
        confidences=proposal.confidences,
        compute_ms=compute_ms,
        steps=proposal.steps,
    )


def decode_proposal(message: pb.ProposeResponse) -> Proposal:
    require_at_most(MAX_TREE_NODES, message.confidences, "the proposal", "confidences")
    return Proposal(common.decode_tree(message.tree), tuple(message.confidences), message.steps)


def encode_info(info: DraftInfo) -> pb.DraftInfoResponse:
    return pb.DraftInfoResponse(
        method=info.method,
        model=common_pb2.ModelInfo(**vars(info.model)),
        hidden_state_indices=common.encode_indices(info.hidden_state_indices),
        trained_for=info.trained_for,
        suggested_depth=info.suggested_depth,
        load=common_pb2.Load(**vars(info.load)),
        drafts_ahead=info.drafts_ahead,
        features=sorted(info.features),
    )


def decode_info(message: pb.DraftInfoResponse) -> DraftInfo:
    return DraftInfo(
        message.method,
        common.decode_flat(ModelInfo, message.model),
        common.decode_indices(message.hidden_state_indices),
        message.trained_for,
        message.suggested_depth,
        common.decode_flat(Load, message.load),
        message.drafts_ahead,
        frozenset(message.features),
    )
