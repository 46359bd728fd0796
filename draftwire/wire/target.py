"""The messages of target.proto."""

from collections.abc import Iterator, Sequence
from itertools import chain

from draftwire.errors import require
from draftwire.images.spans import ImageLayout
from draftwire.info import Load, ModelInfo, TargetInfo, TokenizerBundle
from draftwire.limits import CHUNK_BYTES, LOGPROBS_IN_A_MESSAGE, MAX_WAIT_MS
from draftwire.logprobs import TokenLogprobs
from draftwire.v1 import common_pb2
from draftwire.v1 import target_pb2 as pb
from draftwire.verification import PassResult, PassTiming, VerifyOpen, VerifyReply, VerifyRequest
from draftwire.wire import common
from draftwire.wire.trees import decode_proposals, fill_proposals


def encode_request(request: VerifyRequest) -> pb.VerifyRequest:
    message = pb.VerifyRequest(round=request.round, wait_ms=request.wait_ms, closed=request.closed)
    for each in request.opened:
        message.opened.add(**vars(each) | {"sequence": common.encode_opened(each.sequence)})
    for sequence, indices in request.wanted_states.items():
        message.wanted_states.add(sequence=sequence, indices=common.encode_indices(indices))
    message.limited.extend(request.limits)
    message.limits.extend(request.limits.values())
    if request.proposals:
        fill_proposals(message.trees, request.proposals)
    return message


def decode_request(message: pb.VerifyRequest, errors: common.Errors | None = None) -> VerifyRequest:
    """What is wrong with a part that is about one sequence goes into `errors`, and that part is left out."""
    common.require_content(message)
    require(len(message.limited) == len(message.limits), "each limit needs its sequence")
    require(0 <= message.wait_ms <= MAX_WAIT_MS, f"wait_ms must be from 0 to {MAX_WAIT_MS}")
    request = VerifyRequest(
        closed=message.closed[:],
        limits=dict(zip(message.limited[:], message.limits[:], strict=True)),
        proposals=decode_proposals(message.trees),
        round=message.round,
        wait_ms=message.wait_ms,
    )
    for each in message.opened[:]:
        with common.blaming([each.sequence.sequence], errors):
            sequence = common.decode_opened(each.sequence)
            request.opened.append(VerifyOpen(sequence, each.output_fingerprint, each.suspect, each.prompt_states))
    for wanted in message.wanted_states[:]:
        with common.blaming([wanted.sequence], errors):
            request.wanted_states[wanted.sequence] = common.decode_indices(wanted.indices)
    return request


def encode_reply(reply: VerifyReply) -> Iterator[pb.VerifyResponse]:
    """One message, unless the log-probabilities of prompts or the hidden states need more."""
    for sequence, entries in reply.prompt_logprobs.items():
        for start in range(0, len(entries), LOGPROBS_IN_A_MESSAGE):
            part = _encode_logprobs(sequence, entries[start : start + LOGPROBS_IN_A_MESSAGE])
            yield pb.VerifyResponse(prompt_logprobs=[part])
    message, size = pb.VerifyResponse(), 0
    for sequence, states in reply.hidden_states.items():
        if size > CHUNK_BYTES:
            yield message
            message, size = pb.VerifyResponse(), 0
        message.hidden_states.append(common.encode_states(sequence, states))
        size += len(states.data)
    message.admitted.extend(reply.admitted)
    message.wanted_images.update(reply.wanted_images)
    message.errors.extend(common.encode_errors(reply.errors))
    if reply.result:
        _fill_result(message.result, reply.result)
    yield message


def decode_reply(message: pb.VerifyResponse) -> VerifyReply:
    return VerifyReply(
        admitted=message.admitted[:],
        prompt_logprobs=_decode_logprobs(message.prompt_logprobs[:]),
        hidden_states={each.sequence: common.decode_states(each) for each in message.hidden_states[:]},
        result=_decode_result(message.result) if message.HasField("result") else None,
        errors=common.decode_errors(message.errors[:]),
        wanted_images=dict(message.wanted_images),
    )


