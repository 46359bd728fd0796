"""What a server logs when a call goes wrong."""

import asyncio

import grpc

from draftwire.process.options import ServerOptions
from draftwire.rpc.serving import GrpcServer, errors_as_status
from tests.support.cluster import ANY_PORT

MESSAGE = bytes(1 << 20)  # more than a client that does not read will take
SMALL_WINDOW = [("grpc.http2.lookahead_bytes", 1024), ("grpc.http2.bdp_probe", 0)]


async def serve_calls(send, calls, leave):
    """Serves `send(context)` to clients that read nothing or, if they `leave`, read one message and cancel."""
    ended = asyncio.Semaphore(0)

    async def handle(request, context):
        asyncio.current_task().add_done_callback(lambda _: ended.release())
        async with errors_as_status(context):
            await context.write(b"first")
            await send(context)

    server = GrpcServer("Test", ANY_PORT, ServerOptions(drain_seconds=0), ())
    methods = {"Call": grpc.unary_stream_rpc_method_handler(handle)}
    server.grpc.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("Test", methods)])
    await server.start()
    async with grpc.aio.insecure_channel(str(server.address), SMALL_WINDOW) as channel:
        for _ in range(calls):
            call = channel.unary_stream("/Test/Call")(b"")
            if leave:
                assert await call.read() == b"first"
                call.cancel()
            await ended.acquire()
    await server.drain()


def test_a_client_that_leaves_during_a_reply_is_not_logged_as_an_error(own_log):
    asyncio.run(serve_calls(lambda context: context.write(MESSAGE), calls=20, leave=True))
    assert not own_log.text


def test_a_send_that_grpc_refuses_is_logged(caplog):
    async def two_at_once(context):
        await asyncio.gather(context.write(MESSAGE), context.write(MESSAGE))

    asyncio.run(serve_calls(two_at_once, calls=1, leave=False))
    assert "TOO_MANY_OPERATIONS" in caplog.text
