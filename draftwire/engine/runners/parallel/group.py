"""The processes that share a model: how they meet, and how all of them end when one does."""

import json
import logging
import os
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, NoReturn

import torch
from torch import distributed
from torch.distributed import Store, TCPStore  # type: ignore[attr-defined]

from draftwire.errors import ConfigError, first_line
from draftwire.process.ranks import under_torchrun

log = logging.getLogger(__name__)

_HEARTBEAT_SECONDS = 0.5
_SILENCE = timedelta(seconds=60)  # a dead process closes its sockets at once, but a dead host says nothing
_IDLE = timedelta(days=3650)  # between two steps


def end_service(cause: str) -> NoReturn:
    # The other threads may be waiting in a collective that nothing will ever finish.
    log.error("%s, so the service ends", cause)
    os._exit(1)


def place(ranks: int) -> tuple[int, int]:
    """This process's rank, and its number among the ranks on its host."""
    if not under_torchrun():
        return 0, 0
    if (started := int(os.environ["WORLD_SIZE"])) != ranks:
        raise ConfigError(f"--tensor-parallel-size is {ranks}, but torchrun started {started} processes")
    return int(os.environ["RANK"]), int(os.environ.get("LOCAL_RANK", "0"))


def start_followers(ranks: int, arguments: Sequence[str]) -> Store:
    """Start the other ranks on this host, as torchrun would. They are reachable on loopback alone."""
    for library in ("GLOO", "NCCL"):
        os.environ.setdefault(f"{library}_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = TCPStore("127.0.0.1", port, ranks, True, wait_for_workers=False, master_listen_fd=listener.detach())
    for rank in range(1, ranks):
        child = subprocess.Popen(
            [sys.executable, "-P", "-m", "draftwire.engine.runners.parallel.follower", str(port), *arguments],
            stdin=subprocess.PIPE,  # it closes when this process ends, however that comes about
            stdout=subprocess.DEVNULL,
            env=os.environ | {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(ranks)},
            process_group=0,  # Ctrl-C must leave them running while rank 0 drains
        )
        threading.Thread(target=_watch_child, args=(rank, child), daemon=True).start()
    return store


def _watch_child(rank: int, child: "subprocess.Popen[bytes]") -> None:
    end_service(f"rank {rank} ended with status {child.wait()}")


class Group:
    """Tensors go through the default process group. Steps and heartbeats each have a gloo group of their own."""

    def __init__(self, rank: int, ranks: int, device: str, store: Store | None, on_loss: Callable[[str], None]) -> None:
        """Without a store, the ranks meet where torchrun's variables say."""
        self._rank = rank
        self._ranks = ranks
        self._on_loss = on_loss
        try:
            backend = distributed.get_default_backend_for_device(torch.device(device).type)
            backend = "cpu:gloo,neuron:neuron" if backend == "neuron" else backend  # its rows are on the host
            distributed.init_process_group(backend, store=store, rank=rank, world_size=ranks)
            self._steps = distributed.new_group(backend="gloo", timeout=_IDLE)
            self._pulse = distributed.new_group(backend="gloo", timeout=_SILENCE)
        except (RuntimeError, ValueError) as error:
            raise ConfigError(f"the {ranks} ranks could not meet on {device}: {first_line(error)}") from None
        threading.Thread(target=self._beat, name="heartbeat", daemon=True).start()

    def broadcast(self, message: Any = None) -> Any:
        """Rank 0's message."""
        return self._share(message, sender=0)

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value."""
        return [self._share(value, sender) for sender in range(self._ranks)]

    def _share(self, value: Any, sender: int) -> Any:
        """Values travel as JSON. torch's own collectives for objects unpickle them, which can run any code."""
        text = bytearray(json.dumps(value).encode())
        size = torch.tensor([len(text)])
        distributed.broadcast(size, sender, self._steps)
        if self._rank != sender:
            text = bytearray(int(size))
        distributed.broadcast(torch.frombuffer(text, dtype=torch.uint8), sender, self._steps)
        return json.loads(text)

    def _beat(self) -> None:
        try:
            while True:
                distributed.all_reduce(torch.zeros(1), group=self._pulse)
                time.sleep(_HEARTBEAT_SECONDS)
        except RuntimeError as error:
            self._on_loss(f"another rank is gone ({first_line(error)})")
