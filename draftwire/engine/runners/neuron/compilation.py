"""Compiling a model for Neuron once, and loading it from the cache after that. Not run on Neuron hardware."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from draftwire.engine.backends.devices import choose_dtype
from draftwire.engine.backends.neuron_platform import NXD_INFERENCE, has_native_pytorch, installed_release
from draftwire.engine.backends.torch.torch_backend import TorchBackend
from draftwire.engine.models.decoder import Decoder
from draftwire.engine.models.family import EMBEDDING
from draftwire.engine.models.layers.config import DecoderConfig
from draftwire.engine.runners.load_spec import LoadedRunner, LoadSpec, decoder_fingerprint, decoder_shape
from draftwire.engine.runners.neuron import architectures, sdk
from draftwire.engine.runners.neuron.folders import FirstFormatPlan, compile_into, folder_for
from draftwire.engine.runners.neuron.fused_head import FusedHead
from draftwire.engine.runners.neuron.fused_runner import FusedRunner
from draftwire.engine.runners.neuron.neuron_runner import NeuronRunner
from draftwire.engine.runners.neuron.plan import Plan
from draftwire.engine.weights.hub import ModelFiles
from draftwire.errors import ConfigError
from draftwire.process.options import CapacityOptions, DeviceOptions
from draftwire.process.program import errors_as_exit
from draftwire.process.reporting import Reporter, configure_logging

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Compiled:
    model: Any
    folder: Path
    config: DecoderConfig
    plan: Plan
    dtype: torch.dtype
    fingerprint: str


def load_neuron(spec: LoadSpec) -> LoadedRunner:
    compiled = _compile(spec)
    compiled.model.load(str(compiled.folder))
    config, plan = compiled.config, compiled.plan
    runner_class = FusedRunner if spec.fused_draft_model else NeuronRunner
    runner = runner_class(compiled.model, plan, config.vocab_size, config.hidden_size)
    return LoadedRunner(runner, "neuron", compiled.dtype, compiled.fingerprint, plan.longest, decoder_shape(config))


def compile_command(
    model: str,
    device: DeviceOptions,
    capacity: CapacityOptions,
    max_nodes: int | None = None,
    *,
    drafter: bool = False,
    fused_draft_model: str | None = None,
) -> None:
    configure_logging("compile", "info")
    reporter = Reporter()
    with errors_as_exit(reporter):
        if device.runner != "neuron" and has_native_pytorch():
            raise ConfigError("compile is for NxD Inference; native PyTorch compiles when the service starts")
        files = ModelFiles(model, device.revision, reporter.progress)
        print(
            _compile(LoadSpec(files, device, capacity, drafter, max_nodes, fused_draft_model=fused_draft_model)).folder
        )


def _compile(spec: LoadSpec) -> _Compiled:
    config, plan = _checked(spec)
    head = _fused_head(spec, config, plan)
    checkpoint = spec.checkpoint()
    dtype = choose_dtype(spec.options, checkpoint.peek(EMBEDDING).dtype)
    # NxD Inference skips a tensor that is missing. Loading onto the meta device checks each, and keeps none.
    Decoder(config, checkpoint, TorchBackend(dtype, "meta"))
    if head:
        head.borrow(checkpoint)
    fingerprint = decoder_fingerprint(checkpoint.finish(), config)

    identity = [fingerprint, spec.files.config.values, *([head.fingerprint, head.fields] if head else [])]
    plan, folder = _find_folder(spec.options.neuron_cache_dir, identity, plan, dtype, config.vocab_size)
    model = sdk.build_fused_model(spec.files, plan, dtype, head) if head else sdk.build_model(spec.files, plan, dtype)
    if not folder.is_dir():
        log.info("compiling %s into %s, which can take many minutes", spec.files.name, folder)
        compile_into(folder, model)
    return _Compiled(model, folder, config, plan, dtype, fingerprint)


def _checked(spec: LoadSpec) -> tuple[DecoderConfig, Plan]:
    """All that can be refused before any weights are downloaded."""
    spec.files.require_plain("neuron")
    architectures.require_family(spec.files)
    config = spec.config()
    architectures.require_supported(spec.files, config)
    plan = Plan.make(spec, config)
    sdk.require_sdk()
    return config, plan.for_platform(sdk.platform_target(), installed_release(NXD_INFERENCE))


def _fused_head(spec: LoadSpec, target: DecoderConfig, plan: Plan) -> FusedHead | None:
    if not spec.fused_draft_model:
        return None
    head = FusedHead(ModelFiles(spec.fused_draft_model, None, spec.files.progress), target, plan.cores)
    log.info("%s is fused with the target, and drafts %d tokens in each round", head.name, plan.width - 1)
    return head


def _find_folder(cache: str, identity: list[Any], plan: Plan, dtype: torch.dtype, vocab_size: int) -> tuple[Plan, Path]:
    """One in the first format will do, because compiling again takes many minutes."""
    folder = folder_for(cache, identity, plan, dtype)
    first_plan = FirstFormatPlan.like(plan)
    first_folder = folder_for(cache, identity, first_plan, dtype)
    if folder.is_dir() or not first_folder.is_dir():
        return plan, folder
    if vocab_size % plan.cores:
        log.warning("%s is not used, since its graphs blank the logits of the last token ids", first_folder)
        return plan, folder
    if plan.trees:
        log.warning("%s verifies only chains; delete it to have one compiled that verifies trees", first_folder)
    return first_plan, first_folder
