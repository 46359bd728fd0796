"""A rank other than 0: it loads its shard, and then repeats rank 0's calls for as long as that lives."""

import json
import os
import signal
import sys
import threading
from collections.abc import Callable
from typing import NoReturn

from torch.distributed import TCPStore  # type: ignore[attr-defined]

from draftwire.engine.runners.load_spec import LoadSpec
from draftwire.engine.runners.parallel.group import end_service
from draftwire.engine.runners.parallel.launch import load_shard
from draftwire.engine.runners.parallel.leader import repeat_step
from draftwire.engine.weights.hub import ModelFiles
from draftwire.errors import DraftwireError, first_line
from draftwire.process.options import CapacityOptions, DeviceOptions
from draftwire.process.reporting import configure_logging


def follow(
    model: str, device: DeviceOptions, capacity: CapacityOptions, *, drafter: bool, port: int | None = None
) -> NoReturn:
    """`port` is that of the rank 0 that started this process; without it, torchrun did."""
    configure_logging(f"rank {os.environ['RANK']}", "warning")
    stopping = threading.Event()

    def end(cause: str) -> NoReturn:
        # A rank 0 that has ended, or that is about to because it was told to, has said all there is to say.
        if stopping.wait(1):
            os._exit(0)
        end_service(cause)

    # torchrun signals every rank, but rank 0 needs the others while it drains. A Python handler would not run while
    # this thread waits in a collective, so the signal is heard through a pipe.
    heard, wakeup = os.pipe()
    os.set_blocking(wakeup, False)
    signal.set_wakeup_fd(wakeup)
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda number, frame: None)
    _upon_reading(heard, stopping.set)
    if port:
        _upon_reading(sys.stdin.fileno(), lambda: os._exit(0))
    try:
        spec = LoadSpec(ModelFiles(model, device.revision), device, capacity, drafter)
        loaded, group = load_shard(spec, lambda: TCPStore("127.0.0.1", port) if port else None, end)
        while True:
            repeat_step(loaded.runner, group.broadcast())
    except DraftwireError as error:
        end(str(error))
    except Exception as error:
        end(f"this rank failed ({type(error).__name__}: {first_line(error)})")


def _upon_reading(descriptor: int, action: Callable[[], None]) -> None:
    def wait() -> None:
        os.read(descriptor, 1)
        action()

    threading.Thread(target=wait, daemon=True).start()


if __name__ == "__main__":
    _port, _folder, _settings = sys.argv[1:]
    _device, _capacity, _drafter = json.loads(_settings)
    follow(_folder, DeviceOptions(**_device), CapacityOptions(**_capacity), drafter=_drafter, port=int(_port))
