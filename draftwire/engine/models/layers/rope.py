"""Rotary position embeddings, and the ways of scaling them that do not depend on a sequence's length."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from draftwire.engine.weights.settings import Settings


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]  # radians per position, for each pair of a head's dimensions
    magnitude: float = 1.0

    @classmethod
    def parse(cls, config: Settings, head_size: int) -> "Rope":
        rope = config.section("rope_scaling" if config.values.get("rope_scaling") else "rope_parameters")
        for place in (config, rope):
            if place.get("partial_rotary_factor", float, 1.0) != 1:
                raise place.error("partial_rotary_factor", "is not supported")
        theta = config.section("rope_parameters").positive("rope_theta", config.positive("rope_theta", 10000.0))
        theta = rope.positive("rope_theta", theta)
        frequencies = theta ** -(np.arange(0, head_size, 2) / head_size)
        magnitude = 1.0
        match kind := rope.get("rope_type", str, rope.get("type", str, "default")):
            case "default":
                pass
            case "linear":
                frequencies /= rope.positive("factor")
            case "llama3":
                frequencies = _llama3(frequencies, rope)
            case "yarn":
                frequencies, magnitude = _yarn(frequencies, theta, rope, config.size("max_position_embeddings", 2048))
            case "dynamic" | "longrope":
                raise rope.error("rope_type", f"'{kind}' depends on the sequence's length, so drafts would change text")
            case _:
                raise rope.error("rope_type", f"'{kind}' is not one of default, linear, llama3 and yarn")
        return cls(tuple(frequencies.astype(np.float32).tolist()), magnitude)

    @cached_property
    def _frequencies(self) -> NDArray[np.float32]:
        return np.array(self.frequencies, np.float32)

    def rotations(self, positions: Sequence[int]) -> NDArray[np.float32]:
        """[positions, head_size]: the cosines, then the sines."""
        # Angles are float32, as in training. Their cosines are float64, whose library differences round away.
        angles = (np.array(positions, np.float32)[:, None] * self._frequencies).astype(np.float64)
        return np.asarray(np.concatenate([np.cos(angles), np.sin(angles)], axis=1) * self.magnitude, np.float32)


def _stretch(frequencies: NDArray[np.float64], factor: float, share: NDArray[np.float64]) -> NDArray[np.float64]:
    """Slow each frequency down: by `factor` where `share` is 1 or more, and not at all where it is 0 or less."""
    return np.asarray(frequencies * (1 - share.clip(0, 1) * (1 - 1 / factor)))


def _llama3(frequencies: NDArray[np.float64], rope: Settings) -> NDArray[np.float64]:
    low, high = rope.positive("low_freq_factor"), rope.positive("high_freq_factor")
    turns = rope.size("original_max_position_embeddings") * frequencies / math.tau
    return _stretch(frequencies, rope.positive("factor"), (high - turns) / max(high - low, 1e-9))


def _yarn(
    frequencies: NDArray[np.float64], theta: float, rope: Settings, max_positions: int
) -> tuple[NDArray[np.float64], float]:
    trained = rope.size("original_max_position_embeddings", max_positions)
    factor = rope.positive("factor", max_positions / trained)
    pairs = len(frequencies)

    def pair_turning(times: float) -> float:
        return pairs * math.log(trained / (math.tau * times), theta)

    def gain(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    first, last = pair_turning(rope.positive("beta_fast", 32.0)), pair_turning(rope.positive("beta_slow", 1.0))
    if rope.get("truncate", bool, True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    share = (np.arange(pairs, dtype=np.float64) - first) / (last - first or 0.001)
    above, below = rope.optional("mscale", float), rope.optional("mscale_all_dim", float)
    magnitude = rope.positive("attention_factor", gain(above) / gain(below) if above and below else gain(1))
    return _stretch(frequencies, factor, share), magnitude