def _fill_result(message: pb.PassResult, result: PassResult) -> None:
    fill_proposals(message.verified, result.verified)
    message.token_counts.extend(map(len, result.tokens))
    message.tokens.extend(chain.from_iterable(result.tokens))
    message.nodes.extend(chain.from_iterable(result.nodes))
    message.logprobs.extend(_encode_logprobs(*each) for each in result.logprobs.items())
    message.cached_tokens.update(result.cached_tokens)
    message.round = result.round
    if result.timing:
        message.timing.CopyFrom(pb.PassTiming(**vars(result.timing)))


def _decode_result(message: pb.PassResult) -> PassResult:
    verified, counts = decode_proposals(message.verified), message.token_counts[:]
    return PassResult(
        verified=verified,
        tokens=common.split(message.tokens[:], counts, len(verified), "tokens"),
        nodes=common.split(message.nodes[:], counts, len(verified), "nodes"),
        logprobs=_decode_logprobs(message.logprobs[:]),
        cached_tokens=dict(message.cached_tokens),
        round=message.round,
        timing=common.decode_flat(PassTiming, message.timing) if message.HasField("timing") else None,
    )


def _encode_logprobs(sequence: int, entries: Sequence[TokenLogprobs]) -> pb.SequenceLogprobs:
    return pb.SequenceLogprobs(sequence=sequence, entries=map(common.encode_logprobs, entries))


def _decode_logprobs(messages: Sequence[pb.SequenceLogprobs]) -> dict[int, list[TokenLogprobs]]:
    return {each.sequence: list(map(common.decode_logprobs, each.entries)) for each in messages}


def encode_info(info: TargetInfo) -> pb.TargetInfoResponse:
    return pb.TargetInfoResponse(
        model=common_pb2.ModelInfo(**vars(info.model)),
        output_fingerprint=info.output_fingerprint,
        max_tree_nodes=info.max_tree_nodes,
        trees=info.trees,
        pass_costs=[pb.PassCost(rows=rows, ms=ms) for rows, ms in info.pass_costs],
        load=common_pb2.Load(**vars(info.load)),
        uptime_seconds=info.uptime_seconds,
        bundle_fingerprint=info.bundle_fingerprint,
        fixed_shapes=info.fixed_shapes,
        fused_head=info.fused_head,
        protocol=info.protocol,
        served_names=info.served_names,
    )


def decode_info(message: pb.TargetInfoResponse) -> TargetInfo:
    return TargetInfo(
        model=common.decode_flat(ModelInfo, message.model),
        output_fingerprint=message.output_fingerprint,
        max_tree_nodes=message.max_tree_nodes,
        trees=message.trees,
        pass_costs=tuple((cost.rows, cost.ms) for cost in message.pass_costs),
        load=common.decode_flat(Load, message.load),
        uptime_seconds=message.uptime_seconds,
        bundle_fingerprint=message.bundle_fingerprint,
        fixed_shapes=message.fixed_shapes,
        fused_head=message.fused_head,
        protocol=message.protocol,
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
        image_marker=bundle.image_marker,
        image_token_id=bundle.image_token_id,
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
        image_marker=settings.image_marker,
        image_token_id=settings.image_token_id,
    )


def encode_sizes(sizes: Sequence[tuple[int, int]]) -> pb.GetImageLayoutsRequest:
    return pb.GetImageLayoutsRequest(sizes=[pb.ImageSize(width=width, height=height) for width, height in sizes])


def encode_layouts(layouts: Sequence[ImageLayout]) -> pb.GetImageLayoutsResponse:
    return pb.GetImageLayoutsResponse(layouts=[pb.ImageLayout(**vars(layout)) for layout in layouts])


def decode_layouts(message: pb.GetImageLayoutsResponse) -> list[ImageLayout]:
    return [ImageLayout(tuple(each.texts), tuple(each.lengths), each.columns) for each in message.layouts]
