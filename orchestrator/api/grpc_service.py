"""The Generation gRPC service."""

import asyncio
from contextlib import aclosing

from draftwire.rpc.serving import Context, errors_as_status
from draftwire.v1 import generation_pb2 as pb
from draftwire.v1 import generation_pb2_grpc
from draftwire.wire import generation as wire
from orchestrator.orchestrator import Orchestrator


class GenerationServicer(generation_pb2_grpc.GenerationServicer):
    def __init__(self, orchestrator: Orchestrator) -> None:
        self._orchestrator = orchestrator

    async def Generate(self, request: pb.GenerateRequest, context: Context) -> None:  # type: ignore[override]
        async with errors_as_status(context):
            decoded = await asyncio.to_thread(wire.decode_request, request)
            async with aclosing(self._orchestrator.generate([decoded])) as chunks:
                async for chunk in chunks:
                    for piece in wire.encode_echo(chunk):
                        await context.write(piece)
                    await context.write(wire.encode_chunk(chunk))

    async def Info(self, request: pb.GenerationInfoRequest, context: Context) -> pb.GenerationInfoResponse:
        return wire.encode_info(self._orchestrator.info())
