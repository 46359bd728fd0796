"""Asking the Hub again when it is busy. huggingface_hub does so for only some requests, and in only some releases."""

import logging
import re
import time
from collections.abc import Callable
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any, TypeVar

log = logging.getLogger(__name__)

T = TypeVar("T")

_BUSY = (429, 500, 502, 503, 504)
_PAUSES = (1.0, 2.0, 4.0, 8.0, 16.0)  # unless it says how long to wait
_LONGEST_PAUSE = 300.0  # the Hub's rate limits are counted over five minutes


def with_retries(request: Callable[[], T]) -> T:
    for pause in _PAUSES:
        try:
            return request()
        except Exception as error:  # each release has its own HTTP library's errors, and wraps some of them
            response: Any = getattr(error.__cause__, "response", getattr(error, "response", None))
            if getattr(response, "status_code", None) not in _BUSY:
                raise
            seconds = min(max(_asked_pause(response, pause), 0.0), _LONGEST_PAUSE)
            log.warning("the Hub answered %d; asking again in %.0f seconds", response.status_code, seconds)
            time.sleep(seconds)
    return request()


def _asked_pause(response: Any, default: float) -> float:
    """Retry-After holds seconds or a date. RateLimit, such as `"api";r=0;t=55`, has the seconds until it resets."""
    header = response.headers.get("retry-after", "")
    with suppress(ValueError):
        return float(header) if header.isdecimal() else parsedate_to_datetime(header).timestamp() - time.time()
    reset = re.search(r";\s*t\s*=\s*(\d+)", response.headers.get("ratelimit", ""))
    # Every reply has that header, so only a 429's says how long to wait.
    return float(reset[1]) if reset and response.status_code == 429 else default
