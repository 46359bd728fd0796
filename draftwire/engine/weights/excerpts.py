"""Downloading a few tensors of a shard, by their byte ranges, into a safetensors file of their own."""

import json
import logging
import tempfile
from collections.abc import Callable, Collection
from http.client import HTTPException
from pathlib import Path
from urllib.request import Request, urlopen

from huggingface_hub import constants
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from draftwire.errors import first_line

log = logging.getLogger(__name__)

_LENGTH_BYTES = 8  # a safetensors file starts with the length of its JSON header
_LONGEST_HEADER = 100_000_000  # as in safetensors
_PIECE = 64 << 20


def download_excerpt(url: str, names: Collection[str], path: Path, progress: Callable[[int, int], None]) -> None:
    """Leaves no file if that cannot be done, as with a mirror that serves no ranges."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            _download(url, names, Path(scratch, path.name), progress)
            Path(scratch, path.name).replace(path)
    except (OSError, HTTPException, ValueError, LookupError, TypeError) as error:
        log.info("a part of %s cannot be had alone (%s), so all of it is fetched", url, first_line(error))


def _download(url: str, names: Collection[str], path: Path, progress: Callable[[int, int], None]) -> None:
    length = int.from_bytes(read_range(url, 0, _LENGTH_BYTES), "little")
    if length > _LONGEST_HEADER:
        raise ValueError("it is no safetensors file")
    data = _LENGTH_BYTES + length
    stored = json.loads(read_range(url, _LENGTH_BYTES, data))

    header, size = {}, 0
    spans: list[list[int]] = []  # neighbours are joined, since a layer of experts has hundreds of tensors
    for name in sorted(names, key=lambda name: stored[name]["data_offsets"]):
        start, stop = stored[name]["data_offsets"]
        header[name] = {**stored[name], "data_offsets": [size, size + stop - start]}
        size += stop - start
        if spans and spans[-1][1] == start:
            spans[-1][1] = stop
        else:
            spans.append([start, stop])

    text = json.dumps(header).encode()
    text += b" " * (-len(text) % _LENGTH_BYTES)  # so that the tensors are aligned
    with path.open("wb") as file:
        file.write(len(text).to_bytes(_LENGTH_BYTES, "little") + text)
        done = 0
        for start, stop in spans:
            for first in range(start, stop, _PIECE):
                done += file.write(read_range(url, data + first, data + min(first + _PIECE, stop)))
                progress(done, size)


def read_range(url: str, start: int, stop: int) -> bytes:
    request = Request(url, headers={"Range": f"bytes={start}-{stop - 1}"})
    for name, value in build_hf_headers().items():
        request.add_unredirected_header(name, value)  # the token is for the Hub, not for the storage that it names
    with urlopen(request, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT) as response:
        if response.status != 206:
            raise ValueError("the server sends no ranges")
        body: bytes = response.read(stop - start)
    if len(body) < stop - start:
        raise ValueError("the reply was cut short")
    return body
