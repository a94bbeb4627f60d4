"""The pages' photos: a sample of detections, the worst mistakes, and those that `show` picks."""

import base64
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from io import BytesIO
from itertools import groupby
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from pipeline.core.errors import LookonceError
from pipeline.core.records import TrueObject
from pipeline.inputs.originals import Originals
from pipeline.metrics.matching import Outcome
from pipeline.report.colours import Palette
from pipeline.report.drawing import Mark, detection_marks, draw
from pipeline.results import Output, Unit
from pipeline.results.reading import LabelledImage
from pipeline.storage import parquet

PHOTOS = 12
_UNITS = 5  # each photo's shard has to be opened, which for S3 means fetched
_MOST_MARKS = 40
_LARGE_SIDES = 900, 2000  # the least and the most pixels on a large photo's longer side
WRONG, MISSED, RIGHT = "#ff7f45", "#f0e442", "#56b4e9"


class Photo(NamedTuple):
    address: str  # a data: URI
    key: str
    image: str
    caption: str
    legend: Sequence[tuple[str, str, int]]  # each class, its colour and its number of boxes


class _Drawing(NamedTuple):
    row: dict[str, Any]  # from `images`
    marks: list[Mark]
    caption: str = ""
    legend: Sequence[tuple[str, str, int]] = ()

    @classmethod
    def of(cls, image: LabelledImage, palette: Palette) -> "_Drawing":
        colours, counts = palette.colours(image.labels), Counter(image.labels)
        marks = detection_marks(image.labels, image.scores, image.boxes, colours)
        return cls(image.row, marks, legend=[(n, colours[n], counts[n]) for n in colours])

    def photo(self, data: bytes, height: int = 320) -> Photo:
        buffer = BytesIO()
        draw(data, self.marks, height).save(buffer, "JPEG", quality=80, subsampling=0)
        address = "data:image/jpeg;base64," + base64.b64encode(buffer.getvalue()).decode()
        return Photo(address, self.row["key"], self.row["image"], self.caption, self.legend)


def large_photo(
    image: LabelledImage, data: bytes, truths: Sequence[TrueObject] | None, palette: Palette
) -> Photo:
    """One image at about its own size, with its detections and any true objects."""
    drawing, true = _Drawing.of(image, palette), truths or ()
    marks = drawing.marks + [Mark(o.box, _true_name(o), "#ffffff", dashed=True) for o in true]
    captions = [] if image.labels else ["no boxes"]
    if truths is not None:
        counts = Counter(map(_true_name, true)).items()
        names = (name + f" \N{MULTIPLICATION SIGN}{count}" * (count > 1) for name, count in counts)
        captions.append(f"truth: {', '.join(names) or 'nothing'}")
    longest = max(image.row["width"], image.row["height"])
    scale = min(max(longest, _LARGE_SIDES[0]), _LARGE_SIDES[1]) / longest
    height = max(round(image.row["height"] * scale), _LARGE_SIDES[1] // 4)
    return drawing._replace(marks=marks, caption=" · ".join(captions)).photo(data, height)


def _true_name(found: TrueObject) -> str:
    return found.class_name + (" (crowd)" if found.crowd else " (difficult)" * found.difficult)


def detection_gallery(output: Output, newest_first: Sequence[Unit]) -> list[Photo]:
    """An even sample of the newest images that have boxes."""
    found = [image for image in output.images(_newest(newest_first)) if image.labels]
    spread = found[:: max(1, len(found) // PHOTOS)][:PHOTOS]
    classes = Counter(label for image in spread for label in image.labels).most_common()
    palette = Palette(name for name, _ in classes)
    return list(_photos(_Drawing.of(image, palette) for image in spread))


def _newest(newest_first: Sequence[Unit]) -> list[Unit]:
    """The newest few, in the order of their sources: some shards are slow to read backwards."""
    return sorted(newest_first[:_UNITS], key=lambda unit: (unit.first, unit.part))


def as_shown(matches: pa.Table, min_score: float) -> pa.Table:
    """As in `detections`, where an object found only below the threshold is missed."""
    low = pc.less(matches["score"], min_score).fill_null(False)
    late = pc.and_(low, pc.equal(matches["outcome"], Outcome.CORRECT.text))
    for name, value in (("outcome", Outcome.MISSED.text), ("score", None)):
        changed = pc.if_else(late, pa.scalar(value, matches[name].type), matches[name])
        matches = matches.set_column(matches.column_names.index(name), name, changed)
    counts = pc.not_equal(matches["outcome"], Outcome.IGNORED.text)
    return matches.filter(pc.and_(counts, pc.or_(pc.invert(low), late)))


def mistake_gallery(output: Output, newest_first: Sequence[Unit]) -> list[Photo]:
    """The images whose wrong boxes have the highest scores in all, counting a miss as one half."""
    units = _newest(newest_first)
    images = output.read("images", units)
    matches = output.read("matches", units)
    matches = as_shown(matches, newest_first[0].min_score)
    wrong = matches.filter(pc.field("outcome") != Outcome.CORRECT.text)
    costs = pa.table({"image": wrong["image"], "cost": wrong["score"].fill_null(0.5)})
    worst = (
        costs.group_by("image")
        .aggregate([("cost", "sum")])
        .sort_by([("cost_sum", "descending"), ("image", "ascending")])
    )
    order = worst["image"][:PHOTOS].to_pylist()

    def described(row: dict[str, Any]) -> _Drawing:
        own = matches.filter(pc.field("image") == row["image"]).to_pylist()
        missed = sum(match["score"] is None for match in own)
        right = sum(match["outcome"] == Outcome.CORRECT.text for match in own)
        return _Drawing(
            row,
            list(map(_mark, own)),
            f"{len(own) - right - missed} wrong, {missed} missed, {right} right",
        )

    rows = images.filter(pc.is_in(images["image"], pa.array(order, pa.string()))).to_pylist()
    return sorted(_photos(map(described, rows)), key=lambda photo: order.index(photo.image))


def _mark(match: dict[str, Any]) -> Mark:
    box = [match[name] for name in parquet.BOX_COLUMNS]
    if match["score"] is None:
        return Mark(box, match["label"], MISSED)
    return Mark(box, match["label"], RIGHT if match["outcome"] == Outcome.CORRECT.text else WRONG)


def _photos(wanted: Iterable[_Drawing]) -> Iterator[Photo]:
    for _, same_source in groupby(wanted, key=lambda drawing: drawing.row["source"]):
        # The report must come out even when the inputs no longer can be read.
        with suppress(LookonceError), Originals() as originals:
            for drawing in same_source:
                if data := originals.read(drawing.row):
                    yield drawing._replace(marks=drawing.marks[:_MOST_MARKS]).photo(data)
