"""The output file, which is also all that a later run needs to go on from where this one was stopped."""

import fcntl
import json
import logging
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from draftwire.errors import ConfigError
from orchestrator.batch.request_file import ID_PREFIX

log = logging.getLogger("draftwire")

_BEGINNING = json.dumps({"id": ID_PREFIX}).encode().removesuffix(b'"}')  # of every line


class ResultFile:
    """Keeps the answers that it finds, and drops failures and a line that was cut short, which are then tried again."""

    def __init__(self, path: Path, line_numbers: Mapping[str, int]) -> None:
        """`line_numbers` are those of the input, by id."""
        self.offsets: dict[int, int] = {}  # of each result, by its line's number in the input
        self._name, self._path = path, path.resolve()
        self._spare = self._path.with_name(f".{self._path.name}.tmp")
        if str(path) == "-" or (self._path.exists() and not self._path.is_file()):
            raise ConfigError(f"{path} must be a file, from which a later run can resume")
        with self._errors():
            self._file = os.fdopen(os.open(self._path, os.O_RDWR | os.O_CREAT, 0o666), "r+b")
            try:
                self._lock()
                self._erase(self._take_answers(line_numbers))
                self._spare.unlink(missing_ok=True)  # a run that was killed may have left it
            except BaseException:
                self._file.close()
                raise

    def add(self, line_number: int, result: Mapping[str, Any]) -> None:
        with self._errors():
            self.offsets[line_number] = self._file.seek(0, os.SEEK_END)
            self._file.write(json.dumps(result).encode() + b"\n")
            self._file.flush()

    def put_in_order(self) -> None:
        """The last step. It goes through a second file, so that a kill leaves either the old one or the new."""
        if list(self.offsets) == sorted(self.offsets):
            return
        try:
            with self._spare.open("wb") as ordered:
                shutil.copymode(self._path, self._spare)
                for _, offset in sorted(self.offsets.items()):
                    self._file.seek(offset)
                    ordered.write(self._file.readline().strip() + b"\n")
                ordered.flush()
                os.fsync(ordered.fileno())
            self._spare.replace(self._path)
        except OSError as error:
            log.warning("%s is whole, but could not be put in the input's order: %s", self._name, error.strerror)
        finally:
            self._spare.unlink(missing_ok=True)

    def close(self) -> None:
        with self._errors():
            self._file.close()

    def _lock(self) -> None:
        with suppress(BlockingIOError):
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # Another run may have just put an ordered copy in its place.
            if os.path.samestat(os.fstat(self._file.fileno()), self._path.stat()):
                return
        raise ConfigError(f"another run is writing {self._name}")

    def _take_answers(self, line_numbers: Mapping[str, int]) -> list[range]:
        """Returns where the lines are that it does not keep."""
        dropped, end = [], 0
        for number, line in enumerate(self._file, 1):
            offset, end = end, end + len(line)
            answered = self._answered_line(line, number, line_numbers)
            if answered is None or answered in self.offsets:
                dropped.append(range(offset, end))
            else:
                self.offsets[answered] = offset
        return dropped

    def _answered_line(self, line: bytes, number: int, line_numbers: Mapping[str, int]) -> int | None:
        cut_short = not line.endswith(b"\n") and _BEGINNING.startswith(line.lstrip()[: len(_BEGINNING)])
        if cut_short or not line.strip():
            return None
        result = self._parse(line, number)
        if result.get("error"):
            return None
        if result["id"] not in line_numbers:
            raise ConfigError(
                f"{self._name}, line {number}: it answers {json.dumps(result.get('custom_id'))[:100]}, which the "
                "input has no longer, or has changed, or --model-name has; "
                "remove that line, or name another output file"
            )
        return line_numbers[result["id"]]

    def _erase(self, dropped: list[range]) -> None:
        """In place, since the disk may have no room for a copy. JSON allows spaces before the next result."""
        for place in dropped:
            self._file.seek(place.start)
            self._file.write(b" " * len(place))
        self._file.seek(max(self.offsets.values(), default=0))
        if self.offsets and not self._file.readline().endswith(b"\n"):
            self._file.write(b"\n")
        self._file.truncate()

    def _parse(self, line: bytes, number: int) -> dict[str, Any]:
        try:
            result: dict[str, Any] = json.loads(line)
            if result["id"].startswith(ID_PREFIX):
                return result
        except (ValueError, LookupError, TypeError, AttributeError):
            pass
        raise ConfigError(f"{self._name}, line {number}: this is not a result of a batch; name another output file")

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise ConfigError(f"cannot write {self._name}: {error.strerror}") from None
