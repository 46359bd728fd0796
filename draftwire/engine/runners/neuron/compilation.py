"""Compiling a model for Neuron once, and loading it from the cache after that. Not run on Neuron hardware."""

import hashlib
import importlib.metadata
import json
import logging
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from draftwire.engine.backends.devices import choose_dtype
from draftwire.engine.backends.torch.torch_backend import TorchBackend
from draftwire.engine.models.config import DecoderConfig
from draftwire.engine.models.decoder import Decoder
from draftwire.engine.models.family import EMBEDDING
from draftwire.engine.runners.neuron import sdk
from draftwire.engine.runners.neuron.neuron_runner import NeuronRunner
from draftwire.engine.runners.neuron.plan import Plan
from draftwire.engine.running import Order, Running, decoder_fingerprint, decoder_shape
from draftwire.engine.weights.hub import ModelFiles
from draftwire.errors import ConfigError
from draftwire.process.options import CapacityOptions, DeviceOptions
from draftwire.process.program import errors_as_exit
from draftwire.process.reporting import Reporter, configure_logging

log = logging.getLogger(__name__)

_COMPILING_PACKAGES = ("neuronx-distributed-inference", "neuronx-distributed", "torch-neuronx", "neuronx-cc")
_FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
_OUTPUT_FORMAT = 1  # raise it when what the traced model returns changes


@dataclass(frozen=True)
class _Compiled:
    model: Any
    folder: Path
    config: DecoderConfig
    plan: Plan
    dtype: torch.dtype
    fingerprint: str


def load_neuron(order: Order) -> Running:
    compiled = _compile(order)
    compiled.model.load(str(compiled.folder))
    config, plan = compiled.config, compiled.plan
    runner = NeuronRunner(compiled.model, plan, config.vocab_size, config.hidden_size)
    return Running(runner, "neuron", compiled.dtype, compiled.fingerprint, plan.longest, decoder_shape(config))


def compile_command(
    model: str, device: DeviceOptions, capacity: CapacityOptions, max_nodes: int | None = None, *, drafter: bool = False
) -> None:
    configure_logging("compile", "info")
    with errors_as_exit(reporter := Reporter()):
        files = ModelFiles(model, device.revision, reporter.progress)
        print(_compile(Order(files, device, capacity, drafter, max_nodes)).folder)


def _compile(order: Order) -> _Compiled:
    order.files.require_plain("neuron")
    if (family := order.files.config.get("model_type", str)) not in _FAMILIES:
        raise order.files.config.error("model_type", f"'{family}' is not supported; Neuron runs {', '.join(_FAMILIES)}")
    config = order.config()
    plan = Plan.make(order, config)
    sdk.require_sdk()
    checkpoint = order.checkpoint()
    dtype = choose_dtype(order.options, checkpoint.peek(EMBEDDING).dtype)
    model = sdk.build_model(order.files, plan, dtype)
    # NxD Inference skips a tensor that is missing. Loading onto the meta device checks each, and keeps none.
    Decoder(config, checkpoint, TorchBackend(dtype, "meta"))
    fingerprint = decoder_fingerprint(checkpoint.finish(), config)

    # Nor does it check that what it loads was compiled for the configuration at hand.
    inputs = [fingerprint, order.files.config.values, plan.fields(dtype), plan.overrides, plan.taps, _OUTPUT_FORMAT]
    text = json.dumps([*inputs, sdk.platform_target(), _versions()], sort_keys=True, default=str)
    folder = Path(order.options.neuron_cache_dir).expanduser() / hashlib.sha256(text.encode()).hexdigest()[:32]
    if not folder.is_dir():
        log.info("compiling %s into %s, which can take many minutes", order.files.name, folder)
        _compile_into(folder, model)
    return _Compiled(model, folder, config, plan, dtype, fingerprint)


def _compile_into(folder: Path, model: Any) -> None:
    """The folder appears whole or not at all, even if the compiler is interrupted or another process races it."""
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix="partial-", dir=folder.parent) as scratch:
            (partial := Path(scratch, "model")).mkdir()
            model.compile(str(partial))
            partial.rename(folder)
    except OSError as error:
        if not folder.is_dir():
            raise ConfigError(f"cannot compile into --neuron-cache-dir {folder.parent}: {error}") from None


def _versions() -> list[str]:
    return [each.version for name in _COMPILING_PACKAGES for each in importlib.metadata.distributions(name=name)]
