"""Python's settings for a program whose rounds take milliseconds."""

import gc
import sys

# The longest that the engine's thread, back from a pass, waits for a busy event loop. Python's own is 5 ms.
_SWITCH_SECONDS = 0.0005
_OBJECTS_BETWEEN_COLLECTIONS = 10_000  # more than a pass of a full server makes, so that few are ever examined


def collect_seldom() -> None:
    """Before loading, because importing torch makes a great many objects and no garbage."""
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)


def tune_for_rounds() -> None:
    """Once all is loaded. A full collection would otherwise stop every stream while it walked torch's objects."""
    sys.setswitchinterval(_SWITCH_SECONDS)
    gc.collect()
    gc.freeze()
