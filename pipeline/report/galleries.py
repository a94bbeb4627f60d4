"""The page's photos: a sample of detections, and the worst mistakes."""

import base64
from collections.abc import Iterator, Sequence
from contextlib import suppress
from io import BytesIO
from itertools import groupby
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from pipeline.core.errors import LookonceError
from pipeline.inputs.originals import Originals
from pipeline.metrics.matching import Outcome
from pipeline.report.drawing import Mark, detection_marks, draw
from pipeline.results import Output, Unit
from pipeline.storage import parquet

PHOTOS = 12
_UNITS = 5  # each photo's shard has to be opened, which for S3 means fetched
_MOST_MARKS = 40
WRONG, MISSED, RIGHT = "#ff7f45", "#f0e442", "#56b4e9"


class Photo(NamedTuple):
    address: str  # a data: URI
    key: str
    image: str
    caption: str


def detection_gallery(output: Output, newest_first: Sequence[Unit]) -> list[Photo]:
    found = [image for image in output.images(newest_first[:_UNITS]) if image.labels]
    spread = found[:: max(1, len(found) // PHOTOS)][:PHOTOS]
    return list(
        _photos(
            (
                i.row,
                detection_marks(i.labels, i.scores, i.boxes),
                ", ".join(dict.fromkeys(i.labels)),
            )
            for i in spread
        )
    )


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
    units = newest_first[:_UNITS]
    images = output.read("images", units)
    matches = output.read("matches", units)
    matches = as_shown(matches, units[0].min_score)
    wrong = matches.filter(pc.field("outcome") != Outcome.CORRECT.text)
    costs = pa.table({"image": wrong["image"], "cost": wrong["score"].fill_null(0.5)})
    worst = (
        costs.group_by("image")
        .aggregate([("cost", "sum")])
        .sort_by([("cost_sum", "descending"), ("image", "ascending")])
    )
    order = worst["image"][:PHOTOS].to_pylist()

    def described(row: dict[str, Any]) -> tuple[dict[str, Any], list[Mark], str]:
        own = matches.filter(pc.field("image") == row["image"]).to_pylist()
        missed = sum(match["score"] is None for match in own)
        right = sum(match["outcome"] == Outcome.CORRECT.text for match in own)
        return (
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


def _photos(wanted: Iterator[tuple[dict[str, Any], list[Mark], str]]) -> Iterator[Photo]:
    for _, same_source in groupby(wanted, key=lambda item: item[0]["source"]):
        # The report must come out even when the inputs no longer can be read.
        with suppress(LookonceError), Originals() as originals:
            for row, marks, caption in same_source:
                if data := originals.read(row):
                    buffer = BytesIO()
                    draw(data, marks[:_MOST_MARKS]).save(buffer, "JPEG", quality=80)
                    address = (
                        "data:image/jpeg;base64," + base64.b64encode(buffer.getvalue()).decode()
                    )
                    yield Photo(address, row["key"], row["image"], caption)
