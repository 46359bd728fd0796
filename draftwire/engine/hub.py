"""A model's files, in a folder or on the Hugging Face Hub."""

import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from huggingface_hub import constants, errors, snapshot_download
from tqdm import tqdm

from draftwire.engine.settings import Settings
from draftwire.errors import ConfigError, first_line
from draftwire.progress import Progress, no_progress

_SMALL_FILES = (
    "config.json",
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
    """Settings and tokenizer are fetched at once, and weights only when asked for."""

    def __init__(self, name: str, revision: str | None = None, progress: Progress = no_progress) -> None:
        self.name = name
        self.progress = progress
        self._revision = revision
        local = Path(name).expanduser()
        self._on_hub = not local.is_dir()
        if local.is_file():
            raise ConfigError(f"{name} is a file; a model is a hub name, or a folder with config.json and weights")
        if self._on_hub and (name.startswith(("/", ".", "~")) or name.count("/") > 1):
            raise ConfigError(f"model folder {name} does not exist")
        self.folder = self._download(_SMALL_FILES) if self._on_hub else local
        if self._on_hub:
            self._revision = self.folder.name  # the commit, so that a branch cannot move between two downloads
        if not (self.folder / "config.json").is_file():
            raise ConfigError(f"{name} has no config.json; Draftwire reads transformers checkpoints, not GGUF or ONNX")
        self.config = Settings.read(self.folder / "config.json")

    def settings(self, filename: str) -> Settings:
        """One of the small JSON files, which is empty if absent."""
        path = self.folder / filename
        return Settings.read(path) if path.is_file() else Settings({}, str(path))

    def fetch(self, filenames: Sequence[str]) -> list[Path]:
        """Those of the files that exist."""
        paths = [self.folder / filename for filename in filenames]
        if self._on_hub and not constants.HF_HUB_OFFLINE and not all(path.is_file() for path in paths):
            self._download(filenames)
        return [path for path in paths if path.is_file()]

    def _download(self, patterns: Sequence[str]) -> Path:
        name, bar = self.name, _reporting_bar(self.progress, f"Downloading {self.name}")
        try:
            return Path(snapshot_download(name, revision=self._revision, allow_patterns=list(patterns), tqdm_class=bar))
        except errors.GatedRepoError:
            problem = f"is gated: accept its terms at https://huggingface.co/{name} and set HF_TOKEN"
        except errors.RevisionNotFoundError:
            problem = f"has no revision {self._revision}"
        except (errors.RepositoryNotFoundError, errors.HFValidationError):
            problem = "is not a folder, and the Hugging Face Hub does not have it (a private one needs HF_TOKEN)"
        except errors.LocalEntryNotFoundError as error:
            cause = f"the Hub did not give it ({first_line(error.__cause__ or error)})"
            problem = (
                f"is not a folder or in the cache, and {'HF_HUB_OFFLINE is set' if constants.HF_HUB_OFFLINE else cause}"
            )
        except Exception as error:  # each release of huggingface_hub has its own HTTP library's errors
            problem = f"could not be downloaded: {first_line(error)}"
        raise ConfigError(f"model {name} {problem}")


def _reporting_bar(progress: Progress, label: str) -> Any:
    class Bar(tqdm):  # type: ignore[type-arg]
        """Hands the bytes written to `progress`, and draws nothing."""

        def __init__(self, *args: Any, **options: Any) -> None:
            options.pop("name", None)
            self._counts_bytes = options.get("unit") == "B" and options.get("desc") != "Downloading bytes"
            super().__init__(*args, **{**options, "file": io.StringIO(), "disable": False})

        def display(self, msg: str | None = None, pos: int | None = None) -> None:
            if self._counts_bytes and self.total:
                progress(label, int(self.n), int(self.total))

    return Bar
