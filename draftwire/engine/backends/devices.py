"""Which device a model runs on, in what type, and how much of a GPU's memory the cache gets."""

import importlib
import logging
import os
from collections.abc import Callable
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import proclimits
import torch

from draftwire.engine.backends.topology import physical_cores
from draftwire.errors import ConfigError, first_line
from draftwire.process.options import DeviceOptions

log = logging.getLogger(__name__)

_NVIDIA_DRIVER = Path("/dev/nvidiactl")
_LEAST_DRIVERS = {"12": 525, "13": 580}  # for each major version of CUDA
_PLUGINS = {"npu": "torch_npu", "neuron": "torch_neuronx"}  # importing one teaches torch its device
_TARGET_SHARE = 0.85  # of a GPU, for weights, the largest pass and cache
_DRAFT_CACHE_SHARE = 0.05  # small, because the drafter may have the target beside it
_FREE_SHARE = 0.9  # of the memory that is free, at most: graphs and kernels need the rest


def choose_device(options: DeviceOptions, *, drafter: bool) -> str:
    if options.device != "auto":
        return options.device
    if options.runner in ("cpu", "neuron"):
        return options.runner
    if options.quantization in ("int8", "int4") or options.kernels != "auto":
        return "cpu"
    if torch.cuda.is_available():
        return "cuda"
    _explain_idle_gpu()
    # NeuronCores cannot be shared, and the target has first claim on them.
    if not drafter and Path("/dev/neuron0").exists():
        return "neuron"
    if find_spec("torch_npu") and importlib.import_module("torch_npu").npu.is_available():
        return "npu"
    # Not MPS, which shares the CPU's memory bandwidth and would give up the native kernels' exact bits.
    return "cpu"


@cache
def _explain_idle_gpu() -> None:
    if not _NVIDIA_DRIVER.exists() or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return
    cause = f"torch {torch.__version__} was built without CUDA"
    if torch.version.cuda:
        least = _LEAST_DRIVERS.get(torch.version.cuda.partition(".")[0])
        driver = f"driver {least} or later" if least else "a driver that is as new"
        cause = f"torch was built for CUDA {torch.version.cuda}, which needs {driver} (nvidia-smi shows this one's)"
    log.warning("this machine has an NVIDIA driver, but torch can use no GPU: %s", cause)


def is_before_ampere(device: str) -> bool:
    """Of a device that has been opened."""
    return device.startswith("cuda") and not torch.version.hip and torch.cuda.get_device_capability(device) < (8, 0)


def open_device(device: str, options: DeviceOptions, obstacle: str) -> None:
    """Check that torch can compute there. `obstacle` says why the native kernels are not used."""
    if options.runner == "cpu" or options.quantization in ("int8", "int4"):
        wish = "--runner cpu" if options.runner == "cpu" else f"--quantization {options.quantization}"
        raise ConfigError(f"{wish} needs the native CPU runner, but {obstacle}")
    if options.activations != "auto":
        raise ConfigError(f"--activations needs the native CPU runner, but {obstacle}")
    refuse_cache_dtype(options, obstacle)
    try:
        if plugin := _PLUGINS.get(device.partition(":")[0]):
            importlib.import_module(plugin)
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ConfigError(f"cannot use --device {device}: {first_line(error)}") from None
    # cuDNN's attention builds a plan for each new shape, and may not take keys that are shared by a stride of zero.
    torch.backends.cuda.enable_cudnn_sdp(False)
    torch.set_num_threads(options.threads or usable_cores())


def refuse_cache_dtype(options: DeviceOptions, obstacle: str) -> None:
    """For every runner but the native one."""
    if options.kv_cache_dtype != "auto":
        raise ConfigError(f"--kv-cache-dtype {options.kv_cache_dtype} needs the native CPU runner, but {obstacle}")


def choose_dtype(options: DeviceOptions, stored: torch.dtype, device: str = "cpu") -> torch.dtype:
    if options.dtype != "auto":
        named: torch.dtype = getattr(torch, options.dtype)
        return named
    if stored == torch.bfloat16 and is_before_ampere(device):
        log.warning("%s is older than Ampere and has no bfloat16 arithmetic, so the model runs in float16", device)
        return torch.float16
    return stored if stored.itemsize == 2 else torch.float32


def uses_host_memory(device: torch.device) -> bool:
    return device.type in ("cpu", "mps")


def gpu_cache_bytes(
    options: DeviceOptions, device: torch.device, measure_pass: Callable[[], int], *, drafter: bool
) -> int:
    """Now that the weights are loaded. `measure_pass` gives the memory that the largest pass takes beside them."""
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    weights = torch.cuda.memory_reserved(device)
    working = measure_pass()
    torch.cuda.empty_cache()
    if drafter and options.gpu_memory_utilization is None:
        allowed = total * _DRAFT_CACHE_SHARE
    else:
        share = _TARGET_SHARE if options.gpu_memory_utilization is None else options.gpu_memory_utilization
        allowed = total * share - weights - working
    return int(min(allowed, free * _FREE_SHARE - working))


def peak_gpu_bytes(device: torch.device, work: Callable[[], object]) -> int:
    """The most that torch takes from the device for this work, with what its allocator loses between tensors."""
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_reserved(device)
    work()
    return torch.cuda.max_memory_reserved(device) - before


def usable_cores() -> int:
    """Physical cores, within this process's affinity and its container's CPU quota."""
    cores = physical_cores()
    if quota := proclimits.get_cpu_limit():
        cores = min(cores, int(quota))
    return max(cores, 1)
