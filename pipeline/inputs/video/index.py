"""A video's frames, found by reading its packets without decoding them."""

import hashlib
from array import array
from collections.abc import Iterator
from contextlib import suppress

import av
import numpy as np
from av.container import InputContainer

from pipeline.core.digest import fingerprint
from pipeline.core.errors import ImageError
from pipeline.core.limits import MAX_FRAME_PIXELS, MAX_VIDEO_FRAMES
from pipeline.core.records import Frame
from pipeline.inputs.video.container import TOO_LARGE, blaming_the_video, open_video
from pipeline.inputs.video.places import Keyframe, Place, Video
from pipeline.storage import Entry

_ROUNDING = 0.001  # seconds. Matroska keeps times in milliseconds, so 4/30 reads as 0.133
_MAY_END_EARLY = 0.5  # seconds before the length that the file states
#: By the signs of a, b, c and d in the matrix that says how to show a frame.
_ORIENTATIONS = {
    (-1, 0, 0, 1): 2,
    (-1, 0, 0, -1): 3,
    (1, 0, 0, -1): 4,
    (0, 1, 1, 0): 5,
    (0, 1, -1, 0): 6,
    (0, -1, -1, 0): 7,
    (0, -1, 1, 0): 8,
}


class VideoIndex:
    """Frames are numbered from 0 in the order in which they are shown."""

    _video: Video
    _reorders: bool  # frames are stored in another order than they are shown in
    _setup: str  # a digest of the codec's parameters
    _key_stamps: np.ndarray
    _stamps: np.ndarray
    _seconds: np.ndarray
    _ends: np.ndarray  # the bytes up to each frame

    def __init__(self, entry: Entry) -> None:
        self.cut: str | None = None  # what to say if the file ends before it should
        self._keys: list[Keyframe] = []
        self._digests: list[str] = []  # of the packets from each keyframe to the next
        self._first: av.VideoFrame | None = None
        with open_video(entry) as (container, stream):
            times, ends, is_shown = self._read_packets(container, stream)
            if self._first is None or not is_shown.any():
                raise ImageError("the video has no frame that can be decoded")
            is_timed = container.format.name != "avi" and len(np.unique(times)) == len(times)
            self._video = _describe(entry, stream, self._first, is_timed)
            self._reorders = bool(stream.codec_context.has_b_frames)
            self._setup = hashlib.sha256(stream.codec_context.extradata or b"").hexdigest()
            tick = float(stream.time_base or 0)

        stamps = times if is_timed else np.arange(len(times))
        self._key_stamps = stamps[[key.packet for key in self._keys]]
        # What is shown before the first keyframe refers to frames that the file lacks.
        is_shown &= stamps >= self._key_stamps[0]
        self._stamps, self._ends = np.sort(stamps[is_shown]), ends[is_shown]
        shown_at = np.sort(times[is_shown])
        self._seconds = (shown_at - shown_at[:1]) * tick

    def __len__(self) -> int:
        return len(self._stamps)

    def sample(self, fps: float) -> Iterator[tuple[int, int]]:
        """The first frame of every 1/fps seconds: its number, and the bytes since the last."""
        slots = np.floor((self._seconds + _ROUNDING) * fps)
        numbers = np.flatnonzero(np.diff(slots, prepend=-1))
        return zip(numbers.tolist(), np.diff(self._ends[numbers], prepend=0).tolist(), strict=True)

    def frame(self, number: int) -> Frame:
        """Its hash is of the packets that make it, so it is known without decoding."""
        stamp, seconds = int(self._stamps[number]), round(float(self._seconds[number]), 6)
        key = int(self._key_stamps.searchsorted(stamp, "right")) - 1
        # Counting is sure only from a keyframe that was itself reached by decoding.
        start = max(0, key - 1) if self._reorders and not self._video.is_timed else key
        place = Place(self._video, self._keys[start], int(self._key_stamps[key]), stamp)
        look = self._video.orientation, self._video.pixel_aspect
        hash = fingerprint(self._setup, look, self._digests[key], number, seconds)[:16]
        return Frame(number, seconds, hash, place)

    def _read_packets(
        self, container: InputContainer, stream: av.VideoStream
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """From the first keyframe on: each packet's time, the bytes so far, and if it is shown."""
        times, sizes, shown = array("q"), array("q"), array("b")
        digest, is_avi = hashlib.sha256(), container.format.name == "avi"
        for packet in self._whole_packets(container, stream):
            stated = [time for time in (packet.dts, packet.pts) if time is not None]
            stated = stated or [times[-1] if times else 0]
            if packet.is_keyframe:
                self._digests += [digest.hexdigest()] if self._keys else []
                self._keys.append(Keyframe(len(times), packet.pos, min(stated)))
                digest = hashlib.sha256()
            if not self._keys:
                continue
            if len(times) == MAX_VIDEO_FRAMES:
                raise ImageError(f"the video has more than {MAX_VIDEO_FRAMES:,} frames")
            digest.update(packet)
            times.append(stated[0 if is_avi else -1])
            sizes.append(packet.size)
            shown.append(not packet.is_discard)  # trimming on a phone only hides frames
            self._look_for_first(stream, packet)
        self._look_for_first(stream, None)
        self._digests.append(digest.hexdigest())
        return np.array(times), np.cumsum(sizes), np.array(shown, bool)

    def _whole_packets(
        self, container: InputContainer, stream: av.VideoStream
    ) -> Iterator[av.Packet]:
        """Sound often outlasts the pictures, so every stream counts towards where the file ends."""
        latest: dict[int, int] = {}
        is_cut = False
        with suppress(ImageError), blaming_the_video(""):
            for packet in container.demux():
                if not packet.size:
                    continue
                ticks = (packet.pts or packet.dts or 0) + (packet.duration or 0)
                latest[packet.stream_index] = max(ticks, latest.get(packet.stream_index, 0))
                if packet.stream_index == stream.index and not (is_cut := packet.is_corrupt):
                    yield packet
        ends = {n: float(end * (container.streams[n].time_base or 0)) for n, end in latest.items()}
        end, stated = max(ends.values(), default=0), (container.duration or 0) / av.time_base
        if container.format.name == "avi":  # FFmpeg shortens its length to fit what is there
            stated = float(stream.frames * (stream.time_base or 0))
        if is_cut or end < stated - _MAY_END_EARLY:
            self.cut = f"the video is cut short or damaged: it ends at {end:.1f} s of {stated:.1f}"

    def _look_for_first(self, stream: av.VideoStream, packet: av.Packet | None) -> None:
        if self._first is None:
            with suppress(ImageError), blaming_the_video(""):
                self._first = next(iter(stream.decode(packet)), None)


def _describe(entry: Entry, stream: av.VideoStream, first: av.VideoFrame, is_timed: bool) -> Video:
    aspect, orientation = float(stream.sample_aspect_ratio or 1), 1
    if first.width * first.height * aspect > MAX_FRAME_PIXELS:
        raise ImageError(TOO_LARGE)
    if matrix := first.side_data.get("DISPLAYMATRIX"):
        corner = np.frombuffer(bytes(matrix), np.int32)[[0, 1, 3, 4]]
        signs = np.round(corner / max(1, np.abs(corner).max())).astype(int)
        orientation = _ORIENTATIONS.get(tuple(signs.tolist()), 1)
    may_skip = is_timed and stream.codec_context.name == "h264" and not first.interlaced_frame
    return Video(entry, orientation, aspect, is_timed, may_skip)
