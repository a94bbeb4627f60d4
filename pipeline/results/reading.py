"""Reading an OUTPUT back, one image with its boxes at a time."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.core.boxes import Array
from pipeline.core.records import TrueObject
from pipeline.core.threads import threaded_map
from pipeline.results.units import Unit, table_file
from pipeline.storage import parquet

_IMAGE_COLUMNS = ("image", "source", "key", "width", "height", "status", "content_hash", "model")


class LabelledImage(NamedTuple):
    row: dict[str, Any]  # from `images`
    labels: list[str]
    scores: list[float]
    verdicts: list[str | None]
    boxes: Array


def labelled_images(
    output: str, units: Iterable[Unit], accepted_only: bool = False
) -> Iterator[LabelledImage]:
    """Every image that was read, those with no boxes too."""

    def read(unit: Unit) -> list[LabelledImage]:
        rows = parquet.read_table(table_file(output, "images", unit), _IMAGE_COLUMNS)
        found = parquet.read_table(table_file(output, "detections", unit))
        if accepted_only:
            found = found.filter(pc.equal(found["verdict"], "accept"))
        # Both tables are written in the same order of images.
        owners = np.asarray(pc.index_in(found["image"], rows["image"].combine_chunks()))
        edges = np.searchsorted(owners, np.arange(len(rows) + 1)).tolist()
        boxes = np.column_stack([found[name] for name in parquet.BOX_COLUMNS]).astype(np.float64)
        labels, scores, verdicts = (
            found[name].to_pylist() for name in ("label", "score", "verdict")
        )
        return [
            LabelledImage(row, labels[own], scores[own], verdicts[own], boxes[own])
            for row, own in zip(rows.to_pylist(), map(slice, edges, edges[1:]), strict=True)
            if row["status"] == "ok"
        ]

    for images in threaded_map(read, units, threads=2):
        yield from images


def true_objects(truths: pa.Table) -> dict[str, list[TrueObject]]:
    """Rows of `truths` by image. An image that has no row has no objects."""
    objects = defaultdict(list)
    for row in truths.to_pylist():
        box = [row[name] for name in parquet.BOX_COLUMNS]
        objects[row["image"]].append(TrueObject(row["label"], box, row["difficult"], row["crowd"]))
    return objects


def doubt(image: LabelledImage) -> float:
    """Roughly how many mistakes a person would find: each box is wrong with about 1 - its score."""
    return sum(1 - min(score, 1) for score in image.scores)
