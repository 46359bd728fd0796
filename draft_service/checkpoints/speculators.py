"""The speculators format: an envelope around one of several methods."""

from typing import Any

from draft_service.checkpoints.fields import read_layer_fields
from draft_service.drafters.base.spec import AUX_KEY, NORM_FLAGS, HeadSpec
from draft_service.drafters.table import METHODS
from draftwire.engine.weights.settings import Settings


def read(config: Settings) -> HeadSpec | None:
    if "speculators_model_type" not in config:
        return None
    kind = config.get("speculators_model_type", str)
    known = sorted(name for name, method in METHODS.items() if method.in_speculators)
    if kind not in known:
        raise config.error("speculators_model_type", f"'{kind}' is not supported; Draftwire has {', '.join(known)}")
    config.get("transformer_layer_config", dict)
    spec = HeadSpec(kind, "speculators", config.section("transformer_layer_config"))
    _read_envelope(spec, config.section("speculators_config"))
    METHODS[kind].read_speculators(spec, config)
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
    own = {AUX_KEY: list(spec.aux_layers), **{name: getattr(spec, name) for name in NORM_FLAGS}}
    return saved_config(spec, "Eagle3DraftModel", target_architectures) | own


def saved_config(spec: HeadSpec, architecture: str, target_architectures: list[str]) -> dict[str, Any]:
    """With a method's own fields added, the config.json from which `read` gives this head."""
    proposal = {"proposal_type": "greedy", "speculative_tokens": spec.suggested_depth}
    return {
        "architectures": [architecture],
        "speculators_model_type": spec.method,
        "speculators_config": {
            "algorithm": spec.method,
            "default_proposal_method": "greedy",
            "proposal_methods": [proposal],
            "verifier": {"name_or_path": spec.trained_for, "architectures": target_architectures},
        },
        "transformer_layer_config": spec.layer.values,
        "draft_vocab_size": spec.draft_vocab_size,
        "tie_word_embeddings": False,
    }
