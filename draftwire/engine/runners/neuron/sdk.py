"""Building NxD Inference's models, with our additions to their graphs. Not run on Neuron hardware."""

import importlib
import logging
from typing import Any

import torch

from draftwire.engine.backends.neuron_platform import AWS_INDEX
from draftwire.engine.runners.neuron import architectures, traced
from draftwire.engine.runners.neuron.fused_head import FusedHead
from draftwire.engine.runners.neuron.plan import Plan
from draftwire.engine.weights.hub import ModelFiles
from draftwire.errors import ConfigError, first_line

PACKAGE = "neuronx_distributed_inference"

_warnings: set[str] = set()


def build_model(files: ModelFiles, plan: Plan, dtype: torch.dtype) -> Any:
    """Neither compiled nor loaded."""
    application, config = _describe(files, plan, dtype)
    additions = [traced.Tapped, traced.TreeVerifying] if plan.trees else [traced.Tapped]
    application._model_cls = _extended(application._model_cls, *additions, taps=plan.taps)
    return application(str(files.folder), config)


def build_fused_model(files: ModelFiles, plan: Plan, dtype: torch.dtype, head: FusedHead) -> Any:
    """Greedy on the device, and with the logits among its outputs, from which the host samples."""
    fusion = {
        "enable_eagle_speculation": True,
        "is_eagle3": head.is_eagle3,
        "on_device_sampling_config": {"do_sample": False},
        "output_logits": True,
    }
    application, config = _describe(files, plan, dtype, **fusion)
    target = _extended(application._model_cls, traced.Eagle3Target) if head.is_eagle3 else application._model_cls

    def head_weights(cls: Any, path: str, config: Any) -> dict[str, torch.Tensor]:
        weights = cls.convert_hf_to_neuron_state_dict(head.state_dict(), config)
        return {f"{cls._FUSED_PREFIX}.{name}": tensor for name, tensor in weights.items()}

    draft = _extended(_application("llama"), get_state_dict=classmethod(head_weights))
    role = {"is_eagle_draft": True, "enable_eagle_draft_input_norm": head.has_input_norm}
    draft_config = draft.get_config_cls()(_neuron_config(draft, plan, dtype, **fusion, **role), **head.fields)
    draft_config.neuron_config.enable_fused_speculation = False  # which its constructor infers from EAGLE
    config.fused_spec_config = _import("models.config").FusedSpecNeuronConfig(target, draft_config, head.name, draft)

    model = application(str(files.folder), config)
    for stage in model.models:  # the constructor takes no other class for the fused model than its own
        stage.model_cls = _extended(stage.model_cls, traced.AcceptedOnHost)
    return model


def require_sdk() -> None:
    _import("models.config")
    logging.getLogger("Neuron").addFilter(_is_news)


def platform_target() -> str:
    """The kind of chip that the compiler will build for."""
    try:
        return str(importlib.import_module("torch_neuronx.utils").get_platform_target())
    except RuntimeError as error:
        hint = "on a host without a Neuron device, name the chip in NEURON_PLATFORM_TARGET_OVERRIDE"
        raise ConfigError(f"{first_line(error)}; {hint}") from None


def _describe(files: ModelFiles, plan: Plan, dtype: torch.dtype, **fields: Any) -> tuple[Any, Any]:
    """The class that compiles and loads the model, and its config."""
    family = architectures.implementation(files, fused_qkv=bool(plan.overrides.get("fused_qkv")))
    application = _application(family)
    load_config = _import("utils.hf_adapter").load_pretrained_config(hf_config=architectures.transformers_config(files))
    neuron_config = _neuron_config(application, plan, dtype, **fields)
    return application, application.get_config_cls()(neuron_config, load_config=load_config)


def _application(family: str) -> Any:
    """A subclass for one model alone, since loading a fused model leaves a prefix on its class."""
    module = _import(f"models.{family}.modeling_{family}")
    return _extended(getattr(module, f"Neuron{family.capitalize()}ForCausalLM"), _FusedBiases)


def _neuron_config(application: Any, plan: Plan, dtype: torch.dtype, **fields: Any) -> Any:
    try:
        neuron_config = application.get_neuron_config_cls()(**(plan.overrides | plan.fields(dtype) | fields))
    except (AssertionError, ValueError, TypeError) as error:
        raise ConfigError(f"NxD Inference refuses this configuration: {first_line(error)}") from None
    unknown = plan.overrides.keys() - vars(neuron_config).keys()  # NeuronConfig itself only logs a warning
    if unknown:
        raise ConfigError(f"--override-neuron-config: NeuronConfig has no field {min(unknown)}")
    return neuron_config


def _is_news(record: logging.LogRecord) -> bool:
    """NxD Inference repeats a warning for every layer of every graph."""
    if record.levelno != logging.WARNING:
        return True
    is_new = record.getMessage() not in _warnings
    _warnings.add(record.getMessage())
    return is_new


def _extended(base: type, *additions: type, **members: Any) -> Any:
    return type(base.__name__, (*additions, base), members)


def _import(module: str) -> Any:
    try:
        return importlib.import_module(f"{PACKAGE}.{module}")
    except ImportError as error:
        raise ConfigError(
            f"--device neuron needs the AWS Neuron SDK ({first_line(error)}). Install it with: "
            f"pip install 'draftwire[neuron]' {AWS_INDEX}"
        ) from None


class _FusedBiases:
    """When NxD Inference fuses a Llama's queries, keys and values, it forgets their biases."""

    @classmethod
    def convert_hf_to_neuron_state_dict(cls, weights: dict[str, torch.Tensor], config: Any) -> dict[str, torch.Tensor]:
        converted: dict[str, torch.Tensor] = super().convert_hf_to_neuron_state_dict(weights, config)  # type: ignore[misc]
        for layer in range(config.num_hidden_layers):
            prefix = f"layers.{layer}.self_attn"
            if config.neuron_config.fused_qkv and f"{prefix}.q_proj.bias" in converted:
                biases = [converted.pop(f"{prefix}.{part}_proj.bias") for part in "qkv"]
                converted[f"{prefix}.Wqkv.bias"] = torch.cat(biases)
        return converted
