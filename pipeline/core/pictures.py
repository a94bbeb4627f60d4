"""Pictures: from a file's bytes to upright 8-bit RGB, and on to a network's input."""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from io import BytesIO
from typing import Literal, NamedTuple, Protocol

import numpy as np
from PIL import ExifTags, Image, ImageOps, TiffImagePlugin, UnidentifiedImageError

from pipeline.core.boxes import Array
from pipeline.core.depth import load_whole_depth, to_eight_bits
from pipeline.core.errors import ImageError
from pipeline.core.limits import MAX_PIXELS, MAX_SIDE

ResizeRule = Literal["bilinear", "darknet"]

# Pillow knows many more, and some of those hand the file to an outside program.
_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "AVIF")
_HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")
_SIGNATURES = (b"\xff\xd8\xff", b"\x89PNG", b"GIF8", b"II*\0", b"MM\0*", b"BM")
_BACKGROUND = "white"
_IGNORE_PILLOW = ("ignore", None, Warning, re.compile(r"PIL\."), 0)


class Geometry(NamedTuple):
    """An image's upright size, and the EXIF orientation (1 to 8) that it was stored in."""

    width: int
    height: int
    orientation: int = 1


class Picture(Protocol):
    """What a detector looks at: a file's bytes, a decoded frame, or a crop of another picture."""

    @property
    def encoded(self) -> bytes | None:
        """The file's bytes, if it is one, so that a GPU can decode JPEGs itself."""

    def decode(self, at_least: int | None = None) -> tuple[Image.Image, Geometry]:
        """Upright RGB and its full size. It may come scaled down, to `at_least` pixels a side."""

    def pixels(self, at_least: int | None = None) -> Array:
        """What `decode` gives, as uint8 [height, width, 3]."""
        return np.asarray(self.decode(at_least)[0])


@dataclass(frozen=True)
class EncodedPicture(Picture):
    data: bytes

    @property
    def encoded(self) -> bytes:
        return self.data

    def decode(self, at_least: int | None = None) -> tuple[Image.Image, Geometry]:
        return decode(self.data, at_least)


@dataclass(frozen=True)
class DecodedPicture(Picture):
    image: Image.Image  # already upright

    @property
    def encoded(self) -> None:
        return None

    def decode(self, at_least: int | None = None) -> tuple[Image.Image, Geometry]:
        return _to_rgb(self.image), Geometry(*self.image.size)


def looks_like_image(start: bytes) -> bool:
    """Judge a file that has no extension by its first 12 bytes."""
    return start.startswith(_SIGNATURES) or start[8:12] in (b"WEBP", b"avif", *_HEIF_BRANDS)


def open_image(data: bytes) -> tuple[Image.Image, Geometry]:
    """Read the header alone."""
    if not data:
        raise ImageError("the file is empty")
    formats: tuple[str, ...] = _FORMATS
    if data[8:12] in _HEIF_BRANDS:
        import pillow_heif

        pillow_heif.register_heif_opener()
        formats += ("HEIF",)
    with _blaming_the_image():
        is_tiff = data.startswith(tuple(TiffImagePlugin.PREFIXES))
        image = _open_tiff(data) if is_tiff else Image.open(BytesIO(data), formats=formats)
        if image.width * image.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        if max(image.size) > MAX_SIDE:
            raise ImageError(f"the image has a side of more than {MAX_SIDE:,} pixels")
        orientation = image.getexif().get(ExifTags.Base.Orientation)
    orientation = int(orientation) if orientation and orientation in range(1, 9) else 1
    # Pillow already reports a TIFF's size as it will be once upright.
    sideways = orientation >= 5 and image.format != "TIFF"
    width, height = image.size[::-1] if sideways else image.size
    return image, Geometry(width, height, orientation)


def _open_tiff(data: bytes) -> Image.Image:
    """Open a TIFF, or say that it has bands which are not colours. Pillow would not know it."""
    file = BytesIO(data)
    tags = TiffImagePlugin.ImageFileDirectory_v2(data[: 16 if b"+" in data[2:4] else 8])
    file.seek(tags.next)
    tags.load(file)
    bands = tags.get(TiffImagePlugin.SAMPLESPERPIXEL, 1)
    try:
        if bands <= TiffImagePlugin.MAX_SAMPLESPERPIXEL:  # above it, Pillow logs an error
            return Image.open(file, formats=["TIFF"])
    except UnidentifiedImageError:
        if bands == 1:
            raise
    raise ImageError(
        f"the TIFF has {bands} bands that cannot be read as colours; "
        "save one as grey, or three as 8-bit or 16-bit RGB"
    )


def decode(data: bytes, at_least: int | None = None) -> tuple[Image.Image, Geometry]:
    """The upright RGB picture. A large JPEG is decoded at a scale of `at_least` pixels a side."""
    image, geometry = open_image(data)
    with _blaming_the_image():
        if at_least:
            image.draft(None, (at_least, at_least))
        load_whole_depth(image, data)
        if geometry.orientation != 1:
            ImageOps.exif_transpose(image, in_place=True)
        return _to_rgb(image), geometry


def network_input(picture: Picture, side: int, rule: ResizeRule) -> tuple[Array, Geometry]:
    """The picture stretched to [side, side, 3] in 0-255: uint8, or float32 by Darknet's rule."""
    image, geometry = picture.decode(at_least=side if rule == "bilinear" else None)
    return stretch(image, side, rule), geometry


def stretch(image: Image.Image, side: int, rule: ResizeRule) -> Array:
    if rule == "bilinear":
        return np.array(image.resize((side, side), Image.Resampling.BILINEAR))
    # Darknet aligns the corners and does not antialias, which Pillow cannot do.
    pixels = np.asarray(image)
    for axis in (1, 0):
        last = pixels.shape[axis] - 1
        position = np.linspace(0, last, side)
        before = position.astype(int)
        weight = (position - before).astype(np.float32).reshape((-1,) + (1,) * (2 - axis))
        after = np.minimum(before + 1, last)
        pixels = pixels.take(before, axis) * (1 - weight) + pixels.take(after, axis) * weight
    return pixels


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):  # convert() would clip all but the darkest values
        image = Image.fromarray(to_eight_bits(np.asarray(image)))
    if image.has_transparency_data:
        background = Image.new("RGBA", image.size, _BACKGROUND)
        image = Image.alpha_composite(background, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


@contextmanager
def _without_pillow_warnings() -> Iterator[None]:
    """Ignore Pillow's warnings about odd metadata and large images, until the block ends.

    `warnings.catch_warnings` is not safe on threads, so each caller adds and removes one entry.
    """
    filters: list = warnings.filters  # type: ignore[assignment]
    filters.insert(0, _IGNORE_PILLOW)
    try:
        yield
    finally:
        with suppress(ValueError):  # the program reset its filters meanwhile
            filters.remove(_IGNORE_PILLOW)


@contextmanager
def _blaming_the_image() -> Iterator[None]:
    """Turn a decoder's complaint into an `ImageError`."""
    try:
        with _without_pillow_warnings():
            yield
    except (ImageError, MemoryError):  # lack of memory is the machine's fault, and is tried again
        raise
    except Image.DecompressionBombError as error:
        raise ImageError(f"the image has more than {MAX_PIXELS:,} pixels") from error
    except UnidentifiedImageError as error:
        raise ImageError("not a JPEG, PNG, WebP, TIFF, BMP, GIF, AVIF or HEIC image") from error
    except Exception as error:  # decoders raise nearly every built-in type on damaged bytes
        if "out of memory" in str(error):
            raise MemoryError(str(error)) from error
        raise ImageError(f"the image cannot be decoded: {error}") from error
