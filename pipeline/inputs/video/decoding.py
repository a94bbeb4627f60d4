"""Decoding chosen frames of a video, and as few others as can be."""

from collections import deque
from collections.abc import Container, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain

import av
from av.container import InputContainer
from PIL import Image

from pipeline.core.errors import ImageError
from pipeline.core.pictures import Geometry, Picture
from pipeline.core.records import Frame
from pipeline.inputs.video.container import blaming_the_video
from pipeline.inputs.video.places import Keyframe, Place, Video

_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


@dataclass(frozen=True)
class FramePicture(Picture):
    """A frame as its decoder left it. The detector's own threads turn it into RGB."""

    frame: av.VideoFrame | None  # None if it is damaged
    video: Video
    seconds: float

    @property
    def encoded(self) -> None:
        return None

    @property
    def held_bytes(self) -> int:
        return sum(plane.buffer_size for plane in self.frame.planes) if self.frame else 0

    def decode(self, at_least: int | None = None) -> tuple[Image.Image, Geometry]:
        if self.frame is None:
            raise ImageError(f"the video is damaged at {self.seconds:.2f} s")
        orientation = self.video.orientation
        full = max(1, round(self.frame.width * self.video.pixel_aspect)), self.frame.height
        shrink = max(1, min(full) // (at_least or min(full)))
        size = full[0] // shrink, full[1] // shrink
        with blaming_the_video("the video's colours cannot be turned into RGB"):
            [rgb] = self.frame.reformat(*size, "rgb24", threads=1).planes
        image = Image.frombytes("RGB", size, memoryview(rgb), "raw", "RGB", rgb.line_size)
        if orientation in _TURNS:
            image = image.transpose(_TURNS[orientation])
        width, height = full[::-1] if orientation >= 5 else full
        return image, Geometry(width, height, orientation)


class Decoder:
    """Fastest when asked in order. Given the `wanted` stamps, it skips what they do not need."""

    def __init__(
        self, container: InputContainer, stream: av.VideoStream, wanted: Container[int] | None
    ) -> None:
        self._container, self._stream, self._wanted = container, stream, wanted
        self._frames: Iterator[tuple[int, av.VideoFrame]] = iter(())
        self._latest: tuple[int, av.VideoFrame] | None = None
        self._asked = 0  # the last stamp
        self._fed = -1  # the number of the last packet
        self._damaged: list[int] = []  # stamps

    def picture(self, frame: Frame) -> FramePicture:
        place: Place = frame.place
        if place.start.packet > self._fed or place.stamp < self._asked:
            self._frames, self._latest, self._damaged = self._decoded(place), None, []
        self._asked = place.stamp
        # A packet may show nothing of its own, and then the next picture stands for it.
        while self._latest is None or self._latest[0] < place.stamp:
            if (following := next(self._frames, None)) is None:
                break
            self._latest = following
        self._damaged = [stamp for stamp in self._damaged if stamp >= place.key_stamp]
        is_whole = all(stamp > place.stamp for stamp in self._damaged)
        decoded = self._latest[1] if self._latest and is_whole else None
        return FramePicture(decoded, place.video, frame.seconds)

    def close(self) -> None:
        """Free the codec's pictures now: `_frames` makes a cycle, which would wait for the GC."""
        self._frames, self._latest = iter(()), None

    def _decoded(self, place: Place) -> Iterator[tuple[int, av.VideoFrame]]:
        """Each frame from the place's keyframe on, with its stamp."""
        keys, stamp = deque[int](), place.start.packet
        for frame in self._feed(place, keys):
            stamp = (frame.pts or 0) if place.video.is_timed else stamp + 1
            # All that is stored before a keyframe is shown before all that is stored from it on.
            while not place.video.is_timed and keys and (frame.pts or 0) >= keys[0]:
                stamp = keys.popleft()
            if frame.is_corrupt:
                self._damaged.append(stamp)
            yield stamp, frame

    def _feed(self, place: Place, keys: deque[int]) -> Iterator[av.VideoFrame]:
        video, codec, is_broken = place.video, self._stream.codec_context, False
        codec.flush_buffers()
        for number, packet in enumerate(self._packets_from(place.start), place.start.packet):
            self._fed = number
            if not video.is_timed:
                packet.pts = self._fed
            stamp = packet.pts or 0
            if packet.is_keyframe:
                keys.append(self._fed)
                is_broken = False
            if video.is_timed and stamp < place.key_stamp:
                continue  # it refers to what lies before the keyframe
            if video.may_skip and self._wanted is not None:
                codec.skip_frame = "DEFAULT" if stamp in self._wanted else "NONREF"
            try:
                with blaming_the_video(""):
                    frames = codec.decode(packet)
            except ImageError:
                frames, is_broken = [], True
            if is_broken:
                self._damaged.append(stamp)
            yield from frames
        with suppress(ImageError), blaming_the_video(""):
            yield from codec.decode(None)

    def _packets_from(self, key: Keyframe) -> Iterator[av.Packet]:
        """A seek may land late in a file with a poor index. Then the search starts further back."""
        for time in (key.time, key.time - int(60 / (self._stream.time_base or 1)), 0):
            with suppress(ImageError), blaming_the_video(""):
                self._container.seek(max(time, min(0, key.time)), stream=self._stream)
            packets = self._packets()
            for packet in packets:
                if packet.pos == key.position:
                    return chain([packet], packets)
                if (packet.pos or 0) > (key.position or 0):
                    break
        return iter(())

    def _packets(self) -> Iterator[av.Packet]:
        with suppress(ImageError), blaming_the_video(""):
            yield from (
                p for p in self._container.demux(self._stream) if p.size and not p.is_corrupt
            )
