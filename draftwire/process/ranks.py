"""Which rank of a tensor-parallel service this process is. It imports no torch, so that a command can ask at once."""

import os

from draftwire.process.options import DeviceOptions


def under_torchrun() -> bool:
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ


def is_follower(device: DeviceOptions) -> bool:
    """Rank 0 serves, and the others follow it."""
    return device.tensor_parallel_size > 1 and under_torchrun() and os.environ["RANK"] != "0"
