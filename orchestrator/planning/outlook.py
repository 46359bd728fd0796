"""What the planner expects of drafting, for an operator to read."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Outlook:
    speedup: float | None = None  # over plain decoding, once there is something to go by
    resting: str = ""  # why rounds have no proposal, if they have none
