"""A checkpoint's tensors, read one at a time so that loading takes little more memory than the result."""

import re
from collections import defaultdict
from collections.abc import Mapping
from itertools import accumulate
from operator import itemgetter
from pathlib import Path

import torch
import xxhash

from draftwire.engine.weights.formats.gguf.decoding import check_types, quantization_of
from draftwire.engine.weights.formats.gguf.header import Header
from draftwire.engine.weights.formats.gguf.heads import head_tensors, is_head
from draftwire.engine.weights.formats.gguf.tensors import gguf_tensors
from draftwire.engine.weights.formats.table import format_of
from draftwire.engine.weights.hub import WEIGHT_FILES, ModelFiles
from draftwire.engine.weights.quantized import Form, QuantizedMatrix, Weight, dense
from draftwire.engine.weights.settings import Settings
from draftwire.engine.weights.stored import Stored, StoredMatrix, Tensors, digest_of, stored_bytes, tensors_in
from draftwire.engine.weights.stored import View as View
from draftwire.errors import ConfigError

_INDEX = ".index.json"
_FLOATS = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
_DECLARED_TYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}
_RECOMPUTED = re.compile(r"rotary_emb\.(inv_freq|cos_cached|sin_cached)$")


class Checkpoint:
    """Keeps track of what was taken, because a tensor left over means that the model was misread."""

    def __init__(self, files: ModelFiles, only: tuple[str, ...] = (), *, tensors: Tensors | None = None) -> None:
        """With `only`, fetch just those tensors, with the others of their modules. `tensors` are from another file."""
        self.name = files.name
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.quantization = "none"  # or as its format calls it, such as Q4_K_M or gptq
        self._tensors: Tensors = {}
        self._digests: dict[str, bytes] = {}
        self._config = files.config
        self._progress = files.progress
        self._partial = bool(only)
        self._taken_bytes = 0
        if tensors is None:
            tensors = self._read(files, only)
        else:
            self.bytes, self._partial = 0, True
        for name, tensor in tensors.items():
            self._add(name, tensor)

    def __contains__(self, name: str) -> bool:
        return name in self.shapes

    def shape(self, name: str) -> tuple[int, ...]:
        if name not in self:
            raise ConfigError(f"{self.name} lacks the tensor {name}")
        return self.shapes[name]

    def is_quantized(self, name: str) -> bool:
        return isinstance(self._tensors.get(name), StoredMatrix)

    def forms(self) -> frozenset[Form]:
        """Of its quantized matrices."""
        return frozenset(each.read().form for each in self._tensors.values() if isinstance(each, StoredMatrix))

    def float_type(self, name: str) -> torch.dtype:
        """The model's: that of this tensor, or in a quantized checkpoint the one that its config declares."""
        self.shape(name)
        if self.quantization != "none":
            declared = self._config.get("dtype", str, self._config.get("torch_dtype", str, ""))
            if declared in _DECLARED_TYPES or self.is_quantized(name):
                return _DECLARED_TYPES.get(declared, torch.float16)
        return self.peek(name).dtype

    def peek(self, name: str) -> torch.Tensor:
        """A tensor of any type, which does not count as used. A quantized one is expanded."""
        self.shape(name)
        return dense(self._tensors[name].read())

    def take(self, name: str, *shape: int, floating: bool = True, part: tuple[slice, ...] = ()) -> torch.Tensor:
        """A tensor, or only a `part` of it. It may be a view of the file: copy what is to be kept."""
        self._require_shape(name, shape)
        whole = self._tensors[name].read()
        if isinstance(whole, QuantizedMatrix):
            rows, columns = (*part, slice(None), slice(None))[:2]
            tensor = whole[rows].expand()[:, columns].contiguous()
        else:
            tensor = whole[part].contiguous()
        if floating and tensor.dtype not in _FLOATS:
            raise ConfigError(f"{self.name}: {name} is quantized to {tensor.dtype}, which Draftwire does not read")
        self._count(name, whole, digest_of(tensor))
        return tensor

    def take_matrix(self, name: str, outputs: int, inputs: int) -> Weight:
        """Like `take`, but a quantized matrix stays so."""
        self._require_shape(name, (outputs, inputs))
        stored = self._tensors[name]
        if not isinstance(stored, StoredMatrix):
            return self.take(name, outputs, inputs)
        matrix = stored.read()
        self._count(name, matrix, stored.digest() + digest_of(matrix.rows) + repr(matrix.form).encode())
        return matrix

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
        whole = self._tensors.pop(name)
        for part, view in parts.items():
            self._add(part, whole.viewed(view))

    def rename(self, pattern: str, replacement: str) -> None:
        """Bring one publisher's tensor names to the form that a model reads."""
        for name in list(self.shapes):
            if (renamed := re.sub(pattern, replacement, name)) != name:
                if renamed in self:
                    raise ConfigError(f"{self.name} has both {name} and {renamed}, which mean the same")
                self.shapes[renamed], self._tensors[renamed] = self.shapes.pop(name), self._tensors.pop(name)

    def finish(self) -> str:
        """Check that every tensor was used, and return a hash of them all."""
        if unused := sorted(name for name in self.shapes.keys() - self._digests.keys() if not self._is_spare(name)):
            more = f" and {len(unused) - 3} more" if len(unused) > 3 else ""
            raise ConfigError(f"{self.name} has tensors that its model does not use: {', '.join(unused[:3])}{more}")
        self._tensors.clear()
        self._progress(f"Loading {self.name}", self.bytes, self.bytes)
        return xxhash.xxh3_128_hexdigest(repr(sorted(self._digests.items())).encode())

    def _read(self, files: ModelFiles, only: tuple[str, ...]) -> Tensors:
        if files.gguf:
            check_types(files.gguf)
            self.bytes = sum(entry.size for entry in files.gguf.entries.values())
            self.quantization, tensors = quantization_of(files.gguf), _from_gguf(files.gguf, files.config)
            tensors = _of_modules(tensors, () if files.adapter else only)
        else:
            tensors = self._from_shards(files, () if files.adapter else only)
        if files.adapter:
            if self.quantization != "none":
                remedy = "an adapter is merged only into unquantized weights"
                raise ConfigError(f"{self.name} is quantized ({self.quantization}), and {remedy}")
            files.adapter.merge_into(tensors, files.location if files.adapter.name == self.name else self.name)
        return tensors

    def _from_shards(self, files: ModelFiles, only: tuple[str, ...]) -> Tensors:
        self.quantization, quantized = format_of(files.config)
        paths = _weight_files(files, only)
        self.bytes = sum(path.stat().st_size for path in paths)
        # Another layer may have some of its tensors in a shard that was not fetched.
        tensors = _of_modules(_joined(self.name, paths), only)
        if quantized:
            quantized.assemble(tensors, self.name)
        return tensors

    def _is_spare(self, name: str) -> bool:
        """AutoGPTQ gives a bias of zeros to each layer that has none."""
        if name.endswith(".bias") and self.quantization != "none":
            return not self.peek(name).any()
        return bool(_RECOMPUTED.search(name))

    def _require_shape(self, name: str, shape: tuple[int, ...]) -> None:
        if self.shape(name) != shape:
            raise ConfigError(f"{self.name}: {name} has shape {list(self.shapes[name])}, but {list(shape)} is expected")

    def _count(self, name: str, weight: Weight, digest: bytes) -> None:
        self._digests[name] = digest
        self._taken_bytes += stored_bytes(weight)
        if not self._partial:
            self._progress(f"Loading {self.name}", min(self._taken_bytes, self.bytes - 1), self.bytes)

    def _add(self, name: str, tensor: Stored) -> None:
        if name in self:
            raise ConfigError(f"{self.name} has {name} both on its own and as a part of another tensor")
        self.shapes[name], self._tensors[name] = tensor.shape, tensor


