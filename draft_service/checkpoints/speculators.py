"""The speculators format: an envelope around any of four methods."""

from typing import Any, cast

from draft_service.checkpoints.spec import NORM_FLAGS, HeadSpec, Method, read_layer_fields
from draftwire.engine.weights.settings import Settings

_TYPES = ("eagle", "eagle3", "peagle", "dflash")
_LEGACY_EAGLE_NAMES = {r"^fusion_fc\.": "fc.", r"^transformer\.": "layers.0."}


def read(config: Settings) -> HeadSpec | None:
    if "speculators_model_type" not in config:
        return None
    if (kind := config.get("speculators_model_type", str)) not in _TYPES:
        raise config.error("speculators_model_type", f"'{kind}' is not supported; Draftwire has {', '.join(_TYPES)}")
    config.get("transformer_layer_config", dict)
    spec = HeadSpec(cast(Method, kind), "speculators", config.section("transformer_layer_config"))
    _read_envelope(spec, config.section("speculators_config"))
    if kind == "eagle":
        spec.renames = dict(_LEGACY_EAGLE_NAMES)
        spec.layernorms = config.get("layernorms", bool, False)
        spec.fc_bias = config.get("fusion_bias", bool, False)
    else:
        spec.aux_layers = tuple(
            config.ids("eagle_aux_hidden_state_layer_ids") or config.ids("aux_hidden_state_layer_ids")
        )
        spec.aux_count = len(spec.aux_layers) or 3
    if kind == "eagle3" and "norm_before_residual" not in config:
        spec.norm_before_residual = True
        spec.notes.append("norm_before_residual is not stated; it is taken to be true, as vLLM does")
    return read_layer_fields(spec, config)


def _read_envelope(spec: HeadSpec, envelope: Settings) -> None:
    if (algorithm := envelope.get("algorithm", str, spec.method)) != spec.method:
        raise envelope.error("algorithm", f"'{algorithm}' contradicts speculators_model_type '{spec.method}'")
    spec.trained_for = envelope.section("verifier").get("name_or_path", str, "")
    methods = envelope.sections("proposal_methods")
    default = envelope.optional("default_proposal_method", str)
    chosen = next((method for method in methods if default in (None, method.get("proposal_type", str, ""))), None)
    if methods and not chosen:
        raise envelope.error("default_proposal_method", f"'{default}' is not among the proposal_methods")
    if chosen and "speculative_tokens" in chosen:
        spec.suggested_depth = min(chosen.size("speculative_tokens"), 256)


def eagle3_config(spec: HeadSpec, target_architectures: list[str]) -> dict[str, Any]:
    """The config.json from which `read` gives this head."""
    proposal = {"proposal_type": "greedy", "speculative_tokens": spec.suggested_depth}
    return {
        "architectures": ["Eagle3DraftModel"],
        "speculators_model_type": "eagle3",
        "speculators_config": {
            "algorithm": "eagle3",
            "default_proposal_method": "greedy",
            "proposal_methods": [proposal],
            "verifier": {"name_or_path": spec.trained_for, "architectures": target_architectures},
        },
        "transformer_layer_config": spec.layer.values,
        "draft_vocab_size": spec.draft_vocab_size,
        "eagle_aux_hidden_state_layer_ids": list(spec.aux_layers),
        "tie_word_embeddings": False,
        **{name: getattr(spec, name) for name in NORM_FLAGS},
    }
