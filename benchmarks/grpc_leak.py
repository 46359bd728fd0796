"""The memory that a gRPC server keeps for each call, with none of Draftwire's code in it. It needs glibc.

python -m benchmarks.grpc_leak
"""

import asyncio
import ctypes
import gc
import multiprocessing
from collections.abc import AsyncIterator
from multiprocessing.connection import Connection
from typing import Any

import grpc

CALLS = 10_000


class MallocInfo(ctypes.Structure):
    _fields_ = (("before", ctypes.c_size_t * 7), ("in_use", ctypes.c_size_t), ("after", ctypes.c_size_t * 2))


async def echo(requests: AsyncIterator[bytes], context: Any) -> None:
    async for request in requests:
        await context.write(request)


async def bytes_in_use(request: bytes, context: Any) -> bytes:
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = MallocInfo
    gc.collect()
    return b"%d" % mallinfo().in_use


def serve(parent: Connection) -> None:
    async def main() -> None:
        handlers = {
            "Echo": grpc.stream_stream_rpc_method_handler(echo),
            "Memory": grpc.unary_unary_rpc_method_handler(bytes_in_use),
        }
        server = grpc.aio.server(handlers=[grpc.method_handlers_generic_handler("Leak", handlers)])
        parent.send(server.add_insecure_port("127.0.0.1:0"))
        await server.start()
        await server.wait_for_termination()

    asyncio.run(main())


async def measure(port: int) -> None:
    async with grpc.aio.insecure_channel(f"127.0.0.1:{port}") as channel:

        async def after_calls(count: int, cancel: bool) -> int:
            for _ in range(count):
                call = channel.stream_stream("/Leak/Echo")()
                await call.write(b"x")
                await call.read()
                if cancel:
                    call.cancel()
                else:
                    await call.done_writing()
                    await call.code()
            await asyncio.sleep(0.5)
            return int(await channel.unary_unary("/Leak/Memory")(b""))

        for name, cancel in (("finished", False), ("cancelled", True)):
            before = await after_calls(1000, cancel)
            kept = await after_calls(CALLS, cancel) - before
            print(f"grpcio {grpc.__version__}: {kept / CALLS:.0f} bytes for each {name} call")


if __name__ == "__main__":
    ours, theirs = multiprocessing.Pipe()
    multiprocessing.get_context("spawn").Process(target=serve, args=(theirs,), daemon=True).start()
    asyncio.run(measure(ours.recv()))
