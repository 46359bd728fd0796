"""The messages of generation.proto."""

import json

from draftwire import limits
from draftwire.errors import InvalidRequestError, require, require_at_most
from draftwire.generation import Acceptance, Chat, Chunk, Finish, Prompt, ReplicaInfo, Request, ServerInfo, Usage
from draftwire.info import Load, ModelInfo
from draftwire.json_limits import parse_json
from draftwire.sampling import validate_ranges
from draftwire.v1 import common_pb2
from draftwire.v1 import generation_pb2 as pb
from draftwire.wire import common


def encode_request(request: Request) -> pb.GenerateRequest:
    validate_ranges(request.sampling)
    try:
        message = pb.GenerateRequest(
            sampling=common.encode_sampling(request.sampling),
            max_tokens=request.max_tokens,
            stop=request.stop,
            stop_token_ids=request.stop_token_ids,
            ignore_eos=request.ignore_eos,
            n=request.n,
        )
        match request.prompt:
            case str(text):
                message.text = text
            case Chat(messages, kwargs):
                turns = [pb.ChatMessage(**turn) for turn in messages]
                message.chat.CopyFrom(pb.Chat(messages=turns, template_kwargs_json=json.dumps(dict(kwargs))))
            case ids:
                message.token_ids.CopyFrom(pb.TokenIds(ids=ids))
    except (TypeError, ValueError) as error:
        raise InvalidRequestError(f"the request cannot be sent: {error}") from None
    return message


def _decode_prompt(message: pb.GenerateRequest) -> Prompt:
    if message.HasField("token_ids"):
        require_at_most(limits.MAX_SEQUENCE_TOKENS, message.token_ids.ids, "the prompt", "tokens")
        return list(message.token_ids.ids)
    if not message.HasField("chat"):
        return message.text
    require_at_most(limits.MAX_MESSAGES, message.chat.messages, "the chat", "messages")
    kwargs = parse_json(message.chat.template_kwargs_json.encode() or b"{}", "template_kwargs_json")
    require(isinstance(kwargs, dict), "template_kwargs_json must be a JSON object")
    return Chat([{"role": turn.role, "content": turn.content} for turn in message.chat.messages], kwargs)


def decode_request(message: pb.GenerateRequest) -> Request:
    require_at_most(limits.MAX_STOP_STRINGS, message.stop, "stop", "strings")
    require_at_most(limits.MAX_STOP_TOKENS, message.stop_token_ids, "stop_token_ids")
    return Request(
        _decode_prompt(message),
        common.decode_sampling(message.sampling),
        message.max_tokens if message.HasField("max_tokens") else None,
        tuple(message.stop),
        tuple(message.stop_token_ids),
        message.ignore_eos,
        message.n if message.HasField("n") else 1,
    )


def _encode_finish(finish: Finish) -> pb.Finish:
    return pb.Finish(
        reason=pb.FINISH_REASON_STOP if finish.reason == "stop" else pb.FINISH_REASON_LENGTH,
        seed=finish.seed,
        usage=pb.Usage(**vars(finish.usage)),
        acceptance=pb.Acceptance(**vars(finish.acceptance)),
    )


def _decode_finish(message: pb.Finish) -> Finish:
    return Finish(
        "stop" if message.reason == pb.FINISH_REASON_STOP else "length",
        message.seed,
        common.decode_flat(Usage, message.usage),
        common.decode_flat(Acceptance, message.acceptance),
    )


def encode_chunk(chunk: Chunk) -> pb.GenerateResponse:
    return pb.GenerateResponse(
        index=chunk.index,
        text=chunk.text,
        token_ids=chunk.token_ids,
        logprobs=map(common.encode_logprobs, chunk.logprobs),
        drafted_tokens=chunk.drafted_tokens,
        drafted_characters=chunk.drafted_characters,
        finish=_encode_finish(chunk.finish) if chunk.finish else None,
        usage=pb.Usage(**vars(chunk.usage)),
    )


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
    )


def _encode_replica(replica: ReplicaInfo) -> pb.ReplicaInfo:
    return pb.ReplicaInfo(
        address=replica.address,
        problem=replica.problem,
        model=common_pb2.ModelInfo(**vars(replica.model)),
        load=common_pb2.Load(**vars(replica.load)),
    )


def _decode_replica(message: pb.ReplicaInfo) -> ReplicaInfo:
    model, load = common.decode_flat(ModelInfo, message.model), common.decode_flat(Load, message.load)
    return ReplicaInfo(message.address, message.problem, model, load)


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
    )


def decode_info(message: pb.GenerationInfoResponse) -> ServerInfo:
    return ServerInfo(
        common.decode_flat(ModelInfo, message.model),
        message.has_chat_template,
        tuple(map(_decode_replica, message.targets)),
        tuple(map(_decode_replica, message.drafters)),
        message.running,
        message.waiting,
        common.decode_flat(Acceptance, message.acceptance),
        message.generated_tokens,
    )
