"""The Draft gRPC service."""

from collections.abc import AsyncIterator
from dataclasses import replace
from functools import partial

from draft_service.mapping.servicer import MappingServicer
from draft_service.options import DraftOptions
from draft_service.proposer import Caller, Proposer
from draft_service.selection import assigned, load_drafter
from draftwire.engine.engine import on_this_loop
from draftwire.errors import InvalidRequestError, UnavailableError
from draftwire.limits import MAX_TREE_NODES, MAX_VOCABULARY
from draftwire.process.reporting import Reporter
from draftwire.proposal import Ask, ProposeReply, ProposeRequest
from draftwire.rpc.channels import DRAINING
from draftwire.rpc.model_service import ModelServicer, Stream, serve_model
from draftwire.rpc.serving import Context, GrpcServer, errors_as_status
from draftwire.v1 import draft_pb2 as pb
from draftwire.v1 import draft_pb2_grpc
from draftwire.wire import common
from draftwire.wire import draft as wire


class ProposeStream(Stream[ProposeReply]):
    def __init__(self, proposer: Proposer) -> None:
        super().__init__("Propose")
        self.proposer = proposer
        self.caller = Caller(on_this_loop(self.replies.put))

    def pass_on(self, request: ProposeRequest) -> None:
        for opened in request.opened:
            self.open(opened.sequence)
        self.proposer.engine.call(self.proposer.receive, self.caller, request)
        self.close(request.closed)


class DraftServicer(ModelServicer[Proposer, ProposeStream], draft_pb2_grpc.DraftServicer):
    service = "draftwire.v1.Draft"

    def add_to(self, server: GrpcServer) -> None:
        draft_pb2_grpc.add_DraftServicer_to_server(self, server.grpc)
        MappingServicer(lambda: self.model.drafter).add_to(server)

    async def Info(self, request: pb.DraftInfoRequest, context: Context) -> pb.DraftInfoResponse:
        async with errors_as_status(context):
            return wire.encode_info(replace(self.model.drafter.info, load=self.load()))

    async def Propose(self, requests: AsyncIterator[pb.ProposeRequest], context: Context) -> None:  # type: ignore[override]
        async with errors_as_status(context):
            stream = ProposeStream(self.model)
            try:
                receive = partial(self._receive, stream)
                await self.exchange(stream, requests, context, receive, partial(self._encode, stream))
            finally:
                stream.proposer.engine.call(stream.proposer.hang_up, stream.caller)

    async def PutPromptStates(
        self, requests: AsyncIterator[pb.PutPromptStatesRequest], context: Context
    ) -> pb.PutPromptStatesResponse:
        async with errors_as_status(context):
            async for request in requests:
                sequence = request.hidden_states.sequence
                stream = await self.stream_of(sequence)
                stream.pass_on(ProposeRequest(hidden_states=[(sequence, common.decode_states(request.hidden_states))]))
            return pb.PutPromptStatesResponse()

    def _receive(self, stream: ProposeStream, message: pb.ProposeRequest) -> None:
        errors: common.Errors = {}
        request = wire.decode_request(message, errors)
        request.asks = [_without_bad_trees(ask, errors) for ask in request.asks]
        if self.draining:
            errors |= {each.sequence.id: UnavailableError(DRAINING) for each in request.opened}
        if errors:
            stream.replies.put(ProposeReply(errors=errors))
            request.opened = [each for each in request.opened if each.sequence.id not in errors]
            request.closed += errors
        stream.pass_on(request)

    def _encode(self, stream: ProposeStream, reply: ProposeReply) -> list[pb.ProposeResponse]:
        if reply.errors:  # the caller may have opened such an id again meanwhile, and will take that one for ended
            stream.pass_on(ProposeRequest(closed=list(reply.errors)))
        self.metrics.record_rounds(len(reply.proposals), reply.compute_ms, reply.proposals.trees.nodes)
        return [wire.encode_reply(reply)]


def _without_bad_trees(ask: Ask, errors: common.Errors) -> Ask:
    """The sequences whose `verifying` trees are malformed move from the ask to `errors`."""
    if not ask.verifying or not (faults := ask.verifying.trees.faults(MAX_VOCABULARY, MAX_TREE_NODES)):
        return ask
    for tree, fault in faults.items():
        errors[ask.sequences[tree]] = InvalidRequestError(f"verifying: {fault}")
    sound = ask.verifying.take([tree for tree in range(len(ask.sequences)) if tree not in faults])
    return Ask(sound.sequences, ask.budget, sound)


async def serve_drafter(options: DraftOptions, reporter: Reporter) -> None:
    def load() -> Proposer:
        drafter = assigned(load_drafter(options, reporter), options.target.target_model)
        return Proposer(drafter, options.device.pass_timeout)

    await serve_model(
        DraftServicer(), load, options.model, options.listen, options.metrics_listen, options.server, reporter
    )
