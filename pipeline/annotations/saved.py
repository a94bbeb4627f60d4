"""A detector's saved boxes, whatever form they were read from."""

from array import array
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from pipeline.core.boxes import Array
from pipeline.core.pictures import Geometry
from pipeline.storage import parquet

TABLE_COLUMNS = ("image", "label", "score", *parquet.BOX_COLUMNS)


@dataclass
class SavedPredictions:
    """Boxes in compact columns. Images and classes are numbered as they are first met."""

    images: dict[str, int] = field(default_factory=dict)
    classes: dict[str, int] = field(default_factory=dict)
    geometries: dict[str, Geometry] = field(default_factory=dict)  # if set, every image tried
    model: str | None = None
    cut_off: int = 0  # how many images lack their low-scoring boxes
    in_fractions: set[str] = field(default_factory=set)  # images whose boxes are in 0-1
    # For classes that are only numbers: the likelier first number, and a list found with them.
    counts_from: int = 0
    class_list: dict[int, str] = field(default_factory=dict)
    _values: array = field(default_factory=lambda: array("d"))

    def add(self, image: str, class_name: str, score: float, corners: list[float]) -> None:
        image_number = self.images.setdefault(image, len(self.images))
        class_number = self.classes.setdefault(class_name, len(self.classes))
        self._values.extend((image_number, class_number, score, *corners))

    def add_table(self, rows: pa.Table) -> None:
        columns = []
        for name, numbers in (("image", self.images), ("label", self.classes)):
            coded = rows[name].cast(pa.string()).combine_chunks().dictionary_encode()
            known = [
                numbers.setdefault(text, len(numbers)) for text in coded.dictionary.to_pylist()
            ]
            columns.append(np.array(known)[coded.indices.to_numpy()])
        columns += [rows[name].to_numpy() for name in TABLE_COLUMNS[2:]]
        values = np.column_stack(columns).astype(np.float64)
        if not np.isfinite(values).all():
            raise ValueError("a score or a corner is not a finite number")
        self._values.frombytes(values.tobytes())

    def boxes(self) -> Array:
        """A view, which must be let go before more are added."""
        return np.frombuffer(self._values).reshape(-1, 7)[:, 3:]

    def columns(self) -> tuple[Array, Array, Array, Array]:
        """Image numbers, class numbers, scores and boxes."""
        values = np.frombuffer(self._values).reshape(-1, 7)
        return (
            values[:, 0].astype(np.int32),
            values[:, 1].astype(np.int32),
            values[:, 2],
            self.boxes(),
        )
