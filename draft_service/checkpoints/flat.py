"""Heads whose config.json is a plain transformers one: original EAGLE and EAGLE-3, SpecForge, AngelSlim and z-lab."""

from collections.abc import Collection

from draft_service.checkpoints.spec import HeadSpec, Method, read_layer_fields
from draftwire.engine.weights.settings import Settings

_AUX_KEY = "eagle_aux_hidden_state_layer_ids"


def read(config: Settings, tensors: Collection[str] | None) -> HeadSpec | None:
    """`tensors` is None when there is only the config."""
    if wrapped := config.get("model_type", str, "") == "eagle" and "model" in config:
        config = config.section("model")
    method = _method_by_config(config, wrapped) if tensors is None else _method_by_tensors(config, tensors)
    if method is None:
        return None
    nested = config.section("dflash_config" if method == "dflash" else "eagle_config")
    spec = HeadSpec(method, "vLLM's EAGLE wrapper" if wrapped else _publisher(config, nested, method), config)
    if tensors is None and method == "eagle" and not wrapped:
        spec.notes.append("this may be a language model of one layer instead: only the tensors can tell")
    options = config.updated(nested.values)
    if method == "dflash":
        spec.aux_layers = tuple(k + 1 for k in options.ids("target_layer_ids"))
        spec.aux_count, spec.window_sees_block = len(spec.aux_layers) or 3, True
    elif method != "eagle" and options.get("use_aux_hidden_state", bool, True):
        _read_aux_layers(spec, options.ids(_AUX_KEY) or options.ids("aux_hidden_state_layer_ids"), _AUX_KEY in nested)
    if spec.format == "SpecForge" and "norm_output" in options:
        spec.notes.append("SpecForge's trainer and vLLM read norm_output differently; try --no-norm-output too")
    return read_layer_fields(spec, options)


def _method_by_tensors(config: Settings, tensors: Collection[str]) -> Method | None:
    names = {name.removeprefix("model.") for name in tensors}
    if "dflash_config" in config:
        return "dflash"
    if "mask_hidden" in names:
        return "peagle"
    if "layers.0.hidden_norm.weight" in names or any(name.startswith("midlayer.") for name in names):
        return "peagle" if _method_by_config(config, False) == "peagle" else "eagle3"
    is_language_model = "norm.weight" in names or "layers.0.self_attn.q_proj.weight" not in tensors
    return "eagle" if "fc.weight" in names or not is_language_model else None


def _method_by_config(config: Settings, wrapped: bool) -> Method | None:
    architecture = _architecture(config).lower()
    if "dflash_config" in config:
        return "dflash"
    if "peagle" in architecture or "ptd_token_id" in config or "pard_token" in config:
        return "peagle"
    if "eagle3" in architecture or "draft_vocab_size" in config or "eagle_config" in config:
        return "eagle3"
    return "eagle" if wrapped or config.get("num_hidden_layers", int, 0) == 1 else None


def _architecture(config: Settings) -> str:
    return " ".join(map(str, config.get("architectures", list, [])))


def _publisher(config: Settings, nested: Settings, method: Method) -> str:
    architecture = _architecture(config)
    # NVIDIA's files have SpecForge's architecture name, but nest more options.
    if architecture == "LlamaForCausalLMEagle3" and nested.values.keys() <= {_AUX_KEY, "use_aux_hidden_state"}:
        return "SpecForge"
    if architecture == "Eagle3LlamaForCausalLM":
        return "AngelSlim"
    return "original" if architecture.endswith("ForCausalLM") and method in ("eagle", "eagle3") else "flat"


def _read_aux_layers(spec: HeadSpec, ids: list[int], nested: bool) -> None:
    """We count a layer's input. SpecForge counts its output, and the others do not say which they count."""
    certain = spec.format == "SpecForge" and nested
    shift = int(certain or ids[:1] == [1])
    spec.aux_layers, spec.aux_count = tuple(k + shift for k in ids), len(ids) or 3
    if ids and not certain:
        meaning = "outputs" if shift else "inputs"
        spec.notes.append(f"layer ids {ids} are taken to mean those layers' {meaning}; --aux-layers overrides that")
