"""The messages of target.proto."""

from collections.abc import Iterator, Sequence

from draftwire.errors import require
from draftwire.hidden_states import NO_STATES, HiddenStateIndices
from draftwire.info import Load, ModelInfo, TargetInfo, TokenizerBundle
from draftwire.limits import CHUNK_BYTES, LOGPROBS_IN_A_MESSAGE
from draftwire.tree import NO_TREE, TokenTree
from draftwire.v1 import common_pb2
from draftwire.v1 import target_pb2 as pb
from draftwire.verdict import Verdict
from draftwire.wire import common


def encode_result(verdict: Verdict) -> pb.VerifyResponse:
    """Filled in place, which is several times as fast as nesting messages."""
    response = pb.VerifyResponse()
    result = response.result
    result.tokens.extend(verdict.tokens)
    result.cached_tokens = verdict.cached_tokens
    result.queue_ms = verdict.queue_ms
    result.compute_ms = verdict.compute_ms
    result.pass_rows = verdict.pass_rows
    result.prefill_rows = verdict.prefill_rows
    result.open_sequences = verdict.open_sequences
    if verdict.accepted:
        result.accepted.extend(verdict.accepted)
    if verdict.logprobs:
        result.logprobs.extend(map(common.encode_logprobs, verdict.logprobs))
    if verdict.hidden_states:
        result.hidden_states.CopyFrom(common.encode_states(verdict.hidden_states))
    if verdict.tree is not None:
        _fill_tree(result.tree, verdict.tree)
    return response


def encode_verdict(verdict: Verdict) -> pb.VerifyResult:
    return encode_result(verdict).result


def encode_round(committed: int, tree: TokenTree, indices: HiddenStateIndices, lead: int) -> pb.VerifyRequest:
    request = pb.VerifyRequest()
    request.round.committed = committed
    request.round.lead = lead
    _fill_tree(request.round.tree, tree)
    if indices.taps:
        request.round.hidden_state_indices.CopyFrom(common.encode_indices(indices))
    return request


def decode_round(request: pb.VerifyRequest) -> tuple[int, TokenTree, HiddenStateIndices, int]:
    require(request.HasField("round"), "every message after the first must be a `round`")
    round = request.round
    has_indices = round.HasField("hidden_state_indices")
    indices = common.decode_indices(round.hidden_state_indices) if has_indices else NO_STATES
    return round.committed, common.decode_tree(round.tree), indices, round.lead


def _fill_tree(message: common_pb2.TokenTree, tree: TokenTree) -> None:
    message.SetInParent()
    if tree.tokens:
        message.tokens.extend(tree.tokens)
        message.parents.extend(tree.parents)


def encode_prompt_logprobs(verdict: Verdict) -> Iterator[pb.PromptLogprobs]:
    for start in range(0, len(verdict.prompt_logprobs), LOGPROBS_IN_A_MESSAGE):
        entries = verdict.prompt_logprobs[start : start + LOGPROBS_IN_A_MESSAGE]
        yield pb.PromptLogprobs(entries=map(common.encode_logprobs, entries))


def decode_verdict(message: pb.VerifyResult) -> Verdict:
    tree = None
    if message.HasField("tree"):
        tree = common.decode_tree(message.tree) if message.tree.tokens else NO_TREE
    # A slice copies a repeated field in one call, where `tuple` alone would iterate until an exception.
    return Verdict(
        tuple(message.accepted[:]),
        tuple(message.tokens[:]),
        tuple(map(common.decode_logprobs, message.logprobs[:])),
        common.decode_states(message.hidden_states) if message.HasField("hidden_states") else None,
        message.cached_tokens,
        message.queue_ms,
        message.compute_ms,
        message.pass_rows,
        (),
        tree,
        message.prefill_rows,
        message.open_sequences,
    )


def encode_info(info: TargetInfo) -> pb.TargetInfoResponse:
    return pb.TargetInfoResponse(
        model=common_pb2.ModelInfo(**vars(info.model)),
        output_fingerprint=info.output_fingerprint,
        max_tree_nodes=info.max_tree_nodes,
        trees=info.trees,
        pass_costs=[pb.PassCost(rows=rows, ms=ms) for rows, ms in info.pass_costs],
        load=common_pb2.Load(**vars(info.load)),
        uptime_seconds=info.uptime_seconds,
        isolates_suspects=info.isolates_suspects,
        bundle_fingerprint=info.bundle_fingerprint,
        features=sorted(info.features),
        served_names=info.served_names,
    )


def decode_info(message: pb.TargetInfoResponse) -> TargetInfo:
    return TargetInfo(
        common.decode_flat(ModelInfo, message.model),
        message.output_fingerprint,
        message.max_tree_nodes,
        message.trees,
        tuple((cost.rows, cost.ms) for cost in message.pass_costs),
        common.decode_flat(Load, message.load),
        message.uptime_seconds,
        message.isolates_suspects,
        message.bundle_fingerprint,
        frozenset(message.features),
        served_names=tuple(message.served_names),
    )


def encode_tokenizer(bundle: TokenizerBundle) -> Iterator[pb.GetTokenizerResponse]:
    settings = pb.TokenizerSettings(
        chat_templates=bundle.chat_templates,
        special_tokens=bundle.special_tokens,
        eos_token_ids=bundle.eos_token_ids,
        sampling_defaults=common.encode_sampling(bundle.sampling_defaults),
        max_tokens=bundle.max_tokens,
        chat_bos_token_id=bundle.chat_bos_token_id,
    )
    data = bundle.tokenizer_json.encode()
    for start in range(0, len(data), CHUNK_BYTES):
        yield pb.GetTokenizerResponse(
            tokenizer_json=data[start : start + CHUNK_BYTES], settings=None if start else settings
        )


def decode_tokenizer(parts: Sequence[pb.GetTokenizerResponse]) -> TokenizerBundle:
    settings = parts[0].settings
    return TokenizerBundle(
        b"".join(part.tokenizer_json for part in parts).decode(),
        dict(settings.chat_templates),
        dict(settings.special_tokens),
        tuple(settings.eos_token_ids),
        common.decode_sampling(settings.sampling_defaults),
        max_tokens=common.optional(settings, "max_tokens"),
        chat_bos_token_id=common.optional(settings, "chat_bos_token_id"),
    )
