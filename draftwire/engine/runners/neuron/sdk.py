"""Building an NxD Inference model that returns hidden states beside its logits. Not run on Neuron hardware."""

import importlib
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import transformers

from draftwire.engine.runners.neuron.plan import Plan
from draftwire.engine.weights.hub import ModelFiles
from draftwire.errors import ConfigError, first_line
from draftwire.hidden_states import FINAL_NORM

PACKAGE = "neuronx_distributed_inference"


def build_model(files: ModelFiles, plan: Plan, dtype: torch.dtype) -> Any:
    """Neither compiled nor loaded. Its `logits` are [batch, numbers]: the logits, then [positions, taps, width]."""
    family = files.config.get("model_type", str)
    model_class = getattr(_import(f"models.{family}.modeling_{family}"), f"Neuron{family.capitalize()}ForCausalLM")
    try:
        neuron_config = model_class.get_neuron_config_cls()(**plan.fields(dtype), **plan.overrides)
    except (AssertionError, ValueError, TypeError) as error:
        raise ConfigError(f"NxD Inference refuses this configuration: {first_line(error)}") from None
    # NeuronConfig itself only logs a warning.
    if unknown := sorted(plan.overrides.keys() - vars(neuron_config).keys()):
        raise ConfigError(f"--override-neuron-config: NeuronConfig has no field {unknown[0]}")
    load_config = _import("utils.hf_adapter").load_pretrained_config(hf_config=_transformers_config(files))
    config = model_class.get_config_cls()(neuron_config, load_config=load_config)
    inner = type(model_class._model_cls.__name__, (_Tapped, model_class._model_cls), {"taps": plan.taps})
    return type(model_class.__name__, (model_class,), {"_model_cls": inner})(str(files.folder), config)


def require_sdk() -> None:
    _import("models.config")


def platform_target() -> str:
    """The kind of chip that the compiler will build for."""
    try:
        return str(importlib.import_module("torch_neuronx.utils").get_platform_target())
    except RuntimeError as error:
        hint = "on a host without a Neuron device, name the chip in NEURON_PLATFORM_TARGET_OVERRIDE"
        raise ConfigError(f"{first_line(error)}; {hint}") from None


def _import(module: str) -> Any:
    try:
        return importlib.import_module(f"{PACKAGE}.{module}")
    except ImportError as error:
        raise ConfigError(
            f"--device neuron needs the AWS Neuron SDK ({first_line(error)}). Install it with: "
            "pip install 'draftwire[neuron]' --extra-index-url https://pip.repos.neuron.amazonaws.com"
        ) from None


def _transformers_config(files: ModelFiles) -> Any:
    config = transformers.AutoConfig.from_pretrained(files.folder)
    # transformers 4.57 would not see the RoPE of a config that version 5 saved, and would use its default base.
    rope = files.config.section("rope_scaling" if "rope_scaling" in files.config else "rope_parameters")
    kind = rope.get("rope_type", str, rope.get("type", str, "default"))
    if kind != "default" and (kind, config.model_type) != ("llama3", "llama"):
        raise rope.error("rope_type", f"'{kind}' is not implemented by NxD Inference for this architecture")
    if "rope_parameters" in files.config and transformers.__version__.startswith("4."):
        config.rope_theta = files.config.section("rope_parameters").positive("rope_theta", config.rope_theta)
        config.rope_scaling = None if kind == "default" else rope.values
    return config


class _Tapped(torch.nn.Module):
    """Goes in front of the class that is traced. NxD Inference hands on only its first output, so all is put there."""

    taps: Sequence[int]
    layers: Any
    norm: Any
    vocab_size: int

    def forward(self, *arguments: Any, **options: Any) -> list[torch.Tensor]:
        states: dict[int, torch.Tensor] = {}

        def keep(tap: int, module: torch.nn.Module, inputs: Sequence[torch.Tensor], output: torch.Tensor) -> None:
            states[tap] = output if tap == FINAL_NORM else inputs[0]

        modules = [*self.layers, self.norm]  # the last is both what reads tap N and what gives FINAL_NORM
        hooks = [modules[tap].register_forward_hook(partial(keep, tap)) for tap in self.taps]
        try:
            logits, *cache = super().forward(*arguments, **options)
        finally:
            for hook in hooks:
                hook.remove()
        parts = [logits[:, :, : self.vocab_size]]  # the head may be padded
        if self.taps:
            parts.append(torch.stack([states[tap] for tap in self.taps], dim=2).float())
        return [torch.cat([part.flatten(1) for part in parts], dim=1), *cache]
