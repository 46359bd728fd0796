"""Heads whose config.json is a plain transformers one: original EAGLE and EAGLE-3, SpecForge, AngelSlim and z-lab."""

from collections.abc import Collection

from draft_service.checkpoints.fields import read_layer_fields
from draft_service.drafters.base.method import architecture
from draft_service.drafters.base.spec import AUX_KEY, HeadSpec
from draft_service.drafters.table import METHODS
from draftwire.engine.weights.settings import Settings


def read(config: Settings, tensors: Collection[str] | None) -> HeadSpec | None:
    """`tensors` is None when there is only the config."""
    wrapped = config.get("model_type", str, "") == "eagle" and "model" in config
    if wrapped:
        config = config.section("model")
    if tensors is None:
        claims = (each for each in METHODS.values() if each.claims_config(config))
        method = next(claims, METHODS["eagle"] if wrapped else None)
    else:
        method = next((each for each in METHODS.values() if each.claims_tensors(config, tensors)), None)
    if method is None:
        return None
    nested = config.section(method.flat_section)
    spec = HeadSpec(method.name, "vLLM's EAGLE wrapper" if wrapped else _publisher(config, nested, method.name), config)
    if tensors is None and method.name == "eagle" and not wrapped:
        spec.notes.append("this may be a language model of one layer instead: only the tensors can tell")
    options = config.updated(nested.values)
    method.read_flat(spec, options, nested)
    if spec.format == "SpecForge" and "norm_output" in options:
        spec.notes.append("SpecForge's trainer and vLLM read norm_output differently; try --no-norm-output too")
    return read_layer_fields(spec, options)


def _publisher(config: Settings, nested: Settings, method: str) -> str:
    name = architecture(config)
    # NVIDIA's files have SpecForge's architecture name, but nest more options.
    if name == "LlamaForCausalLMEagle3" and nested.values.keys() <= {AUX_KEY, "use_aux_hidden_state"}:
        return "SpecForge"
    if name == "Eagle3LlamaForCausalLM":
        return "AngelSlim"
    return "original" if name.endswith("ForCausalLM") and method in ("eagle", "eagle3") else "flat"
