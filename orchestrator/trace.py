"""The --trace file."""

import json
import logging
import time
from collections.abc import Sequence
from pathlib import Path

from draftwire.errors import ConfigError
from draftwire.tree import ROOT
from draftwire.verification import PassResult
from orchestrator.rounds.sequence import RunningSequence
from orchestrator.rounds.timing import RoundTime

log = logging.getLogger(__name__)


class Trace:
    def __init__(self, path: str) -> None:
        try:
            self._file = Path(path).expanduser().open("wb", buffering=0)
        except OSError as error:
            raise ConfigError(f"cannot write --trace {path}: {error.strerror}") from None

    def record(self, sequences: Sequence[RunningSequence | None], result: PassResult, times: RoundTime) -> None:
        """A line for each sequence in the pass that is still wanted."""
        waits = ("draft_ms", "verify_ms", "drafter_ms", "target_ms", "network_ms")
        shared = {name: round(getattr(times, name), 3) for name in waits}
        verified, now, lines = result.verified, round(time.time(), 6), []
        for sequence, base, tree, nodes in zip(
            sequences, verified.bases, verified.trees.unpacked(), result.nodes, strict=True
        ):
            if sequence:
                line = {
                    "time": now,
                    "request": sequence.choice.name,
                    "committed": base,
                    "tokens": tree.tokens,
                    "parents": tree.parents,
                    "accepted": [node for node in nodes if node != ROOT],
                    **shared,
                    "drafted_ahead": times.drafted_ahead and bool(tree),
                }
                lines.append(json.dumps(line) + "\n")
        try:
            if not self._file.closed:
                self._file.write("".join(lines).encode())
        except OSError as error:
            log.error("the trace stops here: %s", error.strerror)
            self.close()

    def close(self) -> None:
        self._file.close()
