"""What the target and draft services have in common: listen, load, serve and drain."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager
from dataclasses import replace
from typing import ClassVar, Generic, Protocol, TypeVar

from google.protobuf.message import Message
from prometheus_client import make_asgi_app

from draftwire.errors import DraftwireError, OutOfStepError, UnavailableError, first_line, require
from draftwire.info import Load
from draftwire.limits import MAX_MESSAGE_BYTES, MAX_METRICS_CONNECTIONS
from draftwire.process.open_files import share_of_open_files
from draftwire.process.options import ServerOptions, TlsOptions
from draftwire.process.program import in_background
from draftwire.process.reporting import Reporter
from draftwire.process.service_metrics import ServiceMetrics
from draftwire.process.telemetry.request_ids import observed_sequence
from draftwire.rpc.address import Address
from draftwire.rpc.channels import FAILED_TO_START, KEEPALIVE, LOADING
from draftwire.rpc.outbox import Outbox
from draftwire.rpc.security import warn_if_exposed
from draftwire.rpc.serving import Context, GrpcServer
from draftwire.sampling import OpenedSequence

log = logging.getLogger(__name__)


_OPENING_SECONDS = 10.0  # that a call on another connection waits for its sequence to be opened
_POLL_SECONDS = 0.002


class Model(Protocol):
    def load(self) -> Load: ...

    def problems(self) -> AsyncIterator[str] | None:
        """Each change in what keeps it from working, if anything can."""

    def close(self) -> None: ...


Reply = TypeVar("Reply")
Request = TypeVar("Request", bound=Message)


class Stream(Generic[Reply]):
    """One orchestrator's Verify or Propose stream, as the event loop sees it."""

    def __init__(self, name: str) -> None:
        self.replies = Outbox[Reply]()
        self.sequences: dict[int, ExitStack] = {}  # each with what is to be done as it ends
        self._name = name

    def open(self, opened: OpenedSequence) -> None:
        require(opened.id not in self.sequences, f"sequence {opened.id} is open already")
        self.sequences[opened.id] = ending = ExitStack()
        ending.enter_context(observed_sequence(self._name, opened.metadata))

    def close(self, sequences: Iterable[int]) -> None:
        for sequence in sequences:
            if ending := self.sequences.pop(sequence, None):
                ending.close()


M = TypeVar("M", bound=Model)
S = TypeVar("S", bound=Stream)  # type: ignore[type-arg]


class ModelServicer(Generic[M, S]):
    """Answers UNAVAILABLE until its model has loaded, and while no tokens come out of it."""

    service: ClassVar[str]
    max_message_bytes: ClassVar[int] = MAX_MESSAGE_BYTES

    def __init__(self) -> None:
        self.loaded: M | None = None
        self.problem = ""
        self.draining = False  # gRPC then refuses new calls by itself, but not new sequences on an old call
        self.streams: set[S] = set()
        self.metrics = ServiceMetrics(self.load)

    @property
    def model(self) -> M:
        if self.loaded is None:
            raise UnavailableError(self.problem or LOADING)
        if self.problem:
            raise UnavailableError(self.problem)
        return self.loaded

    def add_to(self, server: GrpcServer) -> None:
        raise NotImplementedError

    def load(self) -> Load:
        load = self.loaded.load() if self.loaded else Load()
        return replace(load, open_sequences=sum(len(stream.sequences) for stream in self.streams))

    async def exchange(
        self,
        stream: S,
        requests: AsyncIterator[Request],
        context: Context,
        receive: Callable[[Request], None],
        encode: Callable[[Reply], Iterable[Message]],
    ) -> None:
        """Read requests and write replies, each as they come, until the caller ends the stream or the model fails."""

        async def read() -> None:
            async for request in requests:
                receive(request)

        reader = asyncio.create_task(read())
        reader.add_done_callback(lambda _: stream.replies.close())
        self.streams.add(stream)
        try:
            async for reply in stream.replies:
                for message in encode(reply):
                    await context.write(message)
            # An error comes last, since gRPC loses a status that overtakes a message.
            if not reader.done():
                raise UnavailableError(self.problem or "its model has failed")
            reader.result()
        finally:
            reader.cancel()
            self.streams.remove(stream)
            stream.close(list(stream.sequences))

    async def stream_of(self, sequence: int) -> S:
        """For a call on another connection, which may have overtaken the sequence's opening."""
        for _ in range(int(_OPENING_SECONDS / _POLL_SECONDS)):
            for stream in self.streams:
                if sequence in stream.sequences:
                    return stream
            await asyncio.sleep(_POLL_SECONDS)
        raise OutOfStepError(f"sequence {sequence} is not open")

    async def tell_of_failure(self, error: Exception, seconds: float) -> None:
        """Stay up for a while, so that the orchestrators hear why the model did not load."""
        reason = str(error) if isinstance(error, DraftwireError) else first_line(error)
        self.problem = FAILED_TO_START + reason
        if seconds:
            log.error("%s; exiting in %g seconds", self.problem, seconds)
            await asyncio.sleep(seconds)

    async def report_health(self, server: GrpcServer, model: M) -> None:
        """Run until cancelled."""
        if problems := model.problems():
            async for problem in problems:
                self.problem = problem
                await server.set_serving(not problem)
                if problem:
                    log.error("not serving: %s", problem)
                    for stream in self.streams:
                        stream.replies.close()
                else:
                    log.info("the model works again")
        await asyncio.Future()


async def serve_model(
    servicer: ModelServicer[M, S],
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
            await cleanup.enter_async_context(_metrics_port(servicer.metrics, metrics_listen, options.tls))
        await server.start()
        try:
            reporter.listening(str(server.address))
            try:
                servicer.loaded = await in_background(load)
            except Exception as error:
                await servicer.tell_of_failure(error, options.linger_seconds)
                raise
            cleanup.callback(servicer.loaded.close)
            await server.set_serving(True)
            reporter.ready(f"serving {name} on {server.address}")
            await servicer.report_health(server, servicer.loaded)
        finally:
            servicer.draining = True
            await server.drain()


@asynccontextmanager
async def _metrics_port(metrics: ServiceMetrics, listen: str, tls: TlsOptions) -> AsyncIterator[None]:
    from draftwire.rpc.listener import Listener  # only a service with a metrics port needs uvicorn

    most = min(MAX_METRICS_CONNECTIONS, share_of_open_files(1 / 8))
    app = make_asgi_app(metrics.registry)
    listener = Listener(app, Address.parse(listen), tls, max_connections=most, drain_seconds=0)
    warn_if_exposed(listener.address, tls)
    try:
        yield
    finally:
        await listener.drain()
