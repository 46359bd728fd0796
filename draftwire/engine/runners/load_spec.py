"""What every way of loading a whole model is given, and what it gives back."""

from dataclasses import MISSING, dataclass, fields, replace

import torch
import xxhash

from draftwire.engine.backends.shapes import Shapes
from draftwire.engine.models.families import parse_config
from draftwire.engine.models.family import Family
from draftwire.engine.models.layers.config import DecoderConfig
from draftwire.engine.runner import Runner
from draftwire.engine.runners.tower_loading import LoadedTower
from draftwire.engine.weights.checkpoint import Checkpoint
from draftwire.engine.weights.hub import ModelFiles
from draftwire.errors import ConfigError
from draftwire.limits import MAX_SEQUENCE_TOKENS
from draftwire.process.options import CapacityOptions, DeviceOptions, ImageOptions

_SHOWN_BY_TENSORS = ("qkv_bias", "output_bias", "mlp_bias", "qk_norm")


@dataclass(frozen=True)
class LoadSpec:
    files: ModelFiles
    options: DeviceOptions
    capacity: CapacityOptions
    drafter: bool
    max_nodes: int | None = None  # of a proposal to a target, where a flag limits them
    opened: Checkpoint | None = None
    fused_draft_model: str | None = None
    images: ImageOptions | None = None  # for a target

    def __post_init__(self) -> None:
        """Here, so that no way of loading can overlook --lora or --hf-overrides."""
        files = self.files.with_adapter(self.options.lora).with_overrides(self.options.hf_overrides)
        object.__setattr__(self, "files", files)

    def longest(self, positions: int) -> int:
        """The context to load for, in a model that has this many positions."""
        longest = self.capacity.max_model_len or positions
        if longest > positions and not self.drafter:
            raise ConfigError(f"--max-model-len {longest} is more than the {positions} positions of {self.files.name}")
        return min(longest, positions, MAX_SEQUENCE_TOKENS)

    def config(self) -> Family:
        return parse_config(self.files.config, self.capacity.max_model_len)

    def checkpoint(self, family: Family | None = None) -> Checkpoint:
        """The first call may download the weights, so it comes after every check that can do without them."""
        checkpoint = self.opened or Checkpoint(self.files)
        checkpoint.skip_matching(r"medusa_head\.")  # the draft service reads these from the same checkpoint
        if family:
            family.tidy(checkpoint)
        return checkpoint


@dataclass(frozen=True)
class LoadedRunner:
    runner: Runner
    runner_name: str
    dtype: torch.dtype
    fingerprint: str
    longest: int
    shape: tuple[int, int, int]  # vocabulary, hidden size, layers
    quantization: str = "none"
    exact: bool = False  # this and the next as in `ModelInfo`
    arithmetic: str = ""
    tower: LoadedTower | None = None


def decoder_fingerprint(weights: str, config: DecoderConfig) -> str:
    """Of the tensors, and of every setting that they do not show. One at its default adds nothing, so a new field
    leaves other models' fingerprints, and the Neuron folders that are named by them, as they were."""
    further = [
        f"{field.name}={getattr(config, field.name)}"
        for field in fields(config)
        if field.default not in (MISSING, getattr(config, field.name)) and field.name not in _SHOWN_BY_TENSORS
    ]
    text = " ".join([weights, str(config.rope), str(config.windows), str(config.eps), *further])
    return xxhash.xxh3_128_hexdigest(text.encode())


def decoder_shape(config: DecoderConfig) -> tuple[int, int, int]:
    return config.vocab_size, config.hidden_size, config.layers


def kernel_shapes(config: DecoderConfig) -> Shapes:
    attention = config.heads, config.kv_heads, config.head_size
    sizes = config.hidden_size, config.intermediate_size, *attention, config.vocab_size
    shapes = Shapes(*sizes, further=config.further_shapes())
    experts = config.experts
    if not experts:
        return shapes
    return replace(shapes, experts=experts.count, expert_inner=experts.intermediate_size, routing=experts.routing)
