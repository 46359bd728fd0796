"""Files in a folder, or in a repository on the Hugging Face Hub."""

import hashlib
import inspect
import io
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from http.client import HTTPException
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from huggingface_hub import HfApi, constants, errors, get_hf_file_metadata, get_token, hf_hub_download, hf_hub_url
from tqdm import tqdm

from draftwire.engine.weights.excerpts import download_excerpt, read_range
from draftwire.engine.weights.retries import with_retries
from draftwire.errors import ConfigError, first_line
from draftwire.process.progress import Progress, no_progress

log = logging.getLogger(__name__)

T = TypeVar("T")

_DOWNLOADS = 8  # at once


class Size(NamedTuple):
    """Of some files, in bytes."""

    total: int = 0
    to_download: int = 0


class Repository:
    def __init__(self, name: str, revision: str | None = None, progress: Progress = no_progress) -> None:
        self.name = name
        self.progress = progress
        self.folder = Path(name).expanduser()  # for one on the Hub, it is known from the first download on
        self._revision = revision
        require_readable(self.folder)
        self.is_local = self.folder.is_dir()
        self._on_hub: list[str] = []  # the files that can be downloaded
        self._pinned = False  # to a commit
        self._unreachable = ""  # why the cache stands in for the Hub
        if not self.is_local:
            if name.startswith(("/", ".", "~")) or name.count("/") > 1:
                raise ConfigError(f"model folder {name} does not exist")
            self._look_up()

    def listing(self) -> list[str]:
        """Of a folder, only its own files and those of the folders in it."""
        if not self.is_local:
            return self._on_hub
        paths = (*self.folder.glob("*"), *self.folder.glob("*/*"))
        return [str(path.relative_to(self.folder)) for path in paths if os.path.isfile(path)]  # noqa: PTH113

    def has(self, filename: str) -> bool:
        if not self.is_local:
            return filename in self._on_hub
        require_readable(self.folder / filename)
        return (self.folder / filename).is_file()

    def lacks(self, what: str) -> ConfigError:
        if self._unreachable:
            return ConfigError(f"{self._unreachable}; what is cached of it lacks {what}")
        return ConfigError(f"{self.name} lacks {what}")

    def fetch(self, filenames: Sequence[str]) -> list[Path]:
        """Those of the files that exist."""
        wanted = [filename for filename in filenames if filename in self._on_hub]
        if wanted and not self._pinned:
            first = wanted.pop(0)
            self.folder, self._pinned = self._download(first, self._revision).parents[first.count("/")], True
        if wanted:
            # The folder is named for the commit, so a branch cannot move between two downloads.
            with ThreadPool(min(len(wanted), _DOWNLOADS)) as pool:  # unlike an executor's, its threads hold up no exit
                list(pool.imap_unordered(partial(self._download, revision=self.folder.name), wanted))
        return [self.folder / filename for filename in filenames if self.has(filename)]

    def size(self, filenames: Sequence[str]) -> Size:
        """Nothing is downloaded for it."""
        folder = self.folder if self.is_local else _cached_folder(self.name, self._revision or "main")
        here = {name: (folder / name).stat().st_size for name in filenames if folder and (folder / name).is_file()}
        wanted = [name for name in filenames if name in self._on_hub and name not in here]
        with ThreadPool(_DOWNLOADS) as pool:
            missing = sum(pool.map(self._size_on_hub, wanted))
        return Size(sum(here.values()) + missing, missing)

    def excerpt(self, shard: str, tensors: Sequence[str]) -> Path | None:
        """A file with only these tensors of a shard on the Hub. None if the shard itself is to be used."""
        is_on_hub = shard in self._on_hub and self._pinned
        if not (is_on_hub or self._unreachable) or not shard.endswith(".safetensors") or (self.folder / shard).exists():
            return None
        # Beside the snapshots, so that deleting the model from the cache deletes these too.
        commit, key = self.folder.name, hashlib.sha256(repr([shard, *sorted(tensors)]).encode()).hexdigest()
        path = self.folder.parents[1] / "excerpts" / commit / f"{key}.safetensors"
        if is_on_hub and not path.exists():
            progress = partial(self.progress, f"Downloading a part of {self.name}/{shard}")
            download_excerpt(hf_hub_url(self.name, shard, revision=commit), tensors, path, progress)
        return path if path.exists() else None

    def beginning(self, filename: str, size: int) -> bytes:
        """A file's first bytes. The rest is not downloaded, if the server sends ranges."""
        if filename in self._on_hub:
            with suppress(OSError, HTTPException, ValueError):
                return read_range(hf_hub_url(self.name, filename, revision=self._revision), 0, size)
        try:
            with self.fetch([filename])[0].open("rb") as file:
                return file.read(size)
        except (IndexError, OSError):
            raise self.lacks(f"a readable {filename}") from None

    def _look_up(self) -> None:
        # `snapshot_download` needs a listing that some mirrors lack, and then passes off a partial cache as whole.
        try:
            info = self._ask(HfApi().model_info, self._revision, timeout=constants.DEFAULT_REQUEST_TIMEOUT)
        except ConfigError as error:
            cached = _cached_folder(self.name, self._revision or "main")
            if not cached:
                raise
            self.folder, self.is_local, self._unreachable = cached, True, str(error)
        else:
            self._on_hub = [file.rfilename for file in info.siblings or ()]

    def _download(self, filename: str, revision: str | None) -> Path:
        bar = _reporting_bar(self.progress, f"Downloading {self.name}/{filename}")
        # The huggingface_hub that transformers 4 needs draws its own bar.
        options = {"tqdm_class": bar} if "tqdm_class" in inspect.signature(hf_hub_download).parameters else {}
        return Path(self._ask(hf_hub_download, revision, filename=filename, **options))

    def _size_on_hub(self, filename: str) -> int:
        def request(name: str, revision: str | None, token: bool | None) -> int:
            return get_hf_file_metadata(hf_hub_url(name, filename, revision=revision), token=token).size or 0

        return self._ask(request, self._revision)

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


def require_readable(path: Path) -> None:
    """If it exists. Libraries report a file that may not be read as missing, which misleads in a container."""
    try:
        if path.is_dir():
            os.stat(f"{path}/.")  # noqa: PTH116, since Path drops the dot that tests the right to enter
        elif path.is_file():
            path.open("rb").close()
        elif path.is_symlink():
            raise ConfigError(f"{path} is a link to {path.readlink()}, which does not exist here")
    except PermissionError:
        remedy = "make it and the folders above it readable, as with chmod -R a+rX"
        raise ConfigError(f"user {os.geteuid()} may not read {path}: {remedy}") from None


def place_and_file(name: str) -> tuple[str, str]:
    """A folder or a repository, and what the name says about which GGUF in it is meant."""
    path = Path(name).expanduser()
    require_readable(path)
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


def _cached_folder(name: str, revision: str) -> Path | None:
    """In the layout that huggingface_hub documents. Its own look-up needs the name of a file that is there."""
    cache = Path(constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}")
    branch = cache / "refs" / revision
    folder = cache / "snapshots" / (branch.read_text() if branch.is_file() else revision)
    return folder if folder.is_dir() else None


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
