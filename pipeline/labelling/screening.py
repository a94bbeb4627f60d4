"""Finding the image that crashed a worker, by decoding each suspect in a process of its own."""

import signal
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from pipeline.core.errors import ImageError
from pipeline.core.helper import Helper, HelperDiedError
from pipeline.core.pictures import decode
from pipeline.core.records import Frame, Sample
from pipeline.inputs.video.frames import decoded


def screened(samples: Sequence[Sample], input_size: int) -> Iterator[Sample]:
    """The samples, with each that crashes the decoder twice turned into a fault."""
    if frames := [sample.frame for sample in samples if sample.frame]:
        fault = _fault_of_frames(frames, input_size)
        yield from (replace(s, frame=None, fault=fault) if fault else s for s in samples)
        return
    position, crashed_on = 0, None
    while position < len(samples):
        with Helper() as helper:
            helper.call(
                f"{__name__}:try_decoding", b"", input_size
            )  # a failure to start is no image's
            try:
                for sample in samples[position:]:
                    helper.call(f"{__name__}:try_decoding", sample.data, input_size)
                    position += 1
                    yield sample
            except HelperDiedError as death:
                if crashed_on == position:
                    fault = _second_crash("image", death)
                    yield replace(samples[position], data=b"", fault=fault)
                    position += 1
                else:
                    crashed_on = position


def _fault_of_frames(frames: Sequence[Frame], input_size: int) -> str | None:
    """Frames depend on one another, so those of a slice pass or fail together."""
    deaths = []
    for _ in range(2):
        with Helper() as helper:
            helper.call(f"{__name__}:try_decoding", b"", input_size)
            try:
                return helper.call(f"{__name__}:try_frames", frames, input_size)
            except HelperDiedError as death:
                deaths.append(death)
    return _second_crash("video", deaths[-1])


def _second_crash(subject: str, death: HelperDiedError) -> str:
    if death.status in (-signal.SIGKILL, -signal.SIGTERM):
        raise death  # killed from outside, as when memory runs out
    return f"the {subject} crashed its decoder twice (exit status {death.status})"


def try_frames(frames: Sequence[Frame], input_size: int) -> None:
    for picture in decoded(frames):
        with suppress(ImageError):
            picture.decode(at_least=input_size)


def try_decoding(data: bytes, input_size: int) -> None:
    with suppress(ImageError):
        decode(data, at_least=input_size)
