"""A container's health check: `python -m draftwire.probe ADDR` exits with 0 if the program there is serving."""

import sys
from typing import Any

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from draftwire.errors import DraftwireError, UnavailableError
from draftwire.rpc.address import Address
from draftwire.rpc.channels import error_from_rpc, open_channel

_TIMEOUT = 5.0


def require_serving(address: str) -> None:
    with open_channel(grpc, address := str(Address.parse(address)), None) as channel:
        stub: Any = health_pb2_grpc.HealthStub(channel)
        try:
            reply = stub.Check(health_pb2.HealthCheckRequest(), timeout=_TIMEOUT)
        except grpc.RpcError as error:
            raise error_from_rpc(error, address) from None
    if reply.status != health_pb2.HealthCheckResponse.SERVING:
        raise UnavailableError(f"{address} is up, but not serving")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit("usage: python -m draftwire.probe ADDR")
    try:
        require_serving(sys.argv[1])
    except DraftwireError as error:
        sys.exit(f"error: {error}")
