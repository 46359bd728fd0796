"""Flags whose value is a JSON object."""

import json
from typing import Any

import typer

from draftwire.errors import ConfigError


def read_object(text: str | None) -> dict[str, Any]:
    """A flag that is unset is an empty one."""
    try:
        value = json.loads(text or "{}")
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"this is not JSON ({error}); in a shell, put single quotes around it") from None
    if not isinstance(value, dict):
        raise ConfigError('this must be a JSON object, such as {"key": 1}')
    return value


def require_object(text: str | None) -> str | None:
    """The `callback` of such a flag."""
    try:
        read_object(text)
    except ConfigError as error:
        raise typer.BadParameter(str(error)) from None
    return text


def merged(old: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
    """An object that both have is merged too."""
    result = dict(old)
    for key, value in new.items():
        if isinstance(value, dict) and isinstance(old.get(key), dict):
            value = merged(old[key], value)
        result[key] = value
    return result
