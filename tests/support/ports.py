"""Ports that stay a test's own while nothing listens on them."""

import os
import random
import socket
from contextlib import suppress

# They are below the range from which the system hands out ports, and no two pytest workers have one in common.
_WORKER, _WORKERS = int(os.getenv("PYTEST_XDIST_WORKER", "gw0")[2:]), int(os.getenv("PYTEST_XDIST_WORKER_COUNT", "1"))
_OWN_PORTS = range(12000 + _WORKER, 32000, _WORKERS)
_ports = iter(random.SystemRandom().sample(_OWN_PORTS, len(_OWN_PORTS)))


def free_port():
    for port in _ports:
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise RuntimeError("no port is free")


def free_address():
    return f"127.0.0.1:{free_port()}"
