"""A model's files, in a folder or on the Hugging Face Hub."""

import inspect
import io
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase
from functools import cached_property, partial
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any, TypeVar

from huggingface_hub import HfApi, constants, errors, get_token, hf_hub_download, try_to_load_from_cache
from tqdm import tqdm

from draftwire.engine.weights.retries import with_retries
from draftwire.engine.weights.settings import Settings
from draftwire.errors import ConfigError, first_line
from draftwire.process.progress import Progress, no_progress

log = logging.getLogger(__name__)

T = TypeVar("T")

_DOWNLOADS = 8  # at once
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
    """Settings and tokenizer are fetched at once, and weights only when asked for."""

    def __init__(self, name: str, revision: str | None = None, progress: Progress = no_progress) -> None:
        self.name = name
        self.progress = progress
        self._on_hub: list[str] = []  # the files that can be downloaded
        self.folder = Path(name).expanduser()
        if self.folder.is_file():
            raise ConfigError(f"{name} is a file; a model is a hub name, or a folder with config.json and weights")
        if not self.folder.is_dir():
            if name.startswith(("/", ".", "~")) or name.count("/") > 1:
                raise ConfigError(f"model folder {name} does not exist")
            self._look_up(revision)
            self.fetch([file for file in self._on_hub if any(fnmatchcase(file, each) for each in _SMALL_FILES)])
        if self.has(_ADAPTER):
            raise ConfigError(
                f"{name} has {_ADAPTER}, and Draftwire does not apply adapters: merge it into its model with PEFT's "
                "merge_and_unload(), and serve the folder that is saved from that"
            )
        if not (self.folder / _CONFIG).is_file():
            raise ConfigError(f"{name} has no config.json; Draftwire reads transformers checkpoints, not GGUF or ONNX")
        self.config = Settings.read(self.folder / _CONFIG)

    def settings(self, filename: str) -> Settings:
        """One of the small JSON files, which is empty if absent."""
        path = self.folder / filename
        return Settings.read(path) if path.is_file() else Settings({}, str(path))

    def has(self, filename: str) -> bool:
        return filename in self._on_hub or (self.folder / filename).is_file()

    def fetch(self, filenames: Sequence[str]) -> list[Path]:
        """Those of the files that exist."""
        if wanted := [filename for filename in filenames if filename in self._on_hub]:
            # The folder is named for the commit, so a branch cannot move between two downloads.
            with ThreadPool(min(len(wanted), _DOWNLOADS)) as pool:  # unlike an executor's, its threads hold up no exit
                list(pool.imap_unordered(partial(self._download, revision=self.folder.name), wanted))
        return [path for filename in filenames if (path := self.folder / filename).is_file()]

    def _look_up(self, revision: str | None) -> None:
        # `snapshot_download` needs a listing that some mirrors lack, and then passes off a partial cache as whole.
        try:
            info = self._ask(HfApi().model_info, revision, timeout=constants.DEFAULT_REQUEST_TIMEOUT)
        except ConfigError:
            if not isinstance(cached := try_to_load_from_cache(self.name, _CONFIG, revision=revision), str):
                raise
            self.folder = Path(cached).parent
            return
        listed = [file.rfilename for file in info.siblings or ()]
        if first := next((name for name in (_ADAPTER, _CONFIG) if name in listed), None):
            self._on_hub, self.folder = listed, self._download(first, revision).parent

    def _download(self, filename: str, revision: str | None) -> Path:
        bar = _reporting_bar(self.progress, f"Downloading {self.name}/{filename}")
        # The huggingface_hub that transformers 4 needs draws its own bar.
        options = {"tqdm_class": bar} if "tqdm_class" in inspect.signature(hf_hub_download).parameters else {}
        return Path(self._ask(hf_hub_download, revision, filename=filename, **options))

    def _ask(self, request: Callable[..., T], revision: str | None, **options: Any) -> T:
        token = False if self._token_problem else None
        with _explained(self.name, revision, self._token_problem):
            return with_retries(partial(request, self.name, revision=revision, token=token, **options))

    @cached_property
    def _token_problem(self) -> str:
        try:
            get_token()
        except OSError as error:
            problem = (
                f"the token in {constants.HF_TOKEN_PATH} cannot be read ({error.strerror}): "
                f"make that file readable by user {os.getuid()}, or set HF_TOKEN instead"
            )
            log.warning("%s. Until then, only public models can be downloaded", problem)
            return problem
        return ""


@contextmanager
def _explained(name: str, revision: str | None, token_problem: str) -> Iterator[None]:
    try:
        yield
        return
    except errors.GatedRepoError:
        problem = f"is gated: accept its terms at https://huggingface.co/{name} and set HF_TOKEN"
    except errors.RevisionNotFoundError:
        problem = f"has no revision {revision}"
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        problem = "is not a folder, and the Hugging Face Hub does not have it (a private one needs HF_TOKEN)"
    except errors.OfflineModeIsEnabled:
        problem = "is not a folder or in the cache, and HF_HUB_OFFLINE is set"
    except Exception as error:  # each release of huggingface_hub has its own HTTP library's errors
        cause = isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__
        problem = f"is not a folder or in the cache, and could not be downloaded: {first_line(cause or error)}"
    raise ConfigError("; ".join(filter(None, [f"model {name} {problem}", token_problem])))


def _reporting_bar(progress: Progress, label: str) -> Any:
    class Bar(tqdm):  # type: ignore[type-arg]
        """Hands the bytes written to `progress`, and draws nothing. A small file gets no bar of its own."""

        def __init__(self, *args: Any, **options: Any) -> None:
            options.pop("name", None)
            self._counts_bytes = not options.get("desc", "").endswith("downloading bytes")  # Xet's second bar
            super().__init__(*args, **{**options, "file": io.StringIO(), "disable": False})

        def display(self, msg: str | None = None, pos: int | None = None) -> None:
            if self._counts_bytes and self.total and self.total > 1e6:
                progress(label, int(self.n), int(self.total))

    return Bar
