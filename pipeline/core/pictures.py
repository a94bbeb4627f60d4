"""Pictures: from a file's bytes to upright 8-bit RGB, and on to a network's input."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from io import BytesIO
from typing import Literal, NamedTuple, Protocol

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from pipeline.core.boxes import Array
from pipeline.core.errors import ImageError
from pipeline.core.limits import MAX_PIXELS

ResizeRule = Literal["bilinear", "darknet"]

# Pillow knows many more, and some of those hand the file to an outside program.
_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "AVIF")
_HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")
_SIGNATURES = (b"\xff\xd8\xff", b"\x89PNG", b"GIF8", b"II*\0", b"MM\0*", b"BM")
_BACKGROUND = "white"

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # MAX_PIXELS rules
warnings.filterwarnings("ignore", category=UserWarning, module=r"PIL\.")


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
        image = Image.open(BytesIO(data), formats=formats)
        if image.width * image.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        orientation = image.getexif().get(ExifTags.Base.Orientation)
    orientation = int(orientation) if orientation and orientation in range(1, 9) else 1
    # Pillow already reports a TIFF's size as it will be once upright.
    sideways = orientation >= 5 and image.format != "TIFF"
    width, height = image.size[::-1] if sideways else image.size
    return image, Geometry(width, height, orientation)


def decode(data: bytes, at_least: int | None = None) -> tuple[Image.Image, Geometry]:
    """The upright RGB picture. A large JPEG is decoded at a scale of `at_least` pixels a side."""
    image, geometry = open_image(data)
    with _blaming_the_image():
        if at_least:
            image.draft(None, (at_least, at_least))
        image.load()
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
        values = np.nan_to_num(np.asarray(image, np.float32))
        full_scale = (1 if values.max() <= 1 else 255) if image.mode == "F" else 65535
        image = Image.fromarray((values * (255 / full_scale)).round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        background = Image.new("RGBA", image.size, _BACKGROUND)
        image = Image.alpha_composite(background, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


@contextmanager
def _blaming_the_image() -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise  # the machine's fault, so the image is tried again
    except Image.DecompressionBombError as error:
        raise ImageError(f"the image has more than {MAX_PIXELS:,} pixels") from error
    except UnidentifiedImageError as error:
        raise ImageError("not a JPEG, PNG, WebP, TIFF, BMP, GIF, AVIF or HEIC image") from error
    except Exception as error:  # decoders raise nearly every built-in type on damaged bytes
        if "out of memory" in str(error):
            raise MemoryError(str(error)) from error
        raise ImageError(f"the image cannot be decoded: {error}") from error
