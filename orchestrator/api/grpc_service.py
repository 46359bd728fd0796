"""The Generation gRPC service."""

import asyncio
from contextlib import aclosing
from dataclasses import replace
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from draftwire.errors import InvalidRequestError
from draftwire.generation import Request
from draftwire.process.telemetry.request_ids import REQUEST_ID, request_id_in
from draftwire.rpc.identity import grpc_client_name
from draftwire.rpc.serving import Context, errors_as_status
from draftwire.v1 import generation_pb2 as pb
from draftwire.wire import generation as wire
from orchestrator.api.body_budget import BodyBudget
from orchestrator.api.request_size import require_short_message
from orchestrator.orchestrator import Orchestrator
from orchestrator.request_record import fresh_request_id, observed_request

SERVICE = "draftwire.v1.Generation"


class GenerationServicer:
    def __init__(self, orchestrator: Orchestrator, bodies: BodyBudget) -> None:
        self._orchestrator = orchestrator
        self._bodies = bodies

    def add_to(self, server: grpc.aio.Server) -> None:
        """Not through the stubs, which would parse a request before its size has been checked."""
        handlers: dict[str, Any] = {
            "Generate": grpc.unary_stream_rpc_method_handler(
                self.Generate, None, pb.GenerateResponse.SerializeToString
            ),
            "Info": grpc.unary_unary_rpc_method_handler(
                self.Info, pb.GenerationInfoRequest.FromString, pb.GenerationInfoResponse.SerializeToString
            ),
        }
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(SERVICE, handlers)])

    async def Generate(self, request: bytes, context: Context) -> None:
        headers: dict[str, Any] = dict(context.invocation_metadata() or ())
        name = request_id_in(headers) or fresh_request_id()
        context.set_trailing_metadata(((REQUEST_ID, name),))
        client = grpc_client_name(context, self._orchestrator.options.front.api_keys())
        async with errors_as_status(context):
            with (
                observed_request(name, headers, self._orchestrator.metrics) as span,
                self._bodies.holding(client) as body,
            ):
                body.grow(len(request))
                decoded = replace(await asyncio.to_thread(_read, request), client=client)
                async with aclosing(self._orchestrator.generate([decoded], name, span=span)) as chunks:
                    async for chunk in chunks:
                        for piece in wire.encode_echo(chunk) if chunk.echo else ():
                            await context.write(piece)
                        await context.write(wire.encode_chunk(chunk))

    async def Info(self, request: pb.GenerationInfoRequest, context: Context) -> pb.GenerationInfoResponse:
        return wire.encode_info(self._orchestrator.info())


def _read(data: bytes) -> Request:
    require_short_message(data)
    try:
        return wire.decode_request(pb.GenerateRequest.FromString(data))
    except DecodeError:
        raise InvalidRequestError("the request is not a GenerateRequest") from None
