"""A tensor that is still in its file, and the two kinds of file that transformers saves."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
import xxhash
from safetensors import SafetensorError, safe_open

from draftwire.engine.weights.quantized import QuantizedMatrix, Weight
from draftwire.errors import ConfigError, first_line

View = Callable[[torch.Tensor], torch.Tensor]


@dataclass(frozen=True)
class StoredTensor:
    shape: tuple[int, ...]
    read: Callable[[], torch.Tensor]

    def viewed(self, view: View) -> "StoredTensor":
        shape = view(torch.empty(self.shape, device="meta")).shape
        return StoredTensor(tuple(shape), lambda: view(self.read()))


@dataclass(frozen=True)
class StoredMatrix:
    """A quantized one."""

    shape: tuple[int, ...]
    read: Callable[[], QuantizedMatrix]
    digest: Callable[[], bytes]  # of the bytes that it is decoded from

    def viewed(self, view: View) -> "StoredMatrix":
        """The view may choose and reorder rows, and nothing else."""
        outputs, inputs = self.shape
        rows = view(torch.arange(outputs)[:, None])[:, 0]
        return replace(self, shape=(len(rows), inputs), read=lambda: self.read()[rows])


Stored = StoredTensor | StoredMatrix

Tensors = dict[str, Stored]


def stored_bytes(weight: Weight) -> int:
    """About what it takes in its file."""
    return len(weight) * weight.inputs * weight.form.bits // 8 if isinstance(weight, QuantizedMatrix) else weight.nbytes


def digest_of(tensor: torch.Tensor) -> bytes:
    return xxhash.xxh3_128_digest(tensor.reshape(-1).view(torch.uint8).numpy().data)


def tensors_in(path: Path) -> dict[str, StoredTensor]:
    if path.suffix != ".safetensors":
        tensors = _unpickle(path)
        return {name: StoredTensor(tuple(each.shape), each.detach().contiguous) for name, each in tensors.items()}
    try:
        with safe_open(path, "pt") as file:
            shapes = {name: tuple(file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118
    except (SafetensorError, OSError) as error:
        raise ConfigError(f"{path} is truncated or damaged: {first_line(error)}") from None
    return {name: StoredTensor(shape, partial(_read, path, name)) for name, shape in shapes.items()}


def _read(path: Path, name: str) -> torch.Tensor:
    # A mapping of its own, whose pages stop counting as ours when the tensor is dropped.
    with safe_open(path, "pt") as file:
        tensor: torch.Tensor = file.get_tensor(name)
    return tensor


def _unpickle(path: Path) -> dict[str, torch.Tensor]:
    try:
        tensors = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged pickle raises nearly anything
        problem = "holds more than tensors, and its code is never run" if "weights_only" in str(error) else None
        raise ConfigError(f"{path} {problem or f'is truncated or damaged: {first_line(error)}'}") from None
    if not isinstance(tensors, dict) or not all(isinstance(tensor, torch.Tensor) for tensor in tensors.values()):
        raise ConfigError(f"{path} does not hold a dictionary of tensors")
    return tensors
