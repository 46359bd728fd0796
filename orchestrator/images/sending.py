"""An image's file goes to a target only when that asks for it, and on a connection that no token has to share."""

import asyncio
from collections.abc import Callable

import grpc

from draftwire.info import TargetInfo
from draftwire.rpc.calls import Ending
from draftwire.v1 import target_pb2
from orchestrator.replicas.pool import Replica

_SENDING_SECONDS = 300.0

_running: set[asyncio.Task[None]] = set()  # the loop holds only weak references to tasks


def send_image(target: Replica[TargetInfo], sequence: int, data: bytes, on_failure: Callable[[Ending], None]) -> None:
    async def send() -> None:
        request = target_pb2.PutImageRequest(sequence=sequence, data=data)
        try:
            await target.bulk_stub.PutImage(request, timeout=_SENDING_SECONDS)
        except grpc.aio.AioRpcError as error:
            on_failure(Ending(error.code().name, error.details() or ""))

    task = asyncio.create_task(send())
    _running.add(task)
    task.add_done_callback(_running.discard)
