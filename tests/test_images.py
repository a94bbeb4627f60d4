"""Image files as people have them give the pixels that a clean RGB copy gives."""

import struct
import subprocess
import sys
import warnings
import zlib
from functools import partial
from io import BytesIO

import numpy as np
import pillow_heif
import pytest
import tifffile
from PIL import Image

from pipeline.core.errors import ImageError
from pipeline.core.pictures import EncodedPicture, Geometry, decode, network_input, open_image
from pipeline.core.records import TrueObject, Truth
from pipeline.core.threads import threaded_map
from tests.support.scenes import HEIGHT, STORED_AS, WIDTH, encoded, scene, stored_with

PICTURE = scene(0).picture


def distance(data, expected=PICTURE):
    return np.abs(np.asarray(decode(data)[0], float) - np.asarray(expected.convert("RGB"))).mean()


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF", "HEIF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_exif_orientation_comes_out_upright(orientation, format):
    pillow_heif.register_heif_opener()
    data = stored_with(orientation, PICTURE, format)
    assert decode(data)[1][:2] == (WIDTH, HEIGHT)
    assert distance(data) < 2


@pytest.mark.parametrize("format", ["BMP", "GIF"])
def test_formats_without_exif(format):
    assert distance(encoded(PICTURE, format)) == 0


@pytest.mark.parametrize(("mode", "format"), [("CMYK", "JPEG"), ("CMYK", "TIFF"), ("RGBA", "PNG")])
def test_other_colour_modes(mode, format):
    assert distance(encoded(PICTURE.convert(mode), format)) < 2


def test_palette_and_grey():
    assert distance(encoded(PICTURE.quantize())) == 0
    assert distance(encoded(PICTURE.convert("L")), PICTURE.convert("L")) == 0


def test_transparent_pixels_are_white_whatever_lies_under_them():
    hidden = PICTURE.copy()
    hidden.putalpha(0)
    assert distance(encoded(hidden), Image.new("RGB", PICTURE.size, "white")) == 0


@pytest.mark.parametrize("format", ["PNG", "TIFF"])
def test_sixteen_bits_are_scaled_and_not_clipped(format):
    ramp = np.arange(256, dtype=np.uint16).reshape(16, 16)
    pixels, _ = decode(encoded(Image.fromarray(ramp * 257), format))
    assert (np.asarray(pixels)[..., 0] == ramp).all()


def tiff(values, **options):
    tifffile.imwrite(buffer := BytesIO(), values, **options)
    return buffer.getvalue()


def colour_png(values):
    """Pillow cannot write 16-bit colour."""

    def chunk(content):
        return (
            struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))
        )

    header = struct.pack(">IIBBBBB", *values.shape[1::-1], 16, 2, 0, 0, 0)
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    parts = b"IHDR" + header, b"IDAT" + zlib.compress(rows), b"IEND"
    return b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, parts))


