"""From sampled frames to pictures for a detector, or to files for everything else."""

from collections.abc import Container, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from typing import TYPE_CHECKING

from pipeline.core.errors import ImageError
from pipeline.core.limits import MIB
from pipeline.core.pictures import Picture
from pipeline.core.provenance import encode_copy
from pipeline.core.records import Frame, Sample

if TYPE_CHECKING:
    from pipeline.inputs.video.decoding import FramePicture

_RUN_BYTES, _RUN_FRAMES = 12 * MIB, 64


def decoded(frames: Sequence[Frame]) -> Iterator["FramePicture"]:
    """These frames of one video, each decoded as it is asked for."""
    from pipeline.inputs.video.container import open_video
    from pipeline.inputs.video.decoding import Decoder

    with open_video(frames[0].place.video.entry) as (container, stream):
        wanted = {frame.place.stamp for frame in frames}
        with closing(Decoder(container, stream, wanted)) as decoder:
            yield from map(decoder.picture, frames)


def picture_runs(samples: Sequence[Sample]) -> Iterator[list[Picture]]:
    """One slice's pictures in order. Decoded frames are large, so they come a few at a time."""
    frames = [sample.frame for sample in samples if sample.frame]
    pictures, held = decoded(frames), 0
    run: list[Picture] = []
    for sample in samples:
        if not sample.frame:
            run.append(sample.picture)
            continue
        run.append(picture := next(pictures))
        held += picture.held_bytes
        if held >= _RUN_BYTES or len(run) == _RUN_FRAMES:
            yield run
            run, held = [], 0
    if run:
        yield run


def with_files(samples: Sequence[Sample], chosen: Container[str] | None = None) -> Iterator[Sample]:
    """One slice's samples, with a JPEG as the data of each frame that is chosen or has labels."""
    wanted = {
        sample.image: sample.frame
        for sample in samples
        if sample.frame and (chosen is None or sample.image in chosen or sample.truth)
    }
    pictures = decoded(list(wanted.values()))
    for sample in samples:
        if frame := wanted.get(sample.image):
            picture = next(pictures)
            try:
                sample = replace(sample, data=file_of(frame, picture))
            except ImageError as error:
                sample = replace(sample, fault=str(error))
        yield sample


def file_of(frame: Frame, picture: Picture) -> bytes:
    """It names the frame's hash, so a model that learns from it is known to have seen the frame."""
    return encode_copy(picture.decode()[0], frame.hash)[0]
