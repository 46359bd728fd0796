"""The messages of generation.proto."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import get_args

from draftwire import limits
from draftwire.errors import InvalidRequestError, require, require_at_most
from draftwire.generation import (
    Acceptance,
    Chat,
    Chunk,
    Echo,
    Finish,
    Infill,
    Part,
    PartKind,
    Prompt,
    ReplicaInfo,
    ReplicaState,
    Request,
    ServerInfo,
    SourceFile,
    Usage,
)
from draftwire.info import Load, ModelInfo
from draftwire.sampling import validate_ranges
from draftwire.v1 import common_pb2
from draftwire.v1 import generation_pb2 as pb
from draftwire.wire import common
from draftwire.wire.chat import decode_chat, encode_chat

_PART_KINDS = {kind: pb.PartKind.Value(f"PART_KIND_{kind.upper()}") for kind in get_args(PartKind)}
_PART_KIND_NAMES = {number: kind for kind, number in _PART_KINDS.items()}
# Released clients send the fields behind these names only to a server that lists them.
_FEATURES = ("cache_salt", "grammars", "prompt_logprobs", "speculation", "text_options", "tools")
_STATES = {state: pb.ReplicaState.Value(f"REPLICA_STATE_{state.upper()}") for state in get_args(ReplicaState)}
_STATE_NAMES = {number: state for state, number in _STATES.items()}


def encode_request(request: Request) -> pb.GenerateRequest:
    validate_ranges(request.sampling)
    try:
        message = pb.GenerateRequest(
            sampling=common.encode_sampling(request.sampling),
            max_tokens=_within_int32(request.max_tokens),
            stop=request.stop,
            stop_token_ids=request.stop_token_ids,
            ignore_eos=request.ignore_eos,
            n=request.n,
            echo=request.echo,
            prompt_logprobs=request.prompt_logprobs,
            prediction=request.prediction,
            cache_salt=request.cache_salt,
            skip_special_tokens=request.skip_special_tokens,
            add_special_tokens=request.add_special_tokens,
            include_stop_str_in_output=request.include_stop_str_in_output,
            truncate_prompt_tokens=_within_int32(request.truncate_prompt_tokens),
            num_speculative_tokens=request.num_speculative_tokens,
            thinking_token_budget=_within_int32(request.thinking_token_budget),
            bad_words=request.bad_words,
            model=request.model,
            user=request.user,
        )
        match request.prompt:
            case str(text):
                message.text = text
            case Chat() as chat:
                message.chat.CopyFrom(encode_chat(chat))
            case Infill() as infill:
                message.infill.CopyFrom(pb.Infill(**asdict(infill)))
            case ids:
                message.token_ids.CopyFrom(pb.TokenIds(ids=ids))
    except (KeyError, TypeError, ValueError) as error:
        raise InvalidRequestError(f"the request cannot be sent: {error}") from None
    if "allowed_token_ids" in request.sampling:  # the server cannot tell an empty list from none
        require(message.sampling.allowed_token_ids, "allowed_token_ids is empty")
    return message


def _within_int32(count: int | None) -> int | None:
    """No context is as long, so a larger count means the same."""
    return count and min(count, 2**31 - 1)


def _decode_infill(message: pb.Infill) -> Infill:
    require_at_most(limits.MAX_SOURCE_FILES, message.files, "the infill", "files")
    files = tuple(common.decode_flat(SourceFile, file) for file in message.files)
    return Infill(message.prefix, message.suffix, files, message.min_indent, message.max_milliseconds)


def _decode_prompt(message: pb.GenerateRequest) -> Prompt:
    if message.HasField("token_ids"):
        require_at_most(limits.MAX_SEQUENCE_TOKENS, message.token_ids.ids, "the prompt", "tokens")
        return list(message.token_ids.ids)
    if message.HasField("infill"):
        return _decode_infill(message.infill)
    return decode_chat(message.chat) if message.HasField("chat") else message.text


def decode_request(message: pb.GenerateRequest) -> Request:
    require_at_most(limits.MAX_STOP_STRINGS, message.stop, "stop", "strings")
    require_at_most(limits.MAX_STOP_TOKENS, message.stop_token_ids, "stop_token_ids")
    require_at_most(limits.MAX_BAD_WORDS, message.bad_words, "bad_words")
    return Request(
        prompt=_decode_prompt(message),
        sampling=common.decode_sampling(message.sampling),
        max_tokens=common.optional(message, "max_tokens"),
        stop=tuple(message.stop),
        stop_token_ids=tuple(message.stop_token_ids),
        ignore_eos=message.ignore_eos,
        n=common.optional(message, "n", 1),
        echo=message.echo,
        prompt_logprobs=common.optional(message, "prompt_logprobs"),
        prediction=message.prediction,
        cache_salt=message.cache_salt,
        skip_special_tokens=common.optional(message, "skip_special_tokens", True),
        add_special_tokens=common.optional(message, "add_special_tokens"),
        include_stop_str_in_output=message.include_stop_str_in_output,
        truncate_prompt_tokens=common.optional(message, "truncate_prompt_tokens"),
        num_speculative_tokens=common.optional(message, "num_speculative_tokens"),
        thinking_token_budget=common.optional(message, "thinking_token_budget"),
        bad_words=tuple(message.bad_words),
        model=message.model,
        user=message.user,
    )


def _encode_finish(finish: Finish) -> pb.Finish:
    return pb.Finish(
        reason=pb.FINISH_REASON_STOP if finish.reason == "stop" else pb.FINISH_REASON_LENGTH,
        seed=finish.seed,
        usage=pb.Usage(**vars(finish.usage)),
        acceptance=pb.Acceptance(**vars(finish.acceptance)),
        stop_string=finish.stop_string,
        context_full=finish.context_full,
    )


def _decode_finish(message: pb.Finish) -> Finish:
    return Finish(
        "stop" if message.reason == pb.FINISH_REASON_STOP else "length",
        message.seed,
        common.decode_flat(Usage, message.usage),
        common.decode_flat(Acceptance, message.acceptance),
        message.stop_string,
        message.context_full,
    )


def encode_echo(chunk: Chunk) -> Iterator[pb.GenerateResponse]:
    """What is sent ahead of the chunk, in messages that a client's default limit on their size lets through."""
    echo = chunk.echo or Echo((), "")
    for start in range(0, len(echo.token_ids), limits.LOGPROBS_IN_A_MESSAGE):
        rows = slice(start, start + limits.LOGPROBS_IN_A_MESSAGE)
        logprobs = map(common.encode_logprobs, echo.logprobs[rows])
        piece = pb.Echo(token_ids=echo.token_ids[rows], text="" if start else echo.text, logprobs=logprobs)
        yield pb.GenerateResponse(index=chunk.index, echo=piece)


