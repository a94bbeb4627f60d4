"""Opening a video file with PyAV."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

import av
from av.container import InputContainer
from av.stream import Disposition

from pipeline import storage
from pipeline.core.errors import ImageError
from pipeline.core.limits import MAX_FRAME_PIXELS
from pipeline.storage import Entry

# FFmpeg also knows playlists, which would have it open other files and addresses.
_OPTIONS = {"format_whitelist": "mov,matroska,avi", "max_pixels": str(MAX_FRAME_PIXELS)}
TOO_LARGE = f"the video's frames have more than {MAX_FRAME_PIXELS:,} pixels"


class _Tape:
    """The file as FFmpeg reads it. PyAV passes on one error from here, but prints any others."""

    def __init__(self, file: IO[bytes], size: int) -> None:
        self._file, self._size, self._has_failed = file, size, False
        self.tell = file.tell

    def read(self, size: int) -> bytes:
        if self._has_failed:
            return b""
        self._has_failed = True
        data, self._has_failed = self._file.read(size), False
        return data

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        """A damaged file may point anywhere."""
        position = offset + (0, self.tell(), self._size)[whence]
        return self._file.seek(position) if 0 <= position <= self._size else -1


@contextmanager
def open_video(entry: Entry) -> Iterator[tuple[InputContainer, av.VideoStream]]:
    """The file and its picture stream. Raises `ImageError` if the file's bytes are at fault."""
    if not entry.size:
        storage.read(entry.uri, entry.version)  # a broken link has no size either, and raises
        raise ImageError("the file is empty")
    with storage.open_in_part(entry) as file:
        with blaming_the_video("not an MP4, MOV, MKV, AVI or WebM video, or one that is cut short"):
            container = av.open(
                _Tape(file, entry.size), "r", options=_OPTIONS, metadata_errors="ignore"
            )
        with container:
            yield container, _picture_stream(container)


@contextmanager
def blaming_the_video(reason: str) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except av.FFmpegError as error:
        raise ImageError(reason) from error


def _picture_stream(container: InputContainer) -> av.VideoStream:
    streams = [s for s in container.streams.video if not s.disposition & Disposition.attached_pic]
    if not streams:
        raise ImageError("the file has no picture stream")
    stream = max(streams, key=lambda s: bool(s.disposition & Disposition.default))
    if not stream.codec_context:
        raise ImageError("the video's codec is not one that FFmpeg can decode")
    if stream.width * stream.height > MAX_FRAME_PIXELS:
        raise ImageError(TOO_LARGE)
    stream.codec_context.options = {"max_pixels": str(MAX_FRAME_PIXELS)}
    # Units run side by side. With threads, FFmpeg reports damage late, or not at all.
    stream.thread_count = 1
    return stream
