"""The messages of draft.proto."""

from itertools import chain
from typing import Any

from draftwire.errors import require, require_at_most
from draftwire.info import DraftInfo, Load, ModelInfo
from draftwire.limits import MAX_TREE_NODES
from draftwire.proposal import Ask, Budget, ProposeOpen, ProposeReply, ProposeRequest
from draftwire.v1 import common_pb2
from draftwire.v1 import draft_pb2 as pb
from draftwire.wire import common
from draftwire.wire.trees import decode_proposals, fill_proposals


def encode_request(request: ProposeRequest) -> pb.ProposeRequest:
    message = pb.ProposeRequest(closed=request.closed)
    for each in request.opened:
        message.opened.add(**vars(each) | {"sequence": common.encode_opened(each.sequence)})
    message.advanced.extend(request.tokens)
    message.token_counts.extend(map(len, request.tokens.values()))
    message.tokens.extend(chain.from_iterable(request.tokens.values()))
    message.hidden_states.extend(common.encode_states(*each) for each in request.hidden_states)
    for ask in request.asks:
        encoded = message.asks.add(sequences=ask.sequences, budget=_encode_budget(ask.budget))
        if ask.verifying:
            fill_proposals(encoded.verifying, ask.verifying)
    return message


def decode_request(message: pb.ProposeRequest, errors: common.Errors | None = None) -> ProposeRequest:
    """What is wrong with a part that is about some sequences goes into `errors`, and that part is left out."""
    common.require_content(message)
    advanced = message.advanced[:]
    tokens = common.split(message.tokens[:], message.token_counts[:], len(advanced), "tokens")
    request = ProposeRequest(tokens=dict(zip(advanced, tokens, strict=True)), closed=message.closed[:])
    require(len(request.tokens) == len(advanced), "a sequence is in `advanced` twice")
    for each in message.opened[:]:
        with common.blaming([each.sequence.sequence], errors):
            sequence = common.decode_opened(each.sequence)
            request.opened.append(ProposeOpen(sequence, each.vocab_size, each.max_read_tokens))
    request.hidden_states = [(each.sequence, common.decode_states(each)) for each in message.hidden_states[:]]
    for ask in message.asks[:]:
        with common.blaming(ask.sequences, errors):
            request.asks.append(_decode_ask(ask))
    return request


def encode_reply(reply: ProposeReply) -> pb.ProposeResponse:
    message = pb.ProposeResponse(compute_ms=reply.compute_ms, errors=common.encode_errors(reply.errors))
    fill_proposals(message.trees, reply.proposals)
    return message


def decode_reply(message: pb.ProposeResponse) -> ProposeReply:
    return ProposeReply(decode_proposals(message.trees), message.compute_ms, common.decode_errors(message.errors[:]))


def _decode_ask(message: pb.Ask) -> Ask:
    sequences, verifying = message.sequences[:], decode_proposals(message.verifying)
    require(not verifying or verifying.sequences == sequences, "`verifying` needs a tree for each sequence of its ask")
    return Ask(sequences, _decode_budget(message.budget), verifying or None)


def _encode_budget(budget: Budget) -> pb.Budget:
    fields: dict[str, Any] = {**vars(budget), "shape": [pb.RankPath(ranks=path) for path in budget.shape]}
    return pb.Budget(**fields)


def _decode_budget(message: pb.Budget) -> Budget:
    require_at_most(MAX_TREE_NODES, message.shape, "the fixed tree", "paths")
    for path in message.shape:
        require_at_most(MAX_TREE_NODES, path.ranks, "a path of the fixed tree", "ranks")
    budget = Budget(
        max_nodes=message.max_nodes,
        max_depth=message.max_depth,
        max_children=message.max_children,
        shape=tuple(tuple(path.ranks) for path in message.shape),
        min_chance=message.min_chance,
        tokens_per_ms=message.tokens_per_ms,
        free_ms=message.free_ms,
        suffix_matches=message.suffix_matches,
    )
    budget.validate()
    return budget


def encode_info(info: DraftInfo) -> pb.DraftInfoResponse:
    return pb.DraftInfoResponse(
        method=info.method,
        model=common_pb2.ModelInfo(**vars(info.model)),
        hidden_state_indices=common.encode_indices(info.hidden_state_indices),
        trained_for=info.trained_for,
        load=common_pb2.Load(**vars(info.load)),
        drafts_ahead=info.drafts_ahead,
        protocol=info.protocol,
    )


def decode_info(message: pb.DraftInfoResponse) -> DraftInfo:
    return DraftInfo(
        method=message.method,
        model=common.decode_flat(ModelInfo, message.model),
        hidden_state_indices=common.decode_indices(message.hidden_state_indices),
        trained_for=message.trained_for,
        load=common.decode_flat(Load, message.load),
        drafts_ahead=message.drafts_ahead,
        protocol=message.protocol,
    )
