"""The Generation gRPC service."""

import asyncio
from contextlib import aclosing
from dataclasses import replace
from typing import Any

from draftwire.process.telemetry.request_ids import REQUEST_ID, request_id_in
from draftwire.rpc.identity import grpc_client_name
from draftwire.rpc.serving import Context, errors_as_status
from draftwire.v1 import generation_pb2 as pb
from draftwire.v1 import generation_pb2_grpc
from draftwire.wire import generation as wire
from orchestrator.api.body_budget import BodyBudget
from orchestrator.orchestrator import Orchestrator
from orchestrator.request_record import fresh_request_id, observed_request


class GenerationServicer(generation_pb2_grpc.GenerationServicer):
    def __init__(self, orchestrator: Orchestrator, bodies: BodyBudget) -> None:
        self._orchestrator = orchestrator
        self._bodies = bodies

    async def Generate(self, request: pb.GenerateRequest, context: Context) -> None:  # type: ignore[override]
        headers: dict[str, Any] = dict(context.invocation_metadata() or ())
        name = request_id_in(headers) or fresh_request_id()
        context.set_trailing_metadata(((REQUEST_ID, name),))
        client = grpc_client_name(context, self._orchestrator.options.front.api_keys())
        async with errors_as_status(context):
            with (
                observed_request(name, headers, self._orchestrator.metrics) as span,
                self._bodies.holding(client) as body,
            ):
                body.grow(request.ByteSize())
                decoded = replace(await asyncio.to_thread(wire.decode_request, request), client=client)
                async with aclosing(self._orchestrator.generate([decoded], name, span=span)) as chunks:
                    async for chunk in chunks:
                        for piece in wire.encode_echo(chunk) if chunk.echo else ():
                            await context.write(piece)
                        await context.write(wire.encode_chunk(chunk))

    async def Info(self, request: pb.GenerationInfoRequest, context: Context) -> pb.GenerationInfoResponse:
        return wire.encode_info(self._orchestrator.info())
