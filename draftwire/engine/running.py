"""What every way of loading a whole model is given, and what it gives back."""

from dataclasses import dataclass

import torch
import xxhash

from draftwire.engine.models.config import DecoderConfig
from draftwire.engine.runner import Runner
from draftwire.engine.weights.checkpoint import Checkpoint
from draftwire.engine.weights.hub import ModelFiles
from draftwire.errors import ConfigError
from draftwire.process.options import CapacityOptions, DeviceOptions


@dataclass(frozen=True)
class Order:
    files: ModelFiles
    options: DeviceOptions
    capacity: CapacityOptions
    drafter: bool
    max_nodes: int | None = None  # of a proposal to a target, where a flag limits them
    opened: Checkpoint | None = None

    def longest(self, positions: int) -> int:
        """The context to load for, in a model that has this many positions."""
        longest = self.capacity.max_model_len or positions
        if longest > positions and not self.drafter:
            raise ConfigError(f"--max-model-len {longest} is more than the {positions} positions of {self.files.name}")
        return min(longest, positions)

    def checkpoint(self) -> Checkpoint:
        """The first call may download the weights, so it comes after every check that can do without them."""
        checkpoint = self.opened or Checkpoint(self.files)
        for name in [name for name in checkpoint.shapes if name.startswith("medusa_head.")]:
            checkpoint.skip(name)  # the draft service reads these from the same checkpoint
        return checkpoint


@dataclass(frozen=True)
class Running:
    runner: Runner
    runner_name: str
    dtype: torch.dtype
    fingerprint: str
    longest: int
    shape: tuple[int, int, int]  # vocabulary, hidden size, layers
    quantization: str = "none"


def decoder_fingerprint(weights: str, config: DecoderConfig) -> str:
    return xxhash.xxh3_128_hexdigest(f"{weights} {config.rope} {config.windows} {config.eps}".encode())


def decoder_shape(config: DecoderConfig) -> tuple[int, int, int]:
    return config.vocab_size, config.hidden_size, config.layers
