"""Image files as people have them give the pixels that a clean RGB copy gives."""

import struct
import zlib

import numpy as np
import pillow_heif
import pytest
from PIL import Image

from pipeline.core.errors import ImageError
from pipeline.core.pictures import EncodedPicture, Geometry, decode, network_input
from pipeline.core.records import TrueObject, Truth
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


def test_half_a_jpeg_is_an_error_and_trailing_bytes_are_not():
    data = encoded(PICTURE, "JPEG", quality=98)
    assert distance(data + b"\0\0 camera notes") < 2
    with pytest.raises(ImageError, match="truncated"):
        decode(data[: len(data) // 2])


@pytest.mark.parametrize("data", [b"", b"<html>404</html>", b"%!PS-Adobe-3.0 EPSF-3.0\n"])
def test_other_content_is_an_image_error(data):
    with pytest.raises(ImageError):
        decode(data)


@pytest.mark.parametrize("side", [13_500, 100_000])
def test_a_pixel_bomb_is_refused_from_its_header(side):
    header = b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0)
    data = encoded(PICTURE)
    bomb = data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]
    with pytest.raises(ImageError, match="178,956,970 pixels"):
        decode(bomb)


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
