"""Separate NeuronCores for two services on one host, each of which would otherwise reserve them all."""

import re
from collections.abc import Mapping
from itertools import pairwise

from draftwire.errors import ConfigError
from draftwire.process.options import DeviceOptions

_VISIBLE = "NEURON_RT_VISIBLE_CORES"


def divide_cores(
    target: DeviceOptions, draft: DeviceOptions, environment: Mapping[str, str]
) -> tuple[dict[str, str], dict[str, str]]:
    """The variables for the target's process, and for the drafter's."""
    if "neuron" not in (draft.device, draft.runner) or target.device not in ("neuron", "auto"):
        return {}, {}
    sizes = target.tensor_parallel_size, draft.tensor_parallel_size
    allowed = environment.get(_VISIBLE) or f"0-{sum(sizes) - 1}"
    cores = _parse_cores(allowed)
    if len(cores) < sum(sizes):
        raise ConfigError(f"the two services need a range of {sum(sizes)} NeuronCores, but {_VISIBLE} is {allowed}")
    return _variables(cores[: sizes[0]]), _variables(cores[sizes[0] : sum(sizes)])


def _parse_cores(text: str) -> range:
    """As the runtime reads it: numbers and ranges with commas between, which together leave no gap."""
    parts = [re.fullmatch(r"\s*(\d{1,9})(?:-(\d{1,9}))?\s*", part) for part in text.split(",")]
    ranges = [range(int(part[1]), int(part[2] or part[1]) + 1) for part in parts if part]
    if not all(parts) or not all(ranges) or any(left.stop != right.start for left, right in pairwise(ranges)):
        raise ConfigError(f"{_VISIBLE} must name consecutive NeuronCores, such as 2-3 or 2,3, not {text}")
    return range(ranges[0].start, ranges[-1].stop)


def _variables(cores: range) -> dict[str, str]:
    return {_VISIBLE: f"{cores[0]}-{cores[-1]}" if len(cores) > 1 else str(cores[0])}
