"""File descriptors, of which each port gets a share, so that a flood on one leaves some for the rest."""

import resource
from contextlib import suppress

_ENOUGH = 65536


def raise_open_files_limit() -> None:
    """The usual soft limit of 1,024 is less than a full queue's connections."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if _capped(soft) < _capped(hard):
        with suppress(ValueError, OSError):  # macOS may allow less than its hard limit says
            resource.setrlimit(resource.RLIMIT_NOFILE, (_capped(hard), hard))


def share_of_open_files(share: float) -> int:
    soft, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return int(share * _capped(soft))


def _capped(limit: int) -> int:
    return _ENOUGH if limit == resource.RLIM_INFINITY else min(limit, _ENOUGH)
