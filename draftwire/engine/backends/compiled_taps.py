"""The hidden states that a model gives when it was compiled before any drafter could ask."""

import logging

from draftwire.errors import ConfigError
from draftwire.hidden_states import FINAL_NORM

log = logging.getLogger(__name__)


def parse_taps(aux_layers: str | None, layers: int) -> tuple[int, ...]:
    """Those that --neuron-aux-layers names, and the final norm's output."""
    parts = [part.strip() for part in aux_layers.split(",")] if aux_layers else []
    if not all(part.isdecimal() and int(part) <= layers for part in parts):
        expected = f"numbers from 0 to {layers} with commas between"
        raise ConfigError(f"--neuron-aux-layers must be {expected}, not {aux_layers}")
    return *sorted({int(part) for part in parts}), FINAL_NORM


class CompiledTaps:
    def __init__(self, taps: tuple[int, ...]) -> None:
        self.taps = taps
        self._missed: set[tuple[int, ...]] = set()

    def granted(self, wanted: tuple[int, ...]) -> tuple[int, ...]:
        """All or none. Failing the round would let a drafter stop the text, so it only goes without its states."""
        if set(wanted) <= set(self.taps):
            return wanted
        if wanted not in self._missed:
            self._missed.add(wanted)
            layers = ",".join(str(tap) for tap in wanted if tap != FINAL_NORM)
            log.warning("the drafter cannot draft until this target is started with --neuron-aux-layers %s", layers)
        return ()
