"""What a pass costs on each simulated device."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

_EXPERTS, _EXPERTS_FOR_A_ROW = 128, 8
_NEURON_WIDTH = 6


@dataclass(frozen=True)
class Device:
    title: str
    pass_ms: Callable[[Sequence[int]], float]  # from each sequence's rows
    max_nodes: int | None = None  # if its shapes are compiled


def _arithmetic_ms(rows: int) -> float:
    return 0.04 * max(rows - 64, 0)


def _gpu_ms(rows: Sequence[int]) -> float:
    return 8 + _arithmetic_ms(sum(rows))


def _experts_ms(rows: Sequence[int]) -> float:
    """Each row chooses its experts at random, and every expert that is chosen is read once."""
    read = _EXPERTS * (1 - (1 - _EXPERTS_FOR_A_ROW / _EXPERTS) ** sum(rows))
    return 6 + 0.25 * read + _arithmetic_ms(sum(rows))


def _neuron_ms(rows: Sequence[int]) -> float:
    """The batch is padded to a power of two, and each sequence to the compiled width unless all are plain."""
    batch = 1 << (len(rows) - 1).bit_length()
    return 10 + 0.05 * batch * (_NEURON_WIDTH if max(rows) > 1 else 1)


TARGETS = {
    "gpu": Device("GPU", _gpu_ms),
    "experts": Device("Experts", _experts_ms),
    "neuron": Device("Neuron", _neuron_ms, _NEURON_WIDTH - 1),
}
DRAFTER = Device("Drafter", lambda rows: _gpu_ms(rows) * 1.5 / 8)
