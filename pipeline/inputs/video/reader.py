"""The reader of videos. Its slices hold each frame's place, and no pixels."""

from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress

from pipeline.annotations.account import LabelAccount
from pipeline.annotations.candidates import read_label
from pipeline.annotations.named import NamedLabels
from pipeline.core.errors import ImageError
from pipeline.core.kinds import as_path
from pipeline.core.names import printable
from pipeline.core.records import Sample
from pipeline.inputs.labels import named_labels_of
from pipeline.inputs.reader import Slice
from pipeline.inputs.sources import Source, batched
from pipeline.inputs.video.frames import file_of
from pipeline.storage import Entry, name_of

SLICE_FRAMES = 256


class VideoReader:
    """A fault of the whole file is an error row under the video's own name."""

    def slices(
        self, sources: Sequence[Source], labels: NamedLabels | None, skip_parts: Container[int]
    ) -> Iterator[Slice]:
        from pipeline.inputs.video.index import VideoIndex

        [source] = sources
        uri = printable(source.name)
        try:
            index = VideoIndex(source.entry)
        except ImageError as error:
            yield Slice([source], [Sample(uri, uri, name_of(uri), b"", fault=str(error))])
            return
        runs = list(batched(index.sample(source.fps), SLICE_FRAMES)) or [[]]
        account, top = LabelAccount(shards=1), as_path(f"{uri}#")
        names = {top + f"{n:06}": f"{n:06}" for run in runs for n in run} if labels else {}
        paired = named_labels_of(names, labels, account) if labels else {}

        def sample(number: int) -> Sample:
            name = f"{number:06}"
            found = paired.get(top + name)
            return Sample(
                f"{uri}#{name}",
                uri,
                f"{name_of(uri)}/{name}",
                b"",
                truth=read_label(found.label, account) if found else None,
                label_id=labels.index.id_of(found) if labels and found else None,
                frame=index.frame(number),
            )

        for part, numbers in enumerate(runs):
            if part not in skip_parts:
                samples = list(map(sample, numbers))
                if index.cut and part == len(runs) - 1:
                    samples.append(Sample(uri, uri, name_of(uri), b"", fault=index.cut))
                yield Slice([source], samples, part, len(runs), account=account)
                account = LabelAccount()

    @contextmanager
    def originals(self, entry: Entry) -> Iterator[Callable[[str], bytes | None]]:
        from pipeline.inputs.video.container import open_video
        from pipeline.inputs.video.decoding import Decoder
        from pipeline.inputs.video.index import VideoIndex

        def read(key: str) -> bytes | None:
            with suppress(ImageError):
                if decoder and (number := int(name_of(key))) < len(index):
                    frame = index.frame(number)
                    return file_of(frame, decoder.picture(frame))
            return None

        with ExitStack() as cleanup:
            decoder = None
            with suppress(ImageError):
                index = VideoIndex(entry)
                decoder = Decoder(*cleanup.enter_context(open_video(entry)), wanted=None)
                cleanup.callback(decoder.close)
            yield read
