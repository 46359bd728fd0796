"""A message's content: text, or a list of texts and images."""

import base64
import io
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from typing import Any
from urllib.parse import unquote_to_bytes

from draftwire.errors import InvalidRequestError, require
from draftwire.images.spans import ImageLayout
from draftwire.limits import MAX_IMAGE_BYTES


@dataclass(frozen=True)
class Image:
    """The bytes of an image file, or the URL from which the server is to fetch them."""

    data: bytes = field(default=b"", repr=False)
    url: str = ""

    @classmethod
    def from_file(cls, path: str | Path) -> "Image":
        try:
            with Path(path).expanduser().open("rb") as file:
                data = file.read(MAX_IMAGE_BYTES + 1)
        except OSError as error:
            raise InvalidRequestError(f"cannot read {path}: {error.strerror}") from None
        require(len(data) <= MAX_IMAGE_BYTES, f"{path} is larger than {MAX_IMAGE_BYTES} bytes")
        return cls(data)

    @classmethod
    def from_url(cls, url: str, where: str = "an image") -> "Image":
        """A data URL is decoded. Its media type is not read, since the file's own first bytes say what it is."""
        if url[:8].lower().startswith(("http://", "https://")):
            return cls(url=url)
        header, comma, payload = url.partition(",")
        is_data = comma and header[:5].lower() == "data:"
        require(is_data, f"{where}: the URL must begin with data:, http:// or https://; the server reads no local file")
        require(header.lower().endswith(";base64"), f"{where}: a data URL must be in base64")
        return cls.from_base64(payload, where)

    @classmethod
    def from_base64(cls, text: str, where: str = "an image") -> "Image":
        """In either alphabet, with or without line breaks and padding."""
        try:
            return cls(base64.urlsafe_b64decode(unquote_to_bytes(text) + b"=="))
        except ValueError:
            raise InvalidRequestError(f"{where}: the image is not valid base64") from None


@dataclass(frozen=True, kw_only=True)
class MeasuredImage(Image):
    """One that the orchestrator has checked, and for which a target has said what room it takes."""

    digest: bytes
    layout: ImageLayout


Content = str | list[str | Image]


def joined(contents: Iterable[Content | Image], separator: str = "\n") -> Content:
    """The separator goes only between two texts. Without any image, the result is one text."""
    parts = [part for content in contents for part in (content if isinstance(content, list) else [content])]
    merged: list[str | Image] = []
    for is_text, group in groupby(parts, lambda part: isinstance(part, str)):
        run = list(group)
        merged += [separator.join(map(str, run))] if is_text else run
    if any(isinstance(part, Image) for part in merged):
        return merged
    return "".join(map(str, merged))


def images_in(messages: Iterable[Mapping[str, Any]]) -> Iterator[Image]:
    for message in messages:
        if isinstance(message.get("content"), list):
            yield from (part for part in message["content"] if isinstance(part, Image))


def as_content(parts: Iterable[Any]) -> Content:
    """From what a Python program gives: texts, images, and parts in the shapes of OpenAI, vLLM or transformers."""
    return joined(map(_as_part, parts))


def _as_part(part: Any) -> str | Image:
    match part:
        case str() | Image():
            return part
        case {"text": str(text)}:
            return text
        case {"image_url": {"url": str(url)}} | {"image_url": str(url)} | {"image": str(url)} | {"url": str(url)}:
            return Image.from_url(url)
        case {"image": picture} | {"image_pil": picture}:
            return _as_image(picture)
    return _as_image(part)


def _as_image(picture: Any) -> Image:
    if isinstance(picture, bytes):
        return Image(picture)
    from draftwire.images import files  # Pillow is slow to import, and most clients send no image

    require(isinstance(picture, files.Picture), f"a part of a message must be text or an image, not {picture!r:.60}")
    file = io.BytesIO()
    files.upright_rgb(picture).save(file, "PNG", compress_level=1)
    return Image(file.getvalue())
