"""The --trace file."""

import json
import logging
import time
from pathlib import Path

from draftwire.errors import ConfigError
from orchestrator.round import Round

log = logging.getLogger(__name__)


class Trace:
    def __init__(self, path: str) -> None:
        try:
            self._file = Path(path).expanduser().open("wb", buffering=0)
        except OSError as error:
            raise ConfigError(f"cannot write --trace {path}: {error.strerror}") from None

    def record(self, round: Round) -> None:
        line = {
            "time": float(f"{time.time():.6f}"),
            "request": round.request,
            "committed": round.committed,
            "tokens": round.proposal.tree.tokens,
            "parents": round.proposal.tree.parents,
            "accepted": round.verdict.accepted[: round.chunk.drafted_tokens],
            "draft_ms": float(f"{round.draft_ms:.3f}"),
            "verify_ms": float(f"{round.verify_ms:.3f}"),
            "drafter_ms": float(f"{round.draft_compute_ms:.3f}"),
            "target_ms": float(f"{round.verdict.queue_ms + round.verdict.compute_ms:.3f}"),
            "network_ms": float(f"{round.network_ms:.3f}"),
            "drafted_ahead": bool(round.offer and round.offer.prepared),
        }
        try:
            if not self._file.closed:
                self._file.write(json.dumps(line).encode() + b"\n")
        except OSError as error:
            log.error("the trace stops here: %s", error.strerror)
            self.close()

    def close(self) -> None:
        self._file.close()
