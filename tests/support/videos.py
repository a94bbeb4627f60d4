"""Small videos whose every frame shows its own number."""

import io
import tempfile
from fractions import Fraction

import av
import numpy as np

from tests.support.scenes import HEIGHT, WIDTH

_BITS = 12


def numbered(number):
    """A red cell for each bit that is set, and a blue one in the bottom left corner."""
    pixels = np.zeros((HEIGHT, WIDTH, 3), np.uint8)
    pixels[72:, :40, 2] = 230
    for bit in range(_BITS):
        top, left = bit // 4 * 24, bit % 4 * 40
        pixels[top : top + 24, left : left + 40, 0] = 230 * (number >> bit & 1)
    return pixels


def number_in(picture):
    pixels = np.asarray(picture.convert("RGB").resize((4, 4), 4)).reshape(16, 3)
    assert np.abs(pixels[12].astype(int) - (0, 0, 230)).max() < 25, "not upright, or discoloured"
    return sum(int(pixels[bit, 0] > 115) << bit for bit in range(_BITS))


def video(
    frames=40,
    format="mp4",
    codec="libx264",
    rate=10,
    times=None,
    stored=lambda pixels: pixels,
    prepare=lambda stream: None,
    pix_fmt="yuv420p",
    options=(),
    muxing=None,
):
    """`times` are in milliseconds. `stored` turns each upright picture into what the file holds."""
    with (
        tempfile.NamedTemporaryFile() as file,
        av.open(file.name, "w", format=format, options=muxing) as container,
    ):
        stream = container.add_stream(codec, rate, {"g": "12", "threads": "1", **dict(options)})
        stream.height, stream.width, _ = stored(numbered(0)).shape
        stream.pix_fmt = pix_fmt
        if times:
            stream.codec_context.time_base = Fraction(1, 1000)
        prepare(stream)
        for number, time in enumerate(times or range(frames)):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(stored(numbered(number))))
            frame.pts = time
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
        container.close()
        return file.read()


def sound_only():
    buffer = io.BytesIO()
    with av.open(buffer, "w", format="mp4") as container:
        stream = container.add_stream("aac", 8000, layout="mono")
        silence = av.AudioFrame.from_ndarray(np.zeros((1, 8000), np.float32), "fltp", "mono")
        silence.sample_rate = 8000
        container.mux([*stream.encode(silence), *stream.encode()])
    return buffer.getvalue()
