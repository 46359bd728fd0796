"""The Target gRPC service."""

from collections.abc import AsyncIterator, Iterator
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from draftwire.chat.image_marks import NO_IMAGES
from draftwire.engine.engine import on_this_loop
from draftwire.errors import InvalidRequestError, OutOfStepError, UnavailableError, require, require_at_most
from draftwire.hidden_states import HiddenStates
from draftwire.info import TargetInfo
from draftwire.limits import MAX_IMAGES, MAX_TREE_NODES, MAX_VERIFY_BYTES
from draftwire.process.reporting import Reporter
from draftwire.rpc.channels import DRAINING
from draftwire.rpc.model_service import ModelServicer, Stream, serve_model
from draftwire.rpc.outbox import Outbox
from draftwire.rpc.serving import Context, GrpcServer, errors_as_status
from draftwire.v1 import target_pb2 as pb
from draftwire.v1 import target_pb2_grpc
from draftwire.verification import VerifyOpen, VerifyReply, VerifyRequest
from draftwire.wire import common
from draftwire.wire import target as wire
from target_service.caller import Caller
from target_service.options import TargetOptions

if TYPE_CHECKING:
    from target_service.target import Target


class VerifyStream(Stream[VerifyReply]):
    def __init__(self, target: "Target") -> None:
        super().__init__("Verify")
        self.target = target
        self.caller = Caller(on_this_loop(self.replies.put), on_this_loop(self.put_prompt_states))
        self.prompt_states: dict[int, Outbox[HiddenStates]] = {}

    def pass_on(self, request: VerifyRequest) -> None:
        for each in request.opened:
            self.open(each.sequence)
            if each.prompt_states:
                self.expect_prompt_states(each.sequence.id)
        self.target.receive(self.caller, request)
        self.close(request.closed)

    def expect_prompt_states(self, sequence: int) -> None:
        self.prompt_states[sequence] = Outbox()
        self.sequences[sequence].callback(lambda: self.prompt_states.pop(sequence).close())

    def put_prompt_states(self, sequence: int, states: HiddenStates | None) -> None:
        if sequence not in self.prompt_states:
            return
        if states:
            self.prompt_states[sequence].put(states, len(states.data))
        else:
            self.prompt_states[sequence].close()


class TargetServicer(ModelServicer["Target", VerifyStream], target_pb2_grpc.TargetServicer):
    service = "draftwire.v1.Target"
    max_message_bytes = MAX_VERIFY_BYTES

    def add_to(self, server: GrpcServer) -> None:
        target_pb2_grpc.add_TargetServicer_to_server(self, server.grpc)

    async def Info(self, request: pb.TargetInfoRequest, context: Context) -> pb.TargetInfoResponse:
        async with errors_as_status(context):
            # Health follows only at the watchdog's next tick. By then a request that was sent away could be back.
            if problem := self.model.problem:
                raise UnavailableError(problem)
            return wire.encode_info(replace(self.model.info, load=self.load(), uptime_seconds=self.model.uptime))

    async def GetTokenizer(self, request: pb.GetTokenizerRequest, context: Context) -> None:  # type: ignore[override]
        async with errors_as_status(context):
            for part in wire.encode_tokenizer(self.model.tokenizer):
                await context.write(part)

    async def Verify(self, requests: AsyncIterator[pb.VerifyRequest], context: Context) -> None:  # type: ignore[override]
        async with errors_as_status(context):
            stream = VerifyStream(self.model)
            try:
                receive = partial(self._receive, stream)
                await self.exchange(stream, requests, context, receive, partial(self._encode, stream))
            finally:
                stream.target.hang_up(stream.caller)

    async def GetPromptStates(self, request: pb.GetPromptStatesRequest, context: Context) -> None:  # type: ignore[override]
        async with errors_as_status(context):
            stream = await self.stream_of(request.sequence)
            require(request.sequence in stream.prompt_states, "the sequence was not opened with prompt_states")
            async for states in stream.prompt_states[request.sequence]:
                await context.write(
                    pb.GetPromptStatesResponse(hidden_states=common.encode_states(request.sequence, states))
                )

    async def GetImageLayouts(self, request: pb.GetImageLayoutsRequest, context: Context) -> pb.GetImageLayoutsResponse:
        async with errors_as_status(context):
            require_at_most(MAX_IMAGES, request.sizes, "the request", "images")
            return wire.encode_layouts(self.model.image_layouts((size.width, size.height) for size in request.sizes))

    async def PutImage(self, request: pb.PutImageRequest, context: Context) -> pb.PutImageResponse:
        async with errors_as_status(context):
            stream = await self.stream_of(request.sequence)
            await stream.target.put_image(stream.caller, request.sequence, request.data)
            return pb.PutImageResponse()

    def _receive(self, stream: VerifyStream, message: pb.VerifyRequest) -> None:
        errors: common.Errors = {}
        request = wire.decode_request(message, errors)
        self._check(request, stream.target.info, errors)
        if errors:
            stream.replies.put(VerifyReply(errors=errors))
            request.opened = [each for each in request.opened if each.sequence.id not in errors]
            request.closed += errors
            sound = [index for index, each in enumerate(request.proposals.sequences) if each not in errors]
            request.proposals = request.proposals.take(sound)
        stream.pass_on(request)

    def _check(self, request: VerifyRequest, info: TargetInfo, errors: common.Errors) -> None:
        """Each fault is put down to the sequence that it is about. The others in the message are not harmed."""
        proposals = request.proposals
        faults = proposals.trees.faults(info.model.vocab_size, MAX_TREE_NODES, chains_only=not info.trees)
        for tree, fault in faults.items():
            errors[proposals.sequences[tree]] = InvalidRequestError(fault)
        for opened in request.opened:
            with common.blaming([opened.sequence.id], errors):
                if self.draining:
                    raise UnavailableError(DRAINING)
                _validate_opening(opened, info)
                require(self.model.tokenizer.image_marker or not opened.sequence.opening.images, NO_IMAGES)
        for sequence, indices in request.wanted_states.items():
            with common.blaming([sequence], errors):
                indices.validate(info.model.layers)

    def _encode(self, stream: VerifyStream, reply: VerifyReply) -> Iterator[pb.VerifyResponse]:
        if reply.errors:  # the caller may have opened such an id again meanwhile, and will take that one for ended
            stream.pass_on(VerifyRequest(closed=list(reply.errors)))
        if reply.result and reply.result.timing:
            verified = reply.result.verified
            self.metrics.record_rounds(len(verified), reply.result.timing.compute_ms, verified.trees.nodes)
        return wire.encode_reply(reply)


def _validate_opening(opened: VerifyOpen, info: TargetInfo) -> None:
    opening, model = opened.sequence.opening, info.model
    if opened.output_fingerprint not in ("", info.output_fingerprint):
        raise OutOfStepError("this target is not the one that the sequence began on, and would change its text")
    require(
        max(opening.max_length, len(opening.tokens) + 1) <= model.max_model_len,
        f"a sequence of {len(opening.tokens)} tokens growing to {opening.max_length} does not fit "
        f"the context of {model.max_model_len}",
    )
    opening.validate(model.vocab_size)


async def serve_target(options: TargetOptions, reporter: Reporter) -> None:
    def load() -> "Target":
        from target_service.target import Target  # imports torch, which takes seconds: the port is bound first

        return Target(options, reporter.progress)

    name = (*options.served_names(), options.model)[0]
    await serve_model(TargetServicer(), load, name, options.listen, options.metrics_listen, options.server, reporter)
