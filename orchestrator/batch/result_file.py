"""The output file, which is also all that a later run needs to go on from where this one was stopped."""

import fcntl
import json
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from draftwire.errors import ConfigError
from orchestrator.batch.request_file import ID_PREFIX

_BEGINNING = json.dumps({"id": ID_PREFIX}).encode().removesuffix(b'"}')  # of every line


class ResultFile:
    """Keeps the answers that it finds, and drops failures and a line that was cut short, which are then tried again."""

    def __init__(self, path: Path, line_numbers: Mapping[str, int]) -> None:
        """`line_numbers` are those of the input, by id."""
        self.answered: set[str] = set()
        self._name, self._path = path, path.resolve()
        self._places: list[tuple[int, int]] = []  # each result's line number in the input, and its offset here
        self._open_files = ExitStack()
        if str(path) == "-" or (self._path.exists() and not self._path.is_file()):
            raise ConfigError(f"{path} must be a file, from which a later run can resume")
        try:
            with self._errors():
                self._file = self._open(self._path)
                self._take_answers(line_numbers)
                self.put_in_order()
        except BaseException:
            self.close()
            raise

    def add(self, line_number: int, result: Mapping[str, Any]) -> None:
        with self._errors():
            self._places.append((line_number, self._file.seek(0, os.SEEK_END)))
            self._file.write(json.dumps(result).encode() + b"\n")
            self._file.flush()

    def put_in_order(self) -> None:
        """Through a second file, so that a kill leaves either the old one or the new."""
        spare = self._path.with_name(f".{self._path.name}.tmp")
        with self._errors():
            spare.unlink(missing_ok=True)
            ordered, places = self._open(spare), []
            shutil.copymode(self._path, spare)
            for number, offset in sorted(self._places):
                self._file.seek(offset)
                places.append((number, ordered.tell()))
                ordered.write(self._file.readline().strip() + b"\n")
            ordered.flush()
            os.fsync(ordered.fileno())
            spare.replace(self._path)
        self._file, self._places = ordered, places

    def close(self) -> None:
        with self._errors():
            self._open_files.close()

    def _open(self, path: Path) -> BinaryIO:
        """It stays locked after it has been replaced, since another run may have opened it just before."""
        file = self._open_files.enter_context(path.open("a+b"))
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ConfigError(f"another run is writing {self._name}") from None
        return file

    def _take_answers(self, line_numbers: Mapping[str, int]) -> None:
        end = self._file.seek(0)
        for number, line in enumerate(self._file, 1):
            offset, end = end, end + len(line)
            cut_short = not line.endswith(b"\n") and _BEGINNING.startswith(line[: len(_BEGINNING)])
            if cut_short or not line.strip():
                continue
            result = self._parse(line, number)
            if result.get("error") or result["id"] in self.answered:
                continue
            if result["id"] not in line_numbers:
                raise ConfigError(
                    f"{self._name}, line {number}: it answers {json.dumps(result.get('custom_id'))[:100]}, which the "
                    "input has no longer, or has changed; remove that line, or name another output file"
                )
            self.answered.add(result["id"])
            self._places.append((line_numbers[result["id"]], offset))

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
