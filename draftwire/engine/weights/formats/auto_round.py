"""Intel's auto-round, which packs its integers as GPTQ or AWQ does."""

from draftwire.engine.weights.formats.awq import Awq
from draftwire.engine.weights.formats.gptq import Gptq
from draftwire.engine.weights.settings import Settings

_LAYOUTS = {
    "auto": "gptq",
    "auto_round:auto_gptq": "gptq",
    "auto_round:gptq": "gptq",
    "auto_round": "gptq_v2",
    "auto_round:gptqmodel": "gptq_v2",
    "auto_round:auto_awq": "awq",
    "auto_round:awq": "awq",
}


def auto_round(config: Settings) -> Awq | Gptq:
    key = "packing_format" if "packing_format" in config else "backend"
    packing = config.get(key, str, "auto")
    if packing not in _LAYOUTS:
        raise config.error(key, f"is '{packing}', and Draftwire reads only {', '.join(_LAYOUTS)}")
    if not config.get("data_type", str, "int").startswith("int") or config.size("act_bits", 16) < 16:
        raise config.error("data_type", "must be int, with activations of 16 bits")
    for key in ("rotation_config", "rotation_configs", "spinquant_config"):
        if config.values.get(key):
            raise config.error(key, "rotates the activations, which Draftwire does not do")
    if _LAYOUTS[packing] == "awq":
        return Awq(config)
    return Gptq(config.updated({"checkpoint_format": _LAYOUTS[packing]}))
