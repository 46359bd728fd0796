"""The output folder: whose it is, what an interrupted run left there, and writes that are whole or absent."""

import fcntl
import json
import os
import shutil
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from draftwire.engine.weights.settings import Settings
from draftwire.errors import ConfigError, first_line

_RECORD = "training.json"
_RECORD_SECONDS = 30.0  # about the most work that an interruption loses
_PARTIAL = ".partial"


class Run:
    """A training run and its folder. The record there marks the folder as ours, and says how far the run got."""

    def __init__(self, folder: Path, recipe: Mapping[str, Any], started: float) -> None:
        """`recipe` has the flags that a resumed run must repeat. `started` is by `time.monotonic`."""
        self.folder = folder
        self.scratch = folder / "unfinished"
        self._recipe = dict(recipe)
        record = self._read_record()
        self.resumed = bool(record.values)
        self.written = record.get("written", bool, False)  # all the texts are there
        self.progress = record.get("progress", float, 0.0)  # of the fitting, from 0 to 1
        self._origin = started - record.get("seconds", float, 0.0)
        self._recorded_at = self.seconds

    @property
    def seconds(self) -> float:
        """The time used, in this attempt and those before it."""
        return time.monotonic() - self._origin

    @property
    def record_is_due(self) -> bool:
        return self.seconds >= self._recorded_at + _RECORD_SECONDS

    def record(self, **results: Any) -> None:
        self._recorded_at = self.seconds
        state = {"seconds": round(self.seconds, 1), "written": self.written, "progress": self.progress}
        _write_json(self.folder / _RECORD, {"recipe": self._recipe, **state, **results})
        self.scratch.mkdir(exist_ok=True)

    def finish(self, config: Mapping[str, Any], tensors: Mapping[str, torch.Tensor], **results: Any) -> None:
        # The config goes second, because a folder without it is not yet a model.
        write_tensors(self.folder / "model.safetensors", tensors)
        _write_json(self.folder / "config.json", config)
        self.record(finished=True, **results)
        shutil.rmtree(self.scratch)

    def _read_record(self) -> Settings:
        names = {path.name for path in self.folder.iterdir()} - {_RECORD + _PARTIAL}
        if not names:
            return Settings({}, _RECORD)
        record = Settings.read(self.folder / _RECORD) if _RECORD in names else None
        if record is None or "draftwire" not in record.section("recipe"):
            raise ConfigError(f"{self.folder} is not empty, and train did not make it: choose another --output")
        if record.get("finished", bool, False):
            shutil.rmtree(self.scratch, ignore_errors=True)  # a run that was stopped at its very end leaves this
            raise ConfigError(f"{self.folder} holds a finished head: delete it, or choose another --output")
        for name, value in self._recipe.items():
            if (old := record.section("recipe").values.get(name)) != value:
                raise ConfigError(
                    f"{self.folder} holds an unfinished run whose {name} is {old}, not {value}: "
                    "repeat its flags to resume it, or choose another --output"
                )
        return record


@contextmanager
def open_run(output: str, recipe: Mapping[str, Any], started: float) -> Iterator[Run]:
    folder = Path(output).expanduser()
    if folder.is_file():
        raise ConfigError(f"--output {output} is a file, and must be a folder")
    with ExitStack() as stack:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ConfigError(f"another run is training in {output}") from None
        except OSError as error:
            raise ConfigError(f"cannot use --output {output}: {error.strerror}") from None
        yield Run(folder, recipe, started)


def write_tensors(path: Path, tensors: Mapping[str, torch.Tensor]) -> None:
    with _replacing(path) as partial:
        save_file({name: each.detach().cpu().contiguous() for name, each in tensors.items()}, partial, {"format": "pt"})
        partial.chmod(path.parent.stat().st_mode & 0o666)  # safetensors makes a file that only its owner can read


def read_tensors(path: Path) -> dict[str, torch.Tensor]:
    try:
        return load_file(path)
    except (SafetensorError, OSError) as error:
        raise ConfigError(f"{path} is damaged, so delete it and run again: {first_line(error)}") from None


def _write_json(path: Path, values: Mapping[str, Any]) -> None:
    with _replacing(path) as partial:
        partial.write_text(json.dumps(values, indent=2) + "\n")


@contextmanager
def _replacing(path: Path) -> Iterator[Path]:
    partial = path.with_name(path.name + _PARTIAL)
    try:
        yield partial
        with partial.open("rb") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    except (SafetensorError, OSError) as error:
        raise ConfigError(f"cannot write {path}: {getattr(error, 'strerror', None) or first_line(error)}") from None
    finally:
        partial.unlink(missing_ok=True)