def stacked_rows(heights: Mapping[str, int]) -> dict[str, View]:
    """For `Checkpoint.split`: the parts of a tensor that holds these, one below the other."""
    ends = accumulate(heights.values())
    return {
        name: itemgetter(slice(end - height, end)) for (name, height), end in zip(heights.items(), ends, strict=True)
    }


def _from_gguf(header: Header, config: Settings) -> Tensors:
    return head_tensors(header, config) if is_head(header) else gguf_tensors(header, config)


def _joined(model: str, paths: list[Path]) -> Tensors:
    tensors: Tensors = {}
    for shard in map(tensors_in, paths):
        if twice := min(shard.keys() & tensors.keys(), default=None):
            raise ConfigError(f"{model} has {twice} twice, as in two of its shards that are from different saves")
        tensors |= shard
    return tensors


def _of_modules(tensors: Tensors, only: tuple[str, ...]) -> Tensors:
    """The tensors of the modules that `only` has a tensor of, or all if it is empty."""
    modules = set(map(_module, only))
    return {name: tensor for name, tensor in tensors.items() if not only or _module(name) in modules}


def _module(tensor: str) -> str:
    return tensor.rpartition(".")[0]


class NoWeightsError(ConfigError):
    pass


def tensor_names(files: ModelFiles) -> list[str]:
    """As they are stored. Where there is an index, no shard is fetched."""
    if files.gguf:
        return list(_from_gguf(files.gguf, files.config))
    chosen = _choose_file(files)
    if chosen.endswith(_INDEX):
        return list(files.settings(chosen).get("weight_map", dict))
    return list(_joined(files.name, files.fetch([chosen])))


def _choose_file(files: ModelFiles) -> str:
    """The one that transformers would take: the one that the config names, or else a whole file before its index."""
    named = files.config.optional("transformers_weights", str)
    choices = [named] if named else WEIGHT_FILES
    chosen = next(filter(files.has, choices), None)
    if named and not chosen:
        raise files.config.error("transformers_weights", f"names {named}, which is not there")
    if not chosen:
        raise NoWeightsError(f"{files.name} has no weights: neither model.safetensors nor pytorch_model.bin is there")
    return chosen


def _weight_files(files: ModelFiles, only: tuple[str, ...]) -> list[Path]:
    chosen = _choose_file(files)
    if not chosen.endswith(_INDEX):
        return files.fetch([chosen])
    modules, shards = set(map(_module, only)), defaultdict(list)
    for tensor, shard in files.settings(chosen).get("weight_map", dict).items():
        if not only or _module(tensor) in modules:
            shards[str(shard)].append(tensor)
    excerpts = {shard: files.excerpt(shard, tensors) for shard, tensors in shards.items() if only}
    whole = sorted(shard for shard in shards if not excerpts.get(shard))
    if missing := next((shard for shard in whole if not files.has(shard)), None):
        raise ConfigError(f"{files.name} lacks {missing}, which its index lists")
    return [*filter(None, excerpts.values()), *files.fetch(whole)]
