"""A checkpoint's tensors, read one at a time so that loading takes little more memory than the result."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import accumulate
from operator import itemgetter
from pathlib import Path

import torch
import xxhash
from safetensors import SafetensorError, safe_open

from draftwire.engine.weights.hub import ModelFiles
from draftwire.engine.weights.quantized import Weight
from draftwire.errors import ConfigError, first_line

View = Callable[[torch.Tensor], torch.Tensor]

_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin", "medusa_lm_head.safetensors", "medusa_lm_head.pt")
_INDEX = ".index.json"
_FLOATS = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
_RECOMPUTED = re.compile(r"rotary_emb\.(inv_freq|cos_cached|sin_cached)$")


class Checkpoint:
    """Keeps track of what was taken, because a tensor left over means that the model was misread."""

    def __init__(self, files: ModelFiles, only: tuple[str, ...] = ()) -> None:
        """With `only`, fetch just the shards that hold those tensors."""
        self.name = files.name
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._readers: dict[str, Callable[[], torch.Tensor]] = {}
        self._digests: dict[str, bytes] = {}
        self._progress = files.progress
        self._partial = bool(only)
        self._taken_bytes = 0
        paths = _weight_files(files, only)
        self.bytes = sum(path.stat().st_size for path in paths)
        for path in paths:
            self._index(path)

    def __contains__(self, name: str) -> bool:
        return name in self.shapes

    def shape(self, name: str) -> tuple[int, ...]:
        if name not in self:
            raise ConfigError(f"{self.name} lacks the tensor {name}")
        return self.shapes[name]

    def peek(self, name: str) -> torch.Tensor:
        """A tensor of any type, which does not count as used."""
        self.shape(name)
        return self._readers[name]()

    def take(self, name: str, *shape: int, floating: bool = True, part: tuple[slice, ...] = ()) -> torch.Tensor:
        """A tensor, or only a `part` of it. It may be a view of the file: copy what is to be kept."""
        self._require_shape(name, shape)
        whole = self.peek(name)
        tensor = whole[part].contiguous()
        if floating and tensor.dtype not in _FLOATS:
            raise ConfigError(f"{self.name}: {name} is quantized to {tensor.dtype}, which Draftwire does not read")
        self._digests[name] = xxhash.xxh3_128_digest(tensor.reshape(-1).view(torch.uint8).numpy().data)
        self._taken_bytes += whole.nbytes
        if not self._partial:
            self._progress(f"Loading {self.name}", min(self._taken_bytes, self.bytes - 1), self.bytes)
        return tensor

    def take_matrix(self, name: str, outputs: int, inputs: int) -> Weight:
        """Like `take`, but a quantized matrix stays so."""
        return self.take(name, outputs, inputs)

    def take_optional(self, name: str, *shape: int) -> torch.Tensor | None:
        return self.take(name, *shape) if name in self else None

    def skip(self, name: str) -> None:
        """Leave a tensor out on purpose."""
        self.shapes.pop(name, None)

    def skip_matching(self, pattern: str) -> None:
        for name in [name for name in self.shapes if re.match(pattern, name)]:
            self.skip(name)

    def split(self, name: str, shape: tuple[int, ...], parts: Mapping[str, View]) -> None:
        """Replace a tensor that holds several by views of it, each under a name of its own."""
        self._require_shape(name, shape)
        del self.shapes[name]
        read, stand_in = self._readers.pop(name), torch.empty(shape, device="meta")
        for part, view in parts.items():
            self._add(part, view(stand_in).shape, partial(_viewed, read, view))

    def rename(self, pattern: str, replacement: str) -> None:
        """Bring one publisher's tensor names to the form that a model reads."""
        for name in list(self.shapes):
            if (renamed := re.sub(pattern, replacement, name)) != name:
                if renamed in self:
                    raise ConfigError(f"{self.name} has both {name} and {renamed}, which mean the same")
                self.shapes[renamed], self._readers[renamed] = self.shapes.pop(name), self._readers.pop(name)

    def finish(self) -> str:
        """Check that every tensor was used, and return a hash of them all."""
        if unused := sorted(name for name in self.shapes.keys() - self._digests.keys() if not _RECOMPUTED.search(name)):
            more = f" and {len(unused) - 3} more" if len(unused) > 3 else ""
            raise ConfigError(f"{self.name} has tensors that its model does not use: {', '.join(unused[:3])}{more}")
        self._readers.clear()
        self._progress(f"Loading {self.name}", self.bytes, self.bytes)
        return xxhash.xxh3_128_hexdigest(repr(sorted(self._digests.items())).encode())

    def _require_shape(self, name: str, shape: tuple[int, ...]) -> None:
        if self.shape(name) != shape:
            raise ConfigError(f"{self.name}: {name} has shape {list(self.shapes[name])}, but {list(shape)} is expected")

    def _index(self, path: Path) -> None:
        if path.suffix != ".safetensors":
            for name, tensor in _unpickle(path).items():
                self._add(name, tensor.shape, tensor.detach().contiguous)
            return
        try:
            with safe_open(path, "pt") as file:
                for name in file.keys():  # noqa: SIM118
                    self._add(name, file.get_slice(name).get_shape(), partial(_read, path, name))
        except (SafetensorError, OSError) as error:
            raise ConfigError(f"{path} is truncated or damaged: {first_line(error)}") from None

    def _add(self, name: str, shape: Sequence[int], reader: Callable[[], torch.Tensor]) -> None:
        if name in self:
            raise ConfigError(f"{self.name} has {name} twice, as in two of its shards that are from different saves")
        self.shapes[name], self._readers[name] = tuple(shape), reader


def stacked_rows(heights: Mapping[str, int]) -> dict[str, View]:
    """For `Checkpoint.split`: the parts of a tensor that holds these, one below the other."""
    ends = accumulate(heights.values())
    return {
        name: itemgetter(slice(end - height, end)) for (name, height), end in zip(heights.items(), ends, strict=True)
    }


def _viewed(read: Callable[[], torch.Tensor], view: View) -> torch.Tensor:
    return view(read())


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


class NoWeightsError(ConfigError):
    pass


def _weight_files(files: ModelFiles, only: tuple[str, ...]) -> list[Path]:
    """Those that transformers would take: the one that the config names, or else a whole file before its index."""
    named = files.config.optional("transformers_weights", str)
    choices = [named] if named else [name + ending for name in _WEIGHT_FILES for ending in ("", _INDEX)]
    chosen = next(filter(files.has, choices), None)
    if named and not chosen:
        raise files.config.error("transformers_weights", f"names {named}, which is not there")
    if not chosen:
        raise NoWeightsError(f"{files.name} has no weights: neither model.safetensors nor pytorch_model.bin is there")
    if not chosen.endswith(_INDEX):
        return files.fetch([chosen])
    index = files.settings(chosen).get("weight_map", dict)
    shards = sorted({str(shard) for tensor, shard in index.items() if not only or tensor in only})
    if missing := next((shard for shard in shards if not files.has(shard)), None):
        raise ConfigError(f"{files.name} lacks {missing}, which its index lists")
    return files.fetch(shards)
