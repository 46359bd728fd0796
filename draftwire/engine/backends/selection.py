"""The choice between the native kernels, the Triton kernels and torch."""

import logging
import math
import platform
from dataclasses import replace
from typing import NoReturn

import torch

from draftwire.engine.backends.devices import choose_device, choose_dtype, open_device, usable_cores
from draftwire.engine.backends.neuron_platform import has_native_pytorch, is_neuron
from draftwire.engine.backends.shapes import UNKNOWN_SHAPES, Shapes
from draftwire.engine.backends.torch.static_backend import StaticBackend
from draftwire.engine.backends.torch.torch_backend import TorchBackend
from draftwire.engine.backends.torch.torch_steps import CudaGraphs, Recorder
from draftwire.engine.backends.triton_choice import triton_obstacle, wants_triton
from draftwire.engine.models.layers.ops import Backend
from draftwire.engine.weights.checkpoint import Checkpoint
from draftwire.errors import ConfigError
from draftwire.process.options import DeviceOptions

log = logging.getLogger(__name__)

_WORTH_QUANTIZING = 32 << 20  # smaller weights stay in the processor's cache, where quantizing gains nothing


def choose_backend(
    options: DeviceOptions,
    checkpoint: Checkpoint,
    stored: torch.dtype,
    *,
    drafter: bool,
    shapes: Shapes = UNKNOWN_SHAPES,
) -> Backend:
    """`shapes` are those at which the Triton kernels are checked."""
    device = choose_device(options, drafter=drafter)
    if options.runner == "transformers" or wants_neuron(options, device):
        raise ConfigError(f"{checkpoint.name} is a draft head, which needs the cpu or torch runner: use --device cpu")
    obstacle = _native_obstacle(options, device)
    if not obstacle:
        from draftwire.engine.backends.cpu.cpu_backend import CpuBackend

        quantization, activations = _arithmetic(options, checkpoint, drafter=drafter)
        torch.set_num_threads(1)  # torch's idle threads would spin on the cores that the kernels need
        threads = options.threads or usable_cores()
        dtype, cache_dtype = choose_dtype(options, stored), options.kv_cache_dtype
        return CpuBackend(dtype, quantization, threads, options.kernels, activations, kv_cache_dtype=cache_dtype)
    open_device(device, options, obstacle)
    if options.runner == "auto" and device == "cpu":
        refuse_inexact("native", obstacle)
    dtype = choose_dtype(options, stored, device)
    if wants_triton(options, device):
        shapes = replace(shapes, quantized=checkpoint.quantization != "none", forms=checkpoint.forms())
        if obstacle := triton_obstacle(options, device, dtype, shapes):
            refuse_inexact("Triton", obstacle)
        from draftwire.engine.backends.triton.triton_backend import TritonBackend

        return TritonBackend(dtype, device, choose_recorder(options, device))
    if checkpoint.quantization != "none":
        gib = sum(map(math.prod, checkpoint.shapes.values())) * dtype.itemsize / 2**30
        log.warning("torch expands %s weights to %s, in which they take %.1f GiB", checkpoint.quantization, dtype, gib)
    if is_neuron(device):
        return StaticBackend(dtype, device, options)
    return TorchBackend(dtype, device, choose_recorder(options, device))


def _arithmetic(options: DeviceOptions, checkpoint: Checkpoint, *, drafter: bool) -> tuple[str, str]:
    """How the native back end rounds the weights that are stored as floats, and what it multiplies those by."""
    if checkpoint.quantization != "none":
        stored = f"{checkpoint.name} is already quantized ({checkpoint.quantization})"
        if options.quantization not in ("auto", "none"):
            raise ConfigError(f"{stored}, and is never quantized twice: drop --quantization {options.quantization}")
        if options.activations != "auto":
            raise ConfigError(f"{stored}, which decides its arithmetic: drop --activations")
        return "none", "int8"
    automatic = "int8" if drafter and checkpoint.bytes > _WORTH_QUANTIZING else "none"
    quantization = automatic if options.quantization == "auto" else options.quantization
    if options.activations == "auto":
        return quantization, "int8" if drafter else "int16"
    if quantization == "none":
        raise ConfigError(f"--activations {options.activations} needs --quantization int8 or int4")
    return quantization, options.activations


def refuse_inexact(kernels: str, obstacle: str) -> NoReturn:
    """Only the user may give up exact output, so torch never takes the kernels' place by itself."""
    raise ConfigError(
        f"the {kernels} kernels cannot be used: {obstacle}. --runner torch serves without them, but drafting "
        "and load can then change a token whose logit nearly ties with another"
    )


def wants_neuron(options: DeviceOptions, device: str) -> bool:
    """NxD Inference, as opposed to a Neuron device that torch drives itself."""
    return options.runner == "neuron" or (options.runner == "auto" and device == "neuron" and not has_native_pytorch())


def choose_recorder(options: DeviceOptions, device: str) -> Recorder | None:
    return CudaGraphs(torch.device(device)) if device.startswith("cuda") and not options.enforce_eager else None


def _native_obstacle(options: DeviceOptions, device: str) -> str | None:
    if options.runner in ("torch", "triton"):
        return f"--runner {options.runner} was asked for"
    if device != "cpu":
        return f"the device is {device}"
    try:
        from draftwire.engine.backends.cpu.kernels import _native
    except ImportError:
        return "the native kernels were not built (install gcc or clang, then install Draftwire again)"
    # Without FMA instructions, the portable kernels emulate them, far more slowly than torch runs.
    if options.kernels == "auto" and platform.machine() == "x86_64" and _native.instruction_sets() == ["portable"]:
        return "this processor lacks AVX2 (--kernels portable is exact, but far slower)"
    return None
