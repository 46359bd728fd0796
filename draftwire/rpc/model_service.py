"""What the target and draft services have in common: listen, load, serve and drain."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack
from typing import Any, ClassVar, Generic, Protocol, TypeVar

from google.protobuf.message import Message

from draftwire.errors import UnavailableError, require
from draftwire.info import Load
from draftwire.limits import MAX_MESSAGE_BYTES
from draftwire.process.options import ServerOptions
from draftwire.process.program import in_background
from draftwire.process.reporting import Reporter
from draftwire.process.service_metrics import ServiceMetrics
from draftwire.rpc.batch.servicer import BatchServicer, Handler
from draftwire.rpc.channels import KEEPALIVE
from draftwire.rpc.serving import GrpcServer

log = logging.getLogger(__name__)


class Model(Protocol):
    def load(self) -> Load: ...

    def close(self) -> None: ...


M = TypeVar("M", bound=Model)


class ModelServicer(Generic[M]):
    """Answers UNAVAILABLE until its model has loaded, and while no tokens come out of it."""

    service: ClassVar[str]
    max_message_bytes: ClassVar[int] = MAX_MESSAGE_BYTES

    def __init__(self) -> None:
        self.loaded: M | None = None
        self.problem = ""
        self.features = frozenset[str]()  # of the service, to which the model adds its own
        self.metrics = ServiceMetrics(lambda: self.loaded.load() if self.loaded else Load())

    @property
    def model(self) -> M:
        if self.loaded is None:
            raise UnavailableError("it is loading its model")
        if self.problem:
            raise UnavailableError(self.problem)
        return self.loaded

    def add_to(self, server: GrpcServer) -> None:
        raise NotImplementedError

    def carry_in_batches(self, server: GrpcServer, handler: Handler, request_type: type[Message]) -> None:
        BatchServicer(server, handler, request_type)
        self.features |= {"batch"}

    def problems(self) -> AsyncIterator[str] | None:
        """Each change in what keeps the loaded model from working, if anything can."""
        return None


async def read_open(requests: AsyncIterator[Any]) -> Any:
    """The `open` with which a Verify or Propose stream must begin."""
    first = await anext(requests, None)
    require(first is not None and first.HasField("open"), "a stream must begin with an `open` message")
    return getattr(first, "open")  # noqa: B009


async def serve_model(
    servicer: ModelServicer[M],
    load: Callable[[], M],
    name: str,
    listen: str,
    metrics_listen: str | None,
    options: ServerOptions,
    reporter: Reporter,
) -> None:
    """Serve until cancelled."""
    grpc_options = (*KEEPALIVE, ("grpc.max_receive_message_length", servicer.max_message_bytes))
    server = GrpcServer(servicer.service, listen, options, grpc_options)
    servicer.add_to(server)
    servicer.metrics.model_name = lambda: name
    async with AsyncExitStack() as cleanup:
        if metrics_listen:
            await cleanup.enter_async_context(servicer.metrics.served(metrics_listen, options.tls))
        await server.start()
        try:
            reporter.listening(str(server.address))
            servicer.loaded = await in_background(load)
            cleanup.callback(servicer.loaded.close)
            await server.set_serving(True)
            reporter.ready(f"serving {name} on {server.address}")
            await _report_health(servicer, server)
        finally:
            await server.drain()


async def _report_health(servicer: ModelServicer[M], server: GrpcServer) -> None:
    if problems := servicer.problems():
        async for problem in problems:
            servicer.problem = problem
            await server.set_serving(not problem)
            if problem:
                log.error("not serving: %s", problem)
            else:
                log.info("the model works again")
    await asyncio.Future()
