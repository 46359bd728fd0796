"""Separate NeuronCores for two services on one host, each of which would otherwise reserve them all."""

import re
from collections.abc import Mapping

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
    allowed = environment.get(_VISIBLE, f"0-{sum(sizes) - 1}")
    bounds = re.fullmatch(r"(\d+)-(\d+)", allowed)
    if not bounds or int(bounds[2]) - int(bounds[1]) + 1 < sum(sizes):
        raise ConfigError(f"the two services need a range of {sum(sizes)} NeuronCores, but {_VISIBLE} is {allowed}")
    first = int(bounds[1])
    second = first + sizes[0]
    return _cores(first, sizes[0]), _cores(second, sizes[1])


def _cores(first: int, count: int) -> dict[str, str]:
    return {_VISIBLE: f"{first}-{first + count - 1}" if count > 1 else str(first)}
