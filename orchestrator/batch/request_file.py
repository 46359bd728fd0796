"""The input file, a line at a time."""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from draftwire.errors import ConfigError, FieldError, InvalidRequestError
from draftwire.json_limits import parse_json, require_bounded
from draftwire.limits import MAX_CHAT_DEPTH
from draftwire.process.json_file import json_items, read_text
from orchestrator.api.endpoints import ENDPOINTS

ID_PREFIX = "batch_req_"
_CONTENT_DIGITS = 24  # an id has a hash of the line, with its keys sorted
_SENT_DIGITS = 8  # then a hash of the body as it is sent


@dataclass(frozen=True)
class Line:
    number: int  # in an array, the item's
    id: str  # from what it asks, so that a later run knows its result wherever the line then stands
    custom_id: Any = None
    url: str = ""
    body: Any = None
    problem: InvalidRequestError | None = None

    @property
    def ids(self) -> tuple[str, str]:
        """Those that its result may have. In the earliest files, an id has only its first hash."""
        return self.id, self.id[: len(ID_PREFIX) + _CONTENT_DIGITS]


def read_lines(path: Path, model: str | None = None) -> Iterator[Line]:
    """`model` takes the place of the one that each line names."""
    first_use: dict[str, int] = {}  # of each custom_id
    for number, text in _numbered(path):
        custom_id = None
        try:
            fields = _fields(text)
            custom_id = fields["custom_id"]
            earlier = first_use.setdefault(json.dumps(custom_id), number)
            if earlier != number:
                raise FieldError(f"line {earlier} has the same custom_id", "custom_id", "duplicate_custom_id")
            require_bounded(fields, "the line", MAX_CHAT_DEPTH + 1, len(text))
            url, body = _request(fields)
        except InvalidRequestError as error:
            yield Line(number, ID_PREFIX + _hash([number, text], _CONTENT_DIGITS), custom_id, problem=error)
        else:
            sent = body | {"model": model} if model else body
            content = _hash([custom_id, url, body], _CONTENT_DIGITS, sort_keys=True)
            yield Line(number, ID_PREFIX + content + _hash(_as_it_counts(sent), _SENT_DIGITS), custom_id, url, sent)


def _numbered(path: Path) -> Iterator[tuple[int, str]]:
    if str(path) == "-" or (path.exists() and not path.is_file()):
        raise ConfigError(f"{path} must be a file, which a later run can read again")
    try:
        with path.open("rb") as file:
            encoding = json.detect_encoding(file.read(4))
        # A stray byte then fails its own line, and no other.
        with path.open(encoding=encoding, errors="surrogateescape") as lines:
            at_start = True
            for number, line in enumerate(lines, 1):
                text = line.strip("\ufeff\x1a").strip()
                if at_start and (text.startswith("[") or text == "{"):  # an array, or indented objects
                    items = json_items(read_text(path), path)
                    yield from enumerate((json.dumps(item) for item, _ in items), 1)
                    return
                if text:
                    at_start = False
                    yield number, text
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeError:
        raise ConfigError(f"{path} is not text; save it as UTF-8") from None


def _fields(text: str) -> dict[str, Any]:
    try:
        fields = parse_json(text.encode(), "the line")
    except UnicodeError:
        raise FieldError("the line is not UTF-8", "", "invalid_json_line") from None
    except InvalidRequestError as error:
        raise FieldError(str(error), "", "invalid_json_line") from None
    if not isinstance(fields, dict) or type(fields.get("custom_id")) not in (str, int):
        raise FieldError("the line must be an object with a custom_id", "custom_id", "missing_required_parameter")
    return fields


def _request(fields: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    if str(fields.get("method") or "POST").strip().upper() != "POST":
        raise FieldError("method must be POST", "method", "invalid_value")
    url = "/" + str(fields.get("url")).strip("/ ")
    if url not in ENDPOINTS:
        raise FieldError(f"url must be one of {', '.join(ENDPOINTS)}", "url", "invalid_url")
    if not isinstance(fields.get("body"), dict):
        raise FieldError("body must be an object", "body", "missing_required_parameter")
    return url, {name: value for name, value in fields["body"].items() if name not in ("stream", "stream_options")}


def _as_it_counts(body: dict[str, Any]) -> dict[str, Any]:
    """The order of keys counts, since a schema's is that of the output and a tool's is that of the prompt.

    Only the body's own fields, and a message's own, mean the same in any order.
    """
    ordered = dict(sorted(body.items()))
    if isinstance(body.get("messages"), list):
        ordered["messages"] = [sorted(each.items()) if isinstance(each, dict) else each for each in body["messages"]]
    return ordered


def _hash(value: Any, digits: int, sort_keys: bool = False) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=sort_keys).encode()).hexdigest()[:digits]
