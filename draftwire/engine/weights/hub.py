"""A model's files, from the name that a user gives: transformers' own or a GGUF, and perhaps an adapter."""

import copy
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Self

from draftwire.engine.weights.formats.gguf.gguf_config import read_config, read_generation
from draftwire.engine.weights.formats.gguf.gguf_files import choose_file, gguf_models, open_gguf
from draftwire.engine.weights.formats.gguf.header import Header
from draftwire.engine.weights.formats.gguf.heads import head_config, is_head
from draftwire.engine.weights.formats.lora import ADAPTER_CONFIG, Adapter
from draftwire.engine.weights.formats.modelopt import MODELOPT_CONFIG, with_modelopt_config
from draftwire.engine.weights.formats.table import quantization_config
from draftwire.engine.weights.overrides import changed_fields
from draftwire.engine.weights.repository import Repository, place_and_file, require_readable
from draftwire.engine.weights.settings import Settings
from draftwire.errors import ConfigError
from draftwire.process.commands.json_flags import read_object
from draftwire.process.progress import Progress, no_progress

# In the order in which transformers looks for them, and then Medusa's.
WEIGHT_FILES = tuple(
    name + ending
    for name in ("model.safetensors", "pytorch_model.bin", "medusa_lm_head.safetensors", "medusa_lm_head.pt")
    for ending in ("", ".index.json")
)

_CONFIG = "config.json"
_TOKENIZERS = ("tokenizer.json", "tokenizer.model", "vocab.json", "tiktoken.model")
_SMALL_FILES = (
    "generation_config.json",
    MODELOPT_CONFIG,
    "*.index.json",
    "preprocessor_config.json",
    "processor_config.json",
    "tokenizer*.json",
    "tokenizer.model",
    "tiktoken.model",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.j*",
    "additional_chat_templates/*.jinja",
)


class ModelFiles:
    """Settings and tokenizer are fetched at once, and weights only when asked for, unless one GGUF holds them all."""

    def __init__(self, name: str, revision: str | None = None, progress: Progress = no_progress) -> None:
        self.name = name
        self.progress = progress
        self.gguf: Header | None = None
        self.adapter: Adapter | None = None
        self.overrides: dict[str, Any] = {}  # the fields in which `config` differs from the file, by --hf-overrides
        place, wanted = place_and_file(name)
        repository = Repository(place, revision, progress)
        if wanted or not repository.has(ADAPTER_CONFIG):
            self._open(repository, wanted)
            return
        adapter = _open_adapter(repository)
        if _has_checkpoint(repository):
            self._open(repository, "")
        else:
            self._open_base(adapter)
        self._adapt(adapter)

    def with_adapter(self, name: str | None) -> Self:
        """The same model with this adapter, if one is named."""
        if not name:
            return self
        path = Path(name).expanduser()
        require_readable(path)
        if path.is_file() and not path.name.startswith("adapter_"):
            raise ConfigError(f"{name} is a file; --lora takes the folder or the hub name of a PEFT adapter")
        place = str(path.parent) if path.is_file() else name
        if self.adapter and self.adapter.name == place:
            return self
        if self.adapter:
            raise ConfigError(f"{self.name} has an adapter of its own, so --lora cannot add a second")
        adapted = copy.copy(self)
        adapted._adapt(_open_adapter(Repository(place, None, self.progress)))
        return adapted

    def with_overrides(self, text: str | None) -> Self:
        """The same model with --hf-overrides applied."""
        if not text:
            return self
        changed = copy.copy(self)
        changed.overrides = changed_fields(self.config, read_object(text))
        changed.config = self.config.updated(changed.overrides)
        return changed

    @property
    def folder(self) -> Path:
        return self.repository.folder

    @property
    def location(self) -> str:
        """The name under which another process on this host finds the same files, without the Hub."""
        return self.gguf.metadata.source if self.gguf else str(self.folder)

    @property
    def tokenizer_folder(self) -> Path | None:
        """None if there is no tokenizer but a GGUF's. An adapter may have been trained with one of its own."""
        folders = [self.adapter.folder] if self.adapter else []
        folders += [] if self.gguf else [self.folder]
        return next((folder for folder in folders if any((folder / name).is_file() for name in _TOKENIZERS)), None)

    @property
    def generation(self) -> Settings:
        return read_generation(self.gguf.metadata) if self.gguf else self.settings("generation_config.json")

    def settings(self, filename: str) -> Settings:
        """One of the small JSON files, which is empty if absent."""
        path = self.folder / filename
        return Settings.read(path) if path.is_file() else Settings({}, str(path))

    def has(self, filename: str) -> bool:
        return self.repository.has(filename)

    def fetch(self, filenames: Sequence[str]) -> list[Path]:
        """Those of the files that exist."""
        return self.repository.fetch(filenames)

    def excerpt(self, shard: str, tensors: Sequence[str]) -> Path | None:
        return self.repository.excerpt(shard, tensors)

    def require_plain(self, runner: str, why: str = "") -> None:
        """For a runner that has transformers read the folder. `why` says how it came to be chosen."""
        method = quantization_config(self.config).optional("quant_method", str)
        kinds = {"is a GGUF": self.gguf, "has an adapter": self.adapter, f"is quantized with {method}": method}
        if kind := next(filter(kinds.get, kinds), None):
            remedy = why or "use the cpu or the torch runner"
            raise ConfigError(f"{self.name} {kind}, which the {runner} runner does not take; {remedy}")

    def _open(self, repository: Repository, wanted: str) -> None:
        self.repository = repository
        if wanted or (not _has_checkpoint(repository) and gguf_models(repository)):
            self.gguf = open_gguf(repository, choose_file(repository, wanted))
            self.config = head_config(self.gguf) if is_head(self.gguf) else read_config(self.gguf)
        elif repository.has(_CONFIG):
            _fetch_settings(repository, _CONFIG)
            self.config = Settings.read(self.folder / _CONFIG)
            if repository.has(MODELOPT_CONFIG) and not quantization_config(self.config).values:
                self.config = with_modelopt_config(self.config, self.settings(MODELOPT_CONFIG))
        else:
            raise repository.lacks("both config.json and a GGUF file, so it is no model that Draftwire reads")

    def _open_base(self, adapter: Adapter) -> None:
        try:
            place, wanted = place_and_file(adapter.config.get("base_model_name_or_path", str))
            base = Repository(place, adapter.config.optional("revision", str), self.progress)
            if not wanted and base.has(ADAPTER_CONFIG):
                raise ConfigError(f"its base {base.name} is an adapter too")
            self._open(base, wanted)
            if quantization_config(self.config).values:
                raise ConfigError(f"its base {base.name} is quantized")
        except ConfigError as error:
            remedy = f"give its unquantized base as the model, with --lora {self.name}"
            raise ConfigError(f"{self.name} is an adapter, and {error}; {remedy}") from None

    def _adapt(self, adapter: Adapter) -> None:
        self.adapter, self.config = adapter, adapter.adjusted(self.config)


def _open_adapter(repository: Repository) -> Adapter:
    _fetch_settings(repository, ADAPTER_CONFIG)
    return Adapter(repository)


def _has_checkpoint(repository: Repository) -> bool:
    """Some who publish a GGUF or an adapter put the original's config.json beside it."""
    return repository.has(_CONFIG) and any(repository.has(name) for name in WEIGHT_FILES)


def _fetch_settings(repository: Repository, first: str) -> None:
    small = [name for name in repository.listing() if any(fnmatchcase(name, each) for each in _SMALL_FILES)]
    repository.fetch([first, *small])
