import asyncio

import grpc

from draftwire.rpc.calls import Call, Ending
from draftwire.rpc.channels import DRAINING, OWN_STATUS
from draftwire.v1 import target_pb2 as pb
from draftwire.v1 import target_pb2_grpc as rpc


class ShuttingDown(rpc.TargetServicer):
    async def Verify(self, requests, context):
        await context.read()
        await context.abort(grpc.StatusCode.UNAVAILABLE, DRAINING, (OWN_STATUS,))


async def ending_under_writes(stub):
    ended = asyncio.get_running_loop().create_future()
    call = Call(stub.Verify, pb.VerifyRequest, lambda request: request, on_reply=print, on_end=ended.set_result)
    for _ in range(50):
        call.send(pb.VerifyRequest(closed=range(50_000)))
    return await ended


def test_a_stream_that_ends_under_a_write_keeps_its_cause():
    async def endings():
        server = grpc.aio.server()
        rpc.add_TargetServicer_to_server(ShuttingDown(), server)
        port = server.add_insecure_port("127.0.0.1:0")
        await server.start()
        async with grpc.aio.insecure_channel(f"127.0.0.1:{port}") as channel:
            found = {await ending_under_writes(rpc.TargetStub(channel)) for _ in range(3)}
        await server.stop(0)
        return found

    assert asyncio.run(endings()) == {Ending("UNAVAILABLE", DRAINING, chosen=True)}
