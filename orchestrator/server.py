"""The orchestrator as a program: its listeners, its start-up and its draining."""

import asyncio
from contextlib import AsyncExitStack, suppress

from draftwire.errors import ConfigError
from draftwire.limits import IDLE_SECONDS, MAX_REQUEST_BYTES
from draftwire.process.reporting import Reporter
from draftwire.rpc.address import Address
from draftwire.rpc.serving import GrpcServer
from orchestrator.api.body_budget import BodyBudget
from orchestrator.api.grpc_service import SERVICE, GenerationServicer
from orchestrator.options import OrchestratorOptions
from orchestrator.orchestrator import Orchestrator

_GRPC_OPTIONS = (
    ("grpc.max_receive_message_length", MAX_REQUEST_BYTES),
    ("grpc.max_connection_idle_ms", 1000 * IDLE_SECONDS),  # its client connects again for the next call
    # Patient, because a client that is busy elsewhere may be slow to answer a ping.
    ("grpc.keepalive_time_ms", 30_000),
    ("grpc.keepalive_timeout_ms", 30_000),
)


async def serve_orchestrator(options: OrchestratorOptions, reporter: Reporter) -> None:
    """Serve until cancelled."""
    front = options.front
    async with AsyncExitStack() as cleanup:
        server = _grpc_server(options)
        orchestrator = Orchestrator(options)
        cleanup.callback(orchestrator.close)
        # Watching goes on through the drain, since an open stream may still need another target.
        watching = asyncio.create_task(orchestrator.services.watch())
        cleanup.push_async_callback(_stop, watching)
        bodies = BodyBudget()
        GenerationServicer(orchestrator, bodies).add_to(server.grpc)
        where, drains = f"{server.address} (gRPC)", [server.drain]

        async def drain() -> None:
            orchestrator.ready = False
            await asyncio.gather(*(each() for each in drains))

        if front.http:
            from orchestrator.api.http_server import HttpServer  # FastAPI is slow to import

            http = HttpServer(orchestrator, front.http, bodies)
            where += f" and {http.url}"
            drains.append(http.drain)
        await server.start()
        cleanup.push_async_callback(drain)
        reporter.listening(str(server.address))
        running = asyncio.create_task(_run(orchestrator, server, reporter, where))
        cleanup.push_async_callback(_stop, running)
        for task in (await asyncio.wait([watching, running], return_when=asyncio.FIRST_COMPLETED))[0]:
            task.result()


def _grpc_server(options: OrchestratorOptions) -> GrpcServer:
    front = options.front

    def listening_on(address: str) -> GrpcServer:
        return GrpcServer(SERVICE, address, options.server, _GRPC_OPTIONS, front.api_keys())

    try:
        return listening_on(front.listen)
    except ConfigError:
        if not front.any_port_if_taken:
            raise
        return listening_on(str(Address(Address.parse(front.listen).host, 0)))


async def _run(orchestrator: Orchestrator, server: GrpcServer, reporter: Reporter, where: str) -> None:
    await orchestrator.start()
    await server.set_serving(serving := True)
    reporter.ready(f"serving {orchestrator.model_name} on {where}")
    while True:
        await orchestrator.services.wait_for(lambda was=serving: orchestrator.healthy != was, None)  # type: ignore[misc]
        await server.set_serving(serving := orchestrator.healthy)


async def _stop(task: asyncio.Task[None]) -> None:
    if task.cancel():
        with suppress(asyncio.CancelledError):
            await task