RAMP = np.tile(np.arange(256, dtype=np.uint16), (40, 1))
COLOUR_RAMP = np.dstack([RAMP, 255 - RAMP, RAMP // 2])


@pytest.mark.parametrize(("gain", "offset"), [(1, 0), (4, 0), (16, 0), (64, 0), (3, 29_000)])
@pytest.mark.parametrize(
    ("shown", "save"),
    [
        (RAMP, lambda values: encoded(Image.fromarray(values))),
        (RAMP, partial(tiff, byteorder=">")),
        (RAMP, lambda values: tiff(values.astype(np.float32) / 100 - 40)),
        (RAMP, lambda values: tiff((values.astype(int) - 1000).astype(np.int16))),
        (COLOUR_RAMP, colour_png),
        (COLOUR_RAMP, tiff),
        (COLOUR_RAMP, partial(tiff, compression="zlib", byteorder=">")),
    ],
)
def test_deep_pictures_are_scaled_by_the_range_in_use(shown, save, gain, offset):
    expected = Image.fromarray(shown.astype(np.uint8))
    assert distance(save(shown * gain + offset), expected) < 0.5


def test_a_dead_or_hot_pixel_does_not_set_the_range():
    counts = RAMP * 3 + 7000
    counts[0, :2] = 0, 65535
    assert distance(tiff(counts), Image.fromarray(RAMP.astype(np.uint8))) < 0.5


def test_deep_colour_is_turned_upright_too():
    data = tiff(np.rot90(COLOUR_RAMP * 16), extratags=[(274, "H", 1, 6)])
    assert distance(data, Image.fromarray(COLOUR_RAMP.astype(np.uint8))) < 0.5


@pytest.mark.parametrize("bands", [5, 13])
def test_a_multispectral_tiff_says_how_many_bands_it_has(bands, caplog):
    data = tiff(np.zeros((8, 8, bands), np.uint8), photometric="minisblack", planarconfig="contig")
    with pytest.raises(ImageError, match=f"{bands} bands"):
        decode(data)
    assert not caplog.records


@pytest.mark.parametrize("size", [(150_000_000, 1), (1, 150_000_000)])
def test_a_very_long_side_is_refused_from_the_header(size):
    with pytest.raises(ImageError, match="side of more than 1,000,000"):
        open_image(png_that_claims(*size))


def test_importing_changes_no_warning_filter():
    program = """if True:
        import warnings, numpy, PIL.Image
        before = list(warnings.filters)
        import pipeline.core.pictures
        assert warnings.filters == before
    """
    subprocess.run([sys.executable, "-c", program], check=True)


def test_pillow_warns_of_nothing_on_any_thread(recwarn):
    broken_exif = encoded(PICTURE, "JPEG", exif=b"Exif\0\0II*\0\x08\0\0\0\x09\0\x12\x01")
    large = encoded(PICTURE, "BMP")
    large = large[:18] + struct.pack("<II", 10_000, 10_000) + large[26:]
    before = list(warnings.filters)
    list(threaded_map(open_image, [broken_exif, large] * 100))
    assert not recwarn.list and warnings.filters == before
    Image.open(BytesIO(large))
    assert recwarn.pop(Image.DecompressionBombWarning)


def test_half_a_jpeg_is_an_error_and_trailing_bytes_are_not():
    data = encoded(PICTURE, "JPEG", quality=98)
    assert distance(data + b"\0\0 camera notes") < 2
    with pytest.raises(ImageError, match="truncated"):
        decode(data[: len(data) // 2])


@pytest.mark.parametrize("data", [b"", b"<html>404</html>", b"%!PS-Adobe-3.0 EPSF-3.0\n"])
def test_other_content_is_an_image_error(data):
    with pytest.raises(ImageError):
        decode(data)


def png_that_claims(width, height):
    header = b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    data = encoded(PICTURE)
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


@pytest.mark.parametrize("side", [13_500, 100_000])
def test_a_pixel_bomb_is_refused_from_its_header(side):
    with pytest.raises(ImageError, match="178,956,970 pixels"):
        decode(png_that_claims(side, side))


def test_a_large_jpeg_is_decoded_small_but_keeps_its_size():
    large = PICTURE.resize((4000, 2400), Image.Resampling.NEAREST)
    pixels, geometry = network_input(EncodedPicture(stored_with(6, large)), 64, "bilinear")
    assert geometry == (4000, 2400, 6)
    assert (
        np.abs(
            pixels - network_input(EncodedPicture(encoded(PICTURE)), 64, "bilinear")[0].astype(int)
        ).mean()
        < 1
    )


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
def test_labels_drawn_before_rotation_are_turned_with_the_image(orientation):
    mask = Image.new("L", (WIDTH, HEIGHT))
    mask.paste(255, (10, 20, 50, 30))
    drawn = Truth(
        (TrueObject("a", mask.transpose(STORED_AS[orientation]).getbbox()),), (HEIGHT, WIDTH)
    )
    truth, remarks = drawn.fitted(Geometry(WIDTH, HEIGHT, orientation))
    np.testing.assert_allclose(truth.boxes, [[10, 20, 50, 30]])
    assert "turned upright" in remarks[0]


def test_files_from_other_programs(data):
    for path in (data / "formats").iterdir():
        pixels, _ = network_input(EncodedPicture(path.read_bytes()), 64, "bilinear")
        assert pixels.shape == (64, 64, 3) and pixels.std() > 10, path
    clean = Image.open(data / "formats/video-001.png")
    for name in ("video-001-16bit.tiff", "video-001.bmp", "video-001.lossy.webp"):
        assert distance((data / "formats" / name).read_bytes(), clean) < 6, name
    assert (
        distance((data / "formats/video-001-gray-16bit.tiff").read_bytes(), clean.convert("L")) < 3
    )
