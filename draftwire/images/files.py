"""Reading image files, all of which Pillow does."""

import hashlib
import io
from collections.abc import Iterator
from contextlib import contextmanager

from PIL import ExifTags, ImageOps, UnidentifiedImageError
from PIL import Image as pillow

from draftwire.errors import InvalidRequestError, first_line, require
from draftwire.limits import MAX_IMAGE_BYTES, MAX_IMAGE_PIXELS

Picture = pillow.Image

# Not all that Pillow reads, since it hands some other formats to other programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "AVIF")
_ON_ITS_SIDE = (5, 6, 7, 8)  # EXIF orientations
_PNG_ORIENTATIONS = (b"eXIf", b"Raw profile type exif", b"XML:com.adobe.xmp")  # the chunks that can hold one


def digest_of(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()


def upright_size(data: bytes, what: str) -> tuple[int, int]:
    """Its width and height as `decode` will give them, as a rule from the header alone."""
    with _opened(data, what) as picture:
        # To find a PNG's orientation, Pillow decodes all of it.
        if picture.format == "PNG" and not any(chunk in data for chunk in _PNG_ORIENTATIONS):
            return picture.size
        is_on_its_side = picture.getexif().get(ExifTags.Base.Orientation) in _ON_ITS_SIDE
        return (picture.height, picture.width) if is_on_its_side else picture.size


def decode(data: bytes, what: str) -> Picture:
    """Of an animation, its first frame."""
    with _opened(data, what) as picture:
        return upright_rgb(picture)


def upright_rgb(picture: Picture) -> Picture:
    """As a viewer shows it on a white page."""
    picture = ImageOps.exif_transpose(picture)
    if picture.mode == "I;16":  # Pillow would clip 16-bit grey instead of scaling it
        picture = picture.point(lambda level: level / 256)
    if picture.has_transparency_data:
        picture = pillow.alpha_composite(pillow.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return picture.convert("RGB")


@contextmanager
def _opened(data: bytes, what: str) -> Iterator[Picture]:
    require(len(data) <= MAX_IMAGE_BYTES, f"{what} has {len(data)} bytes; the limit is {MAX_IMAGE_BYTES}")
    try:
        with pillow.open(io.BytesIO(data), formats=_FORMATS) as picture:
            if picture.width * picture.height > MAX_IMAGE_PIXELS:
                raise pillow.DecompressionBombError
            yield picture
    except pillow.DecompressionBombError:
        raise InvalidRequestError(f"{what} has more than the limit of {MAX_IMAGE_PIXELS} pixels") from None
    except UnidentifiedImageError:
        raise InvalidRequestError(f"{what} is not a JPEG, PNG, WebP, GIF, BMP or AVIF file") from None
    except Exception as error:  # each of Pillow's decoders has errors of its own
        raise InvalidRequestError(f"{what} is damaged: {first_line(error)}") from None
