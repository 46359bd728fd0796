"""Rotary position embeddings, and the ways of scaling them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from draftwire.engine.weights.settings import Settings

Coordinates = Callable[[list[int]], NDArray[np.intp]]  # from positions to [positions, axes]

_KEYS = (
    *("rope_type", "type", "rope_theta", "partial_rotary_factor", "factor"),
    *("max_position_embeddings", "original_max_position_embeddings"),
    *("low_freq_factor", "high_freq_factor", "short_factor", "long_factor"),
    *("attention_factor", "attn_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate"),
    *("finetuned", "mrope_section", "mrope_interleaved"),  # which change nothing in text
)
_USUAL_SECTIONS = [11, 11, 10]
_DEFAULTS = {"extrapolation_factor": 1, "apply_yarn_scaling": True, "llama_4_scaling_beta": 0}


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]  # radians per position, for each pair of a head's dimensions
    magnitude: float = 1.0
    delay: int = field(default=0, repr=False, kw_only=True)  # it turns a row as if that were so many positions earlier
    # For each pair, which of an image's coordinates turns it. It changes no text, so no fingerprint has it.
    axes: tuple[int, ...] = field(default=(), repr=False, compare=False, kw_only=True)

    @classmethod
    def parse(cls, config: Settings, head_size: int, context: int | None = None, *, partial: bool = False) -> "Rope":
        """`context` is the longest sequence that will be served, if that is not the model's own limit."""
        rope, kind = scaling(config)
        share = rope.positive("partial_rotary_factor", config.positive("partial_rotary_factor", 1.0))
        turning = int(share * head_size // 2)  # pairs
        if kind == "proportional" and share <= 1:  # the other pairs keep their places, and have a frequency of 0
            share = 1.0
        size = int(head_size * share)
        if share != 1 and not (partial and size % 2 == 0 and 0 < size < head_size):
            raise config.unsupported("partial_rotary_factor", "is not supported")
        theta = 10000.0
        for place in (config, config.section("rope_parameters"), rope):
            theta = place.positive("rope_theta", theta, above=1)
        frequencies, magnitude = theta ** -(np.arange(0, size, 2) / size), 1.0
        positions = config.size("max_position_embeddings", 2048)
        match kind:
            case "default" | "dynamic":  # which scales only sequences past the model's limit, and none gets there
                pass
            case "linear":
                frequencies /= rope.positive("factor")
            case "proportional":
                frequencies /= rope.positive("factor", 1.0)
                frequencies[turning:] = 0
            case "llama3":
                frequencies = _llama3(frequencies, rope, trained_positions(config))
            case "yarn":
                frequencies, magnitude = _yarn(frequencies, theta, config), yarn_magnitude(config)
            case "longrope":
                return _longrope(frequencies, rope, trained_positions(config), positions, context or positions)
            case _:
                raise rope.unsupported(
                    "rope_type", f"'{kind}' is not default, linear, dynamic, proportional, llama3, yarn or longrope"
                )
        return cls(tuple(frequencies.astype(np.float32).tolist()), magnitude, axes=_axes(config, len(frequencies)))

    @cached_property
    def _frequencies(self) -> NDArray[np.float32]:
        return np.array(self.frequencies, np.float32)

    def rotations(self, positions: Sequence[int]) -> NDArray[np.float32]:
        """[positions, head_size]: the cosines, then the sines."""
        return self._rotations(np.array(positions, np.float32)[:, None] - self.delay)

    def on_axes(self, positions: Sequence[int], coordinates: Coordinates) -> NDArray[np.float32]:
        """As `rotations`, among an image's rows and columns."""
        places = coordinates([position - self.delay for position in positions])
        return self._rotations(places[:, self.axes or (0,)].astype(np.float32))

    def _rotations(self, positions: NDArray[np.float32]) -> NDArray[np.float32]:
        # Angles are float32, as in training. Their cosines are float64, whose library differences round away.
        angles = (positions * self._frequencies).astype(np.float64)
        return np.asarray(np.concatenate([np.cos(angles), np.sin(angles)], axis=1) * self.magnitude, np.float32)


@dataclass(frozen=True, kw_only=True)
class LongRope(Rope):
    """The long factors. A sequence of up to `short_context` tokens has the `short` ones instead."""

    short: Rope
    short_context: int


NO_ROPE = Rope(())


@dataclass(frozen=True)
class Ropes:
    """All that a model has, side by side in each row's rotations. Only the first may be a `LongRope`."""

    each: tuple[Rope, ...]

    @property
    def width(self) -> int:
        return self.columns(len(self.each) - 1).stop

    @property
    def short_context(self) -> int:
        first = self.each[0]
        return first.short_context if isinstance(first, LongRope) else 0

    def columns(self, index: int) -> range:
        widths = [2 * len(rope.frequencies) for rope in self.each]
        return range(sum(widths[:index]), sum(widths[: index + 1]))

    def rotations(self, positions: Sequence[int], short_rows: Sequence[int] = ()) -> NDArray[np.float32]:
        """[positions, width]. The `short_rows` have LongRoPE's short factors."""
        parts, first = [rope.rotations(positions) for rope in self.each], self.each[0]
        if short_rows and isinstance(first, LongRope):
            parts[0][list(short_rows)] = first.short.rotations([positions[row] for row in short_rows])
        return np.concatenate(parts, axis=1)

    def on_axes(self, positions: Sequence[int], coordinates: Coordinates) -> NDArray[np.float32]:
        return np.concatenate([rope.on_axes(positions, coordinates) for rope in self.each], axis=1)


def _axes(config: Settings, pairs: int) -> tuple[int, ...]:
    """As Qwen has them: time, row and column take turns, until the last two have had the pairs of their sections."""
    given = (place.ids("mrope_section") for place in (scaling(config)[0], config.section("rope_parameters"), config))
    sections = next((each for each in given if len(each) >= 3), _USUAL_SECTIONS)
    return tuple(pair % 3 * (pair < 3 * sections[pair % 3]) for pair in range(pairs))


def scaling_key(config: Settings) -> str:
    return "rope_scaling" if config.values.get("rope_scaling") else "rope_parameters"


def scaling(config: Settings) -> tuple[Settings, str]:
    """The section that says how RoPE is scaled, and the kind that it names."""
    rope = config.section(scaling_key(config))
    return rope, rope.get("rope_type", str, rope.get("type", str, "default"))


def refuse_unknown_keys(config: Settings, also_known: Sequence[str] = ()) -> None:
    """transformers would only warn of one, and compute something else than the model's authors do."""
    rope = scaling(config)[0]
    for key, value in rope.values.items():
        if key not in (*_KEYS, *also_known) and value != _DEFAULTS.get(key):
            raise rope.error(key, f"is {value!r:.60}, which could change the output, and Draftwire cannot apply it")


def trained_positions(config: Settings) -> int:
    """The context before any scaling. As in transformers, the config's top level has the last word."""
    key = "original_max_position_embeddings"
    return config.size(key, scaling(config)[0].size(key, config.size("max_position_embeddings", 2048)))


def context_length(config: Settings) -> int:
    """YaRN is switched on by editing a config, which leaves its `max_position_embeddings` as it was."""
    (rope, kind), positions = scaling(config), config.size("max_position_embeddings", 2048)
    return (
        max(positions, int(trained_positions(config) * rope.positive("factor", 1.0))) if kind == "yarn" else positions
    )


def _stretch(frequencies: NDArray[np.float64], factor: float, share: NDArray[np.float64]) -> NDArray[np.float64]:
    """Slow each frequency down: by `factor` where `share` is 1 or more, and not at all where it is 0 or less."""
    return np.asarray(frequencies * (1 - share.clip(0, 1) * (1 - 1 / factor)))


def _llama3(frequencies: NDArray[np.float64], rope: Settings, trained: int) -> NDArray[np.float64]:
    low, high = rope.positive("low_freq_factor"), rope.positive("high_freq_factor")
    turns = trained * frequencies / math.tau
    return _stretch(frequencies, rope.positive("factor"), (high - turns) / max(high - low, 1e-9))


def _longrope(frequencies: NDArray[np.float64], rope: Settings, trained: int, max_positions: int, served: int) -> Rope:
    growth = math.log(max(rope.positive("factor", max_positions / trained), 1), max(trained, 2))
    magnitude = rope.positive("attention_factor", math.sqrt(1 + growth))

    def scaled(key: str) -> Rope:
        slowed = frequencies / rope.numbers(key, len(frequencies))
        return Rope(tuple(slowed.astype(np.float32).tolist()), magnitude)

    short = scaled("short_factor")
    if served <= trained or (long := scaled("long_factor")) == short:
        return short
    return LongRope(long.frequencies, magnitude, short=short, short_context=trained)


def _yarn(frequencies: NDArray[np.float64], theta: float, config: Settings) -> NDArray[np.float64]:
    rope, trained, pairs = scaling(config)[0], trained_positions(config), len(frequencies)

    def pair_turning(times: float) -> float:
        return pairs * math.log(trained / (math.tau * times), theta)

    first, last = pair_turning(rope.positive("beta_fast", 32.0)), pair_turning(rope.positive("beta_slow", 1.0))
    if rope.get("truncate", bool, True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    share = (np.arange(pairs, dtype=np.float64) - first) / (last - first or 0.001)
    return _stretch(frequencies, _yarn_factor(config), share)


def _yarn_factor(config: Settings) -> float:
    stretch = config.size("max_position_embeddings", 2048) / trained_positions(config)
    return scaling(config)[0].positive("factor", stretch)


def yarn_magnitude(config: Settings) -> float:
    """vLLM's `attn_factor` multiplies YaRN's own magnitude, and transformers' `attention_factor` replaces it."""
    rope = scaling(config)[0]

    def gain(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(_yarn_factor(config), 1))

    own = gain(1)
    if rope.optional("mscale", float) and rope.optional("mscale_all_dim", float):
        own = gain(rope.positive("mscale")) / gain(rope.positive("mscale_all_dim"))
    return rope.positive("attention_factor", own * rope.positive("attn_factor", 1.0))
