"""Whether a model runs on the Triton kernels. This imports no Triton, which most installations lack."""

import logging
import os
import pickle
import subprocess
import sys
from importlib.util import find_spec

import torch

from draftwire.engine.backends.devices import is_before_ampere
from draftwire.engine.backends.shapes import Shapes
from draftwire.process.options import DeviceOptions

log = logging.getLogger(__name__)

_SELF_CHECK = "draftwire.engine.backends.triton.checks.self_check"
_PATIENCE_SECONDS = 600  # nearly all of it for compiling, the first time


def is_interpreted() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


def wants_triton(options: DeviceOptions, device: str) -> bool:
    return options.runner == "triton" or (options.runner == "auto" and device.startswith("cuda"))


def triton_obstacle(options: DeviceOptions, device: str, dtype: torch.dtype, shapes: Shapes) -> str | None:
    """Why the kernels cannot serve on a device that has been opened."""
    if not find_spec("triton"):
        return "Triton is not installed"
    if is_interpreted():
        return None if device == "cpu" else "TRITON_INTERPRET=1 is set, and the interpreter needs --device cpu"
    if not device.startswith("cuda"):
        return f"the device is {device}, and they need a GPU (or TRITON_INTERPRET=1, to be interpreted on the CPU)"
    if is_before_ampere(device):
        return "the GPU is older than Ampere, and Triton does not use its tensor cores"
    log.info("checking the Triton kernels on %s; the first time, that includes compiling them", device)
    failure = run_self_check(shapes, dtype, device, with_graphs=not options.enforce_eager)
    return f"their self-check failed ({failure})" if failure else None


def run_self_check(shapes: Shapes, dtype: torch.dtype, device: str, *, with_graphs: bool) -> str | None:
    """What failed. It has a process of its own, since a stray access leaves the GPU unusable to its process."""
    arguments = pickle.dumps((shapes, dtype, device, with_graphs))
    command = sys.executable, "-P", "-m", _SELF_CHECK
    try:
        result = subprocess.run(command, input=arguments, capture_output=True, timeout=_PATIENCE_SECONDS, check=False)
    except subprocess.TimeoutExpired:
        return f"it had not finished after {_PATIENCE_SECONDS} seconds"
    if not result.returncode:
        return None
    last_words = (result.stdout.strip() or result.stderr.strip()).decode(errors="replace").rpartition("\n")[2]
    return last_words or f"its process ended with status {result.returncode}"
