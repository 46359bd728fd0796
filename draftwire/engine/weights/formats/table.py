"""The table of quantized safetensors formats."""

from collections.abc import Callable
from typing import Protocol

from draftwire.engine.weights.formats.auto_round import auto_round
from draftwire.engine.weights.formats.awq import Awq
from draftwire.engine.weights.formats.compressed_tensors import CompressedTensors
from draftwire.engine.weights.formats.fp8 import Fp8
from draftwire.engine.weights.formats.gptq import Gptq
from draftwire.engine.weights.formats.modelopt import ModelOpt
from draftwire.engine.weights.formats.mxfp4 import Mxfp4
from draftwire.engine.weights.settings import Settings
from draftwire.engine.weights.stored import Tensors


class Format(Protocol):
    def assemble(self, tensors: Tensors, model: str) -> None:
        """Replace the tensors of each quantized layer by one matrix, under the name that its weight would have."""


# By `quant_method`. Each takes the `quantization_config`, and refuses what it cannot read.
FORMATS: dict[str, Callable[[Settings], Format]] = {
    "awq": Awq,
    "auto-round": auto_round,
    "compressed-tensors": CompressedTensors,
    "fp8": Fp8,
    "gptq": Gptq,
    "modelopt": ModelOpt,
    "mxfp4": Mxfp4,
}


def quantization_config(config: Settings) -> Settings:
    """Empty for a model that is not quantized."""
    owner = config if "quantization_config" in config else config.section("text_config")
    section = owner.section("quantization_config")
    # Some of ModelOpt's releases name no method, and vLLM has a name for each of its algorithms.
    method = section.get("quant_method", str, "").lower()
    if method.startswith("modelopt") or (not method and "quant_algo" in section):
        return section.updated({"quant_method": "modelopt"})
    return section


def format_of(config: Settings) -> tuple[str, Format | None]:
    """A model's format, after its name."""
    section = quantization_config(config)
    if not section.values:
        return "none", None
    method = section.get("quant_method", str, "an unknown method").lower()
    if method not in FORMATS:
        raise config.error(
            "quantization_config",
            f"says the weights are quantized with {method}, and Draftwire reads {', '.join(FORMATS)} and GGUF; "
            "use one of those or the unquantized checkpoint, with --quantization if it is too large",
        )
    return method, FORMATS[method](section)
