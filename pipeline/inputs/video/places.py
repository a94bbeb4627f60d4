"""Where a frame lies in its video: all that a worker needs in order to seek to it."""

from typing import NamedTuple

from pipeline.storage import Entry


class Video(NamedTuple):
    entry: Entry
    orientation: int  # as EXIF numbers them
    pixel_aspect: float  # a pixel's width over its height
    is_timed: bool  # packets say when they are shown. In AVI they do not, so frames are counted
    may_skip: bool  # frames that no other refers to need not be decoded


class Keyframe(NamedTuple):
    packet: int  # its number in the order of decoding
    position: int | None  # in the file
    time: int  # to seek to, in the stream's ticks


class Place(NamedTuple):
    """Stamps order the frames as shown: they are times in ticks, or else counts."""

    video: Video
    start: Keyframe  # where decoding begins
    key_stamp: int  # damage before this does not reach the frame
    stamp: int
