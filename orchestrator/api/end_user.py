"""Whom a request is for, which narrows the scope of its caches."""

import json
import re
from contextlib import suppress

from draftwire.errors import InvalidRequestError
from draftwire.json_limits import parse_json

# Claude Code's id, before it became a JSON object.
_USER_AND_SESSION = re.compile(r"(user_[0-9a-f]{64}_account_[0-9a-f-]*)_session_[0-9a-f-]+")


def end_user(*names: str | None) -> str:
    """From all the fields that can name one. Two requests are one user's only if every name agrees."""
    return "\n".join(dict.fromkeys(_without_session(name) for name in names if name))


def _without_session(name: str) -> str:
    """Claude Code's id names the session too, and a user's next session should find the same caches."""
    if match := _USER_AND_SESSION.fullmatch(name):
        return match[1]
    if name.startswith("{"):
        with suppress(InvalidRequestError):
            fields = parse_json(name.encode(), "the user's id")
            if fields.get("device_id"):
                return json.dumps({key: value for key, value in fields.items() if not key.endswith("session_id")})
    return name
