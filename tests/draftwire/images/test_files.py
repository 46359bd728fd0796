import base64
import io
import struct
import zlib

import numpy as np
import PIL.Image
import pytest
from PIL import ExifTags

from draftwire.errors import InvalidRequestError
from draftwire.images import files
from draftwire.images.content import Image, as_content
from draftwire.limits import MAX_IMAGE_BYTES
from tests.support.towers import data_url, picture, saved

UPRIGHT = picture(0, 80, 64)
GREY = UPRIGHT.convert("L")
Turn = PIL.Image.Transpose
# What a camera has done to the picture, by the orientation that it then notes.
TURNS = [
    Turn.FLIP_LEFT_RIGHT,
    Turn.ROTATE_180,
    Turn.FLIP_TOP_BOTTOM,
    Turn.TRANSPOSE,
    Turn.ROTATE_90,
    Turn.TRANSVERSE,
    Turn.ROTATE_270,
]
FINE = {"quality": 100, "subsampling": 0}


def turned(orientation, kind, **options):
    exif = PIL.Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return saved(UPRIGHT.transpose(TURNS[orientation - 2]), kind, exif=exif, **options)


def assert_shows(data, expected, within=0):
    decoded = files.decode(data, "it")
    assert decoded.mode == "RGB" and decoded.size == expected.size == files.upright_size(data, "it")
    assert np.abs(np.asarray(decoded, int) - np.asarray(expected.convert("RGB"))).max() <= within


@pytest.mark.parametrize("orientation", range(2, 9))
def test_a_turned_picture_is_set_upright(orientation):
    assert_shows(turned(orientation, "JPEG", **FINE), UPRIGHT, within=4)
    assert_shows(turned(orientation, "PNG"), UPRIGHT)
    assert_shows(turned(orientation, "WEBP", lossless=True), UPRIGHT)


def test_every_kind_of_file_gives_its_colours():
    palette = UPRIGHT.quantize()
    for data in (saved(UPRIGHT, "BMP"), saved(palette), saved(palette, "GIF", save_all=True, append_images=[GREY])):
        assert_shows(data, UPRIGHT)
    assert_shows(saved(UPRIGHT.convert("CMYK"), "JPEG", **FINE), UPRIGHT, within=4)
    assert_shows(saved(UPRIGHT, "JPEG", progressive=True, **FINE), UPRIGHT, within=4)
    assert_shows(saved(GREY), GREY)
    assert_shows(saved(GREY.convert("1")), GREY.convert("1"))
    assert_shows(saved(PIL.Image.fromarray(np.asarray(GREY, np.uint16) * 257)), GREY, within=1)


@pytest.mark.parametrize(("mode", "kind"), [("RGBA", "PNG"), ("LA", "PNG"), ("RGBA", "WEBP"), ("RGBA", "GIF")])
def test_what_is_transparent_is_white_whatever_lies_under_it(mode, kind):
    drawing = PIL.Image.new(mode, (8, 8), 0)
    drawing.paste("black", (0, 0, 4, 8))
    expected = PIL.Image.new("RGB", (8, 8), "white")
    expected.paste("black", (0, 0, 4, 8))
    assert_shows(saved(drawing, kind, lossless=True), expected)


def claiming(width, height):
    """A small PNG whose header says that it has this size."""
    data = saved(UPRIGHT)
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (lambda: b"", "it is not a JPEG, PNG"),
        (lambda: b"<svg></svg>", "it is not a JPEG, PNG"),
        (lambda: saved(UPRIGHT, "EPS"), "it is not a JPEG, PNG"),
        (lambda: saved(UPRIGHT, "JPEG")[:-20], "it is damaged: .*truncated"),
        (lambda: claiming(9000, 9000), "more than the limit of 80000000 pixels"),
        (lambda: claiming(90000, 90000), "more than the limit of 80000000 pixels"),
        (lambda: bytes(MAX_IMAGE_BYTES + 1), "the limit is 33554432"),
    ],
)
def test_a_bad_file_is_refused_with_the_cause(data, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        files.decode(data(), "it")


def test_a_data_url_is_read_however_it_was_written():
    data = bytes(range(256)) * 2
    text = base64.b64encode(data).decode()
    for payload in (
        text,
        text.rstrip("="),
        base64.encodebytes(data).decode(),
        base64.urlsafe_b64encode(data).decode(),
        text.replace("+", "%2B"),
    ):
        assert Image.from_url(f"DATA:text/plain;charset=utf-8;BASE64,{payload}") == Image(data)


@pytest.mark.parametrize("url", ["file:///tmp/a.png", "/tmp/a.png", "a.png", "C:\\a.png", "ftp://example.com/a.png"])
def test_no_url_names_a_local_file(url):
    with pytest.raises(InvalidRequestError, match="reads no local file"):
        Image.from_url(url)


def test_a_program_may_give_parts_in_any_librarys_shape():
    data = saved(UPRIGHT)
    parts = [{"type": "text", "text": "a"}, "b", {"type": "image_url", "image_url": {"url": data_url(data)}}]
    parts += [data, {"type": "image", "image": data}, {"type": "image_pil", "image_pil": UPRIGHT}]
    text, *images = as_content(parts)
    assert text == "a\nb" and len(images) == 4
    assert all(PIL.Image.open(io.BytesIO(image.data)).tobytes() == UPRIGHT.tobytes() for image in images)
