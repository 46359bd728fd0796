"""NVIDIA's ModelOpt: FP8 and NVFP4. A layer's tensors show which of the two it has."""

from draftwire.engine.weights.formats.fp8 import Fp8
from draftwire.engine.weights.formats.nvfp4 import put_nvfp4
from draftwire.engine.weights.formats.stored_layer import layers_with
from draftwire.engine.weights.quantized import NVFP4
from draftwire.engine.weights.settings import Settings
from draftwire.engine.weights.stored import Tensors
from draftwire.errors import ConfigError

MODELOPT_CONFIG = "hf_quant_config.json"

_ALGORITHMS = ("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "NVFP4", "W4A16_NVFP4", "MIXED_PRECISION")
_FP8_BLOCK = [128, 128]  # FP8_PB_WO's, which its config does not state
_REFUSED_TENSORS = {
    ".pre_quant_scale": "scales a layer's inputs, which Draftwire does not do",
    "_proj_weight_scale": "is for experts that are stacked in one tensor, which Draftwire does not read quantized",
}


class ModelOpt:
    def __init__(self, config: Settings) -> None:
        if "quantization" in config:  # as in MODELOPT_CONFIG
            config = config.section("quantization")
        layers = config.section("quantized_layers")
        for scheme in (config, *map(layers.section, layers.values)):
            _check(scheme)
        self._fp8 = Fp8(config.updated({"weight_block_size": _FP8_BLOCK}))

    def assemble(self, tensors: Tensors, model: str) -> None:
        for name, tensor in tensors.items():
            for ending, problem in _REFUSED_TENSORS.items():
                if name.endswith(ending):
                    raise ConfigError(f"{model}: {name} {problem}")
            if name.endswith(".weight_scale") and tensor.shape[1::2] == (1, 1):  # blocks, as [down, 1, across, 1]
                tensors[name] = tensor.viewed(lambda scales: scales.flatten(1))
        for layer in layers_with("weight_scale_2", tensors, model):
            put_nvfp4(layer, levels="weight", global_scale="weight_scale_2")
        self._fp8.assemble(tensors, model)


def with_modelopt_config(config: Settings, own_file: Settings) -> Settings:
    """ModelOpt's earlier releases leave config.json as it was, and describe the weights only in MODELOPT_CONFIG."""
    scheme = own_file.section("quantization")
    if "quant_algo" not in scheme:
        return config
    ModelOpt(own_file)  # so that an error names the file that has the setting
    return config.updated({"quantization_config": scheme.values})


def _check(scheme: Settings) -> None:
    algorithm = scheme.get("quant_algo", str, "FP8").upper()
    if algorithm not in _ALGORITHMS:
        raise scheme.error("quant_algo", f"is '{algorithm}', and Draftwire reads only {', '.join(_ALGORITHMS)}")
    if "NVFP4" in algorithm and scheme.size("group_size", NVFP4.group) != NVFP4.group:
        raise scheme.error("group_size", f"must be {NVFP4.group} for {algorithm}")
    for option in ("pre_quant_scale", "has_zero_point"):
        if scheme.get(option, bool, False):
            raise scheme.error(option, "is set, which Draftwire does not apply")