def _decode_echo(message: pb.Echo) -> Echo:
    return Echo(tuple(message.token_ids), message.text, tuple(map(common.decode_logprobs, message.logprobs)))


def encode_chunk(chunk: Chunk) -> pb.GenerateResponse:
    """Inner messages are filled in place, since this runs in every round and the constructor would copy them."""
    message = pb.GenerateResponse(
        index=chunk.index,
        text=chunk.text,
        token_ids=chunk.token_ids,
        drafted_tokens=chunk.drafted_tokens,
        drafted_characters=chunk.drafted_characters,
        usage=vars(chunk.usage),  # type: ignore[arg-type]
    )
    for part in chunk.parts:
        message.parts.add(kind=_PART_KINDS[part.kind], text=part.text, call_id=part.call_id)
    if chunk.logprobs:
        message.logprobs.extend(map(common.encode_logprobs, chunk.logprobs))
    if chunk.finish:
        message.finish.CopyFrom(_encode_finish(chunk.finish))
    return message


def decode_chunk(message: pb.GenerateResponse) -> Chunk:
    return Chunk(
        message.index,
        message.text,
        tuple(message.token_ids),
        tuple(map(common.decode_logprobs, message.logprobs)),
        message.drafted_tokens,
        message.drafted_characters,
        _decode_finish(message.finish) if message.HasField("finish") else None,
        common.decode_flat(Usage, message.usage),
        tuple(
            Part(_PART_KIND_NAMES[part.kind], part.text, part.call_id)
            for part in message.parts
            if part.kind in _PART_KIND_NAMES
        ),
        _decode_echo(message.echo) if message.HasField("echo") else None,
    )


def _encode_replica(replica: ReplicaInfo) -> pb.ReplicaInfo:
    return pb.ReplicaInfo(
        address=replica.address,
        problem=replica.problem,
        model=common_pb2.ModelInfo(**vars(replica.model)),
        load=common_pb2.Load(**vars(replica.load)),
        state=_STATES[replica.state],
    )


def _decode_replica(message: pb.ReplicaInfo) -> ReplicaInfo:
    model, load = common.decode_flat(ModelInfo, message.model), common.decode_flat(Load, message.load)
    return ReplicaInfo(message.address, message.problem, model, load, _STATE_NAMES.get(message.state, "unavailable"))


def encode_info(info: ServerInfo) -> pb.GenerationInfoResponse:
    return pb.GenerationInfoResponse(
        model=common_pb2.ModelInfo(**vars(info.model)) if info.model.name else None,
        has_chat_template=info.has_chat_template,
        targets=map(_encode_replica, info.targets),
        drafters=map(_encode_replica, info.drafters),
        running=info.running,
        waiting=info.waiting,
        acceptance=pb.Acceptance(**vars(info.acceptance)),
        generated_tokens=info.generated_tokens,
        features=_FEATURES,
        speedup=info.speedup,
        resting=info.resting,
        target_failovers=info.target_failovers,
        draft_failovers=info.draft_failovers,
        names=info.names,
        models=map(encode_info, info.models),
        accepted_by_position=info.accepted_by_position,
    )


def decode_info(message: pb.GenerationInfoResponse) -> ServerInfo:
    return ServerInfo(
        model=common.decode_flat(ModelInfo, message.model),
        has_chat_template=message.has_chat_template,
        targets=tuple(map(_decode_replica, message.targets)),
        drafters=tuple(map(_decode_replica, message.drafters)),
        running=message.running,
        waiting=message.waiting,
        acceptance=common.decode_flat(Acceptance, message.acceptance),
        generated_tokens=message.generated_tokens,
        speedup=common.optional(message, "speedup"),
        resting=message.resting,
        target_failovers=message.target_failovers,
        draft_failovers=message.draft_failovers,
        names=tuple(message.names),
        models=tuple(map(decode_info, message.models)),
        accepted_by_position=tuple(message.accepted_by_position),
    )
