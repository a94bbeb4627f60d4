"""What an OUTPUT already holds for the sources that are being revised."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.core.records import Detections, TrueObject, Truth
from pipeline.core.threads import threaded_map
from pipeline.metrics.matching import SCORE_FLOOR
from pipeline.results.reading import true_objects
from pipeline.results.tables import IMAGES
from pipeline.results.units import Unit, table_file
from pipeline.storage import parquet


class EarlierImage(NamedTuple):
    unit: Unit
    row: dict[str, Any]  # from `images`
    truth: Truth | None  # as it was scored; None too if the unit is older than `truths`
    is_whole: bool  # no file of its unit has been deleted

    @property
    def has_low_boxes(self) -> bool:
        """Whether its boxes were kept down to the floor that scoring needs."""
        return self.row["has_labels"] or self.unit.min_score <= SCORE_FLOOR


@dataclass(frozen=True)
class Revision:
    """The units that hold a task's sources, and which of their files have been deleted."""

    key: str  # a fingerprint of these units, the sources and the settings
    units: tuple[Unit, ...] = field(compare=False)
    missing: Mapping[str, Collection[str]] = field(compare=False)  # tables, by unit id


class EarlierRows:
    """Reads `images` once, and the other tables only for the units that a slice asks about."""

    def __init__(self, output: str, revision: Revision) -> None:
        self._output, self._missing = output, revision.missing
        self._units = [unit for unit in revision.units if self._has(unit, "images")]
        tables = list(threaded_map(lambda unit: self._read("images", unit), self._units))
        self._images = pa.concat_tables([IMAGES.empty_table(), *tables]).combine_chunks()
        self._unit_of = np.repeat(np.arange(len(tables)), [len(rows) for rows in tables])
        self._place = {name: n for n, name in enumerate(self._images["image"].to_pylist())}

    def find(self, images: Iterable[str]) -> dict[str, EarlierImage]:
        places = [self._place[image] for image in images if image in self._place]
        rows = self._images.take(pa.array(places, pa.int64())).to_pylist()
        numbers = self._unit_of[places].tolist()
        objects = {number: self._true_objects(self._units[number]) for number in set(numbers)}
        found = {}
        for row, number in zip(rows, numbers, strict=True):
            unit, known, truth = self._units[number], objects[number], None
            if row["has_labels"] and known is not None:
                truth = Truth(tuple(known[row["image"]]))
            found[row["image"]] = EarlierImage(unit, row, truth, unit.id not in self._missing)
        return found

    def detections(
        self, images: Sequence[EarlierImage], classes: Sequence[str]
    ) -> list[Detections]:
        """The kept boxes of images of one unit, down to the score floor."""
        unit = images[0].unit
        rows = self._read("detections" if unit.min_score <= SCORE_FLOOR else "matches", unit)
        rows = rows.filter(pc.is_valid(rows["score"]))
        names = pa.array([image.row["image"] for image in images])
        owners = np.asarray(pc.index_in(rows["image"], names).fill_null(-1))
        boxes = np.column_stack([rows[name] for name in parquet.BOX_COLUMNS]).astype(np.float32)
        scores = np.asarray(rows["score"]).astype(np.float32)
        numbers = np.asarray(pc.index_in(rows["label"], pa.array(classes))).astype(int)
        order = np.argsort(owners, kind="stable")
        edges = np.searchsorted(owners[order], np.arange(len(images) + 1)).tolist()
        return [
            Detections(boxes[order[own]], scores[order[own]], numbers[order[own]])
            for own in map(slice, edges, edges[1:])
        ]

    def _true_objects(self, unit: Unit) -> dict[str, list[TrueObject]] | None:
        return true_objects(self._read("truths", unit)) if self._has(unit, "truths") else None

    def _has(self, unit: Unit, table: str) -> bool:
        return table in unit.tables and table not in self._missing.get(unit.id, ())

    def _read(self, table: str, unit: Unit) -> pa.Table:
        return parquet.read_table(table_file(self._output, table, unit))
