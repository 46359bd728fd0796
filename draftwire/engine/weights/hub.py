"""A model's files, from the name that a user gives: transformers' own, or a GGUF."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from draftwire.engine.weights.formats.gguf.config import read_config, read_generation
from draftwire.engine.weights.formats.gguf.files import choose_file, gguf_models, open_gguf
from draftwire.engine.weights.formats.gguf.header import Header
from draftwire.engine.weights.repository import Repository
from draftwire.engine.weights.settings import Settings
from draftwire.errors import ConfigError
from draftwire.process.progress import Progress, no_progress

_CONFIG = "config.json"
_ADAPTER = "adapter_config.json"
_SMALL_FILES = (
    "generation_config.json",
    "*.index.json",
    "tokenizer*.json",
    "tokenizer.model",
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
        place, wanted = _place_and_file(name)
        self._repository = repository = Repository(place, revision, progress)
        if not wanted and repository.has(_ADAPTER):
            raise ConfigError(f"{name} has {_ADAPTER}, and Draftwire does not apply adapters")
        if wanted or (not _has_checkpoint(repository) and gguf_models(repository)):
            self.gguf = open_gguf(repository, choose_file(repository, wanted))
            self.config = read_config(self.gguf)
        elif repository.has(_CONFIG):
            _fetch_settings(repository, _CONFIG)
            self.config = Settings.read(self.folder / _CONFIG)
        else:
            raise repository.lacks("both config.json and a GGUF file, so it is no model that Draftwire reads")

    @property
    def folder(self) -> Path:
        return self._repository.folder

    @property
    def location(self) -> str:
        """The name under which another process on this host finds the same files, without the Hub."""
        return self.gguf.metadata.source if self.gguf else str(self.folder)

    @property
    def generation(self) -> Settings:
        return read_generation(self.gguf.metadata) if self.gguf else self.settings("generation_config.json")

    def settings(self, filename: str) -> Settings:
        """One of the small JSON files, which is empty if absent."""
        path = self.folder / filename
        return Settings.read(path) if path.is_file() else Settings({}, str(path))

    def has(self, filename: str) -> bool:
        return self._repository.has(filename)

    def fetch(self, filenames: Sequence[str]) -> list[Path]:
        """Those of the files that exist."""
        return self._repository.fetch(filenames)

    def require_plain(self, runner: str) -> None:
        """For a runner that has transformers read the folder."""
        if self.gguf:
            raise ConfigError(f"{self.name} is a GGUF, which the {runner} runner does not read: use cpu or torch")


def _place_and_file(name: str) -> tuple[str, str]:
    """A folder or a repository, and what the name says about which GGUF in it is meant."""
    path = Path(name).expanduser()
    if path.is_file():
        return str(path.parent), path.name
    if path.is_dir():
        return name, ""
    if ":" in name:
        place, _, wanted = name.rpartition(":")
        return place, wanted
    if name.lower().endswith(".gguf"):
        owner, *rest = name.split("/", 2)
        if not rest or Path(owner or "/").expanduser().is_dir():
            raise ConfigError(f"model file {name} does not exist")
        return f"{owner}/{rest[0]}", "".join(rest[1:])
    return name, ""


def _has_checkpoint(repository: Repository) -> bool:
    """Some who publish GGUF files put the original's config.json beside them."""
    weights = (".safetensors", ".bin", ".pt", ".index.json")
    return repository.has(_CONFIG) and any(name.endswith(weights) for name in repository.listing())


def _fetch_settings(repository: Repository, first: str) -> None:
    small = [name for name in repository.listing() if any(fnmatchcase(name, each) for each in _SMALL_FILES)]
    repository.fetch([first, *small])
