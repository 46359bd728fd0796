"""The folders in --neuron-cache-dir: what names one, and how it comes to be whole."""

import hashlib
import importlib.metadata
import json
import logging
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar, Self

import torch

from draftwire.engine.runners.neuron.plan import Plan
from draftwire.errors import ConfigError

log = logging.getLogger(__name__)

_COMPILING_PACKAGES = ("neuronx-distributed-inference", "neuronx-distributed", "torch-neuronx", "neuronx-cc")
_WORK_VARIABLE = "BASE_COMPILE_WORK_DIR"


class FirstFormatPlan(Plan):
    """What a folder in the first format was compiled by. Its graphs take a chain's steps just as today's do."""

    graph_format: ClassVar[int] = 1

    @classmethod
    def like(cls, plan: Plan) -> Self:
        return cls(plan.longest, plan.width, plan.slots, plan.taps, plan.cores, plan.overrides, chip=plan.chip)

    @property
    def buckets(self) -> list[int]:
        length = -(-(self.longest + self.width) // 128) * 128
        doublings = (128 << power for power in range(length.bit_length()))
        return [*(size for size in doublings if self.width < size < length), length]


def folder_for(cache: str, model: Sequence[Any], plan: Plan, dtype: torch.dtype) -> Path:
    """NxD Inference does not check what a folder was compiled for, so its name must. `model` is any JSON."""
    versions = [each.version for name in _COMPILING_PACKAGES for each in importlib.metadata.distributions(name=name)]
    inputs = [*model, plan.fields(dtype), plan.overrides, plan.taps, plan.graph_format, plan.chip, versions]
    text = json.dumps(inputs, sort_keys=True, default=str)
    return Path(cache).expanduser() / hashlib.sha256(text.encode()).hexdigest()[:32]


def compile_into(folder: Path, model: Any) -> None:
    """The folder appears whole or not at all, even if the compiler is interrupted or another process races it."""
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix="partial-", dir=folder.parent) as scratch:
            partial = Path(scratch, "model")
            partial.mkdir()
            with _own_work_folder(Path(os.environ.get(_WORK_VARIABLE) or folder.parent)):
                model.compile(str(partial))
            partial.rename(folder)
    except OSError as error:
        if not folder.is_dir():
            raise ConfigError(f"cannot compile into --neuron-cache-dir {folder.parent}: {error}") from None


@contextmanager
def _own_work_folder(parent: Path) -> Iterator[None]:
    """NxD Inference starts by deleting its work folder, which by default all processes on a host share."""
    parent.mkdir(parents=True, exist_ok=True)
    before = os.environ.get(_WORK_VARIABLE)
    work = os.environ[_WORK_VARIABLE] = tempfile.mkdtemp(prefix="work-", dir=parent)
    failed = False
    try:
        yield
    except Exception:
        failed = True
        log.error("compiling failed; the compiler's logs are in %s", work)
        raise
    finally:
        if before is None:
            del os.environ[_WORK_VARIABLE]
        else:
            os.environ[_WORK_VARIABLE] = before
        if not failed:
            shutil.rmtree(work, ignore_errors=True)
