"""Choosing one GGUF among a repository's files, and joining the parts of a split one."""

import re
from pathlib import Path

from draftwire.engine.weights.formats.gguf.header import Entry, Header, read_header
from draftwire.engine.weights.repository import Repository
from draftwire.errors import ConfigError

_ENDING = re.compile(r"(-(?P<number>\d{5})-of-(?P<count>\d{5}))?\.gguf$", re.IGNORECASE)
# How the files of draft heads begin, the best kind first. Others name a model with a head inside "-MTP-".
_HEADS = ("mtp-", "dspark-", "dflash-", "eagle3-")
_NO_MODEL = re.compile(r"mmproj|imatrix\.gguf$|^\.", re.IGNORECASE)  # what else is published or left beside a model
_USUAL_TYPES = ("Q4_K_M", "Q8_0")  # llama.cpp's choice among a repository's files
_MTP_LAYERS = re.compile(rb"\.nextn_predict_layers.{4}[^\0]", re.DOTALL)  # the key, its type, and a count above 0
_SETTINGS_BYTES = 1 << 17


def gguf_models(repository: Repository) -> dict[str, str]:
    """Each model's name, and one of its files."""
    files = [name for name in _gguf_files(repository) if not is_named_as_head(name)]
    return {_ENDING.sub("", name): name for name in files if not _NO_MODEL.search(Path(name).name)}


def gguf_heads(repository: Repository) -> dict[str, list[str]]:
    """The files of each kind of draft head that there is, the best kind first."""
    files = _gguf_files(repository)
    kinds = {kind: [name for name in files if Path(name).name.lower().startswith(kind)] for kind in _HEADS}
    return {kind: names for kind, names in kinds.items() if names}


def is_named_as_head(filename: str) -> bool:
    return bool(_ENDING.search(filename)) and Path(filename).name.lower().startswith(_HEADS)


def choose_file(repository: Repository, wanted: str) -> str:
    """`wanted` is a file's name, a part of one such as Q4_K_M, or empty."""
    if repository.has(wanted):
        return wanted
    models, tag = gguf_models(repository), re.escape(_ENDING.sub("", wanted))
    patterns = (rf"^{tag}$", rf"(^|[-._/]){tag}($|[-./])") if wanted else ("",)
    for pattern in patterns:
        found = [name for name in models if re.search(pattern, name, re.IGNORECASE)]
        if len(found) == 1:
            return models[found[0]]
    # A folder may hold different models, among which only the user can choose.
    for usual in _USUAL_TYPES if not wanted and not Path(repository.name).expanduser().is_dir() else ():
        if len(typed := [name for name in found if name.upper().endswith(usual)]) == 1:
            return models[typed[0]]
    if found:
        example = f"{repository.name}:{models[found[0]] if wanted else re.split('[-./]', found[0])[-1]}"
        raise ConfigError(f"{repository.name} has several GGUF files; name one, as in {example}: {', '.join(found)}")
    raise repository.lacks(f"a GGUF file for {wanted}" + f"; it has {', '.join(models)}" * bool(models))


def open_gguf(repository: Repository, filename: str) -> Header:
    """Any part of a split set stands for all."""
    parts = parts_of(filename)
    if missing := next((part for part in parts if not repository.has(part)), None):
        raise repository.lacks(f"{missing}, one of the model's {len(parts)} parts")
    headers = [read_header(path) for path in repository.fetch(parts)]
    metadata = headers[0].metadata
    count = metadata.get("split.count", int, 0)
    if count > len(parts):
        raise metadata.error(
            "split.count", f"says that it is one of {count} parts, named as *-00001-of-{count:05}.gguf"
        )
    entries: dict[str, Entry] = {name: entry for header in headers for name, entry in header.entries.items()}
    expected = metadata.get("split.tensors.count", int, len(entries))
    if count > 1 and not expected == len(entries) == sum(len(header.entries) for header in headers):
        raise ConfigError(f"the parts of {metadata.source} are from different splits: they lack or repeat tensors")
    return Header(metadata, entries)


def has_mtp_layers(repository: Repository, filename: str) -> bool:
    """From the file's beginning alone, where its settings precede its vocabulary."""
    return bool(_MTP_LAYERS.search(repository.beginning(parts_of(filename)[0], _SETTINGS_BYTES)))


def parts_of(filename: str) -> list[str]:
    ending = _ENDING.search(filename)
    if not ending or not int(ending["count"] or 0):
        return [filename]
    before, after = filename[: ending.start("number")], filename[ending.end("number") :]
    return [f"{before}{number:05}{after}" for number in range(1, int(ending["count"]) + 1)]


def _gguf_files(repository: Repository) -> list[str]:
    return sorted(name for name in repository.listing() if _ENDING.search(name))
