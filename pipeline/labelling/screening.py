"""Finding the image that crashed a worker, by decoding each suspect in a process of its own."""

import signal
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from pipeline.core.errors import ImageError
from pipeline.core.helper import Helper, HelperDiedError
from pipeline.core.pictures import decode
from pipeline.core.records import Sample


def screened(samples: Sequence[Sample], input_size: int) -> Iterator[Sample]:
    """The samples, with each that crashes the decoder twice turned into a fault."""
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
                    if death.status in (-signal.SIGKILL, -signal.SIGTERM):
                        raise  # killed from outside, as when memory runs out
                    fault = f"the image crashed its decoder twice (exit status {death.status})"
                    yield replace(samples[position], data=b"", fault=fault)
                    position += 1
                else:
                    crashed_on = position


def try_decoding(data: bytes, input_size: int) -> None:
    with suppress(ImageError):
        decode(data, at_least=input_size)
