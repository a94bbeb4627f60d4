"""Any detector's saved predictions: a Parquet table, COCO results, or VOC text files."""

from array import array
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from pipeline import storage
from pipeline.annotations import coco
from pipeline.annotations.discovery import read_limited
from pipeline.annotations.named import NamedLabels, text_members
from pipeline.annotations.parsing import lines_of, load_json, number, parsing
from pipeline.core import boxes as box
from pipeline.core.boxes import Array
from pipeline.core.errors import LabelError, UsageError
from pipeline.core.kinds import Kind, as_path, kind_of, suffix_of, without_suffix
from pipeline.core.limits import MAX_DATASET_LABEL_BYTES
from pipeline.core.pictures import Geometry
from pipeline.storage import parquet
from pipeline.storage.archives import Member
from pipeline.storage.files import PathLike
from pipeline.storage.listing import is_clutter, list_input

TABLE_COLUMNS = ("image", "label", "score", *parquet.BOX_COLUMNS)
_FORMS = "a lookonce OUTPUT, COCO results JSON, or VOC text files such as comp4_det_test_dog.txt"


@dataclass
class SavedPredictions:
    """Boxes in compact columns. Images and classes are numbered as they are first met."""

    images: dict[str, int] = field(default_factory=dict)
    classes: dict[str, int] = field(default_factory=dict)
    geometries: dict[str, Geometry] = field(default_factory=dict)  # if set, every image tried
    model: str | None = None
    cut_off: int = 0  # how many images lack their low-scoring boxes
    _values: array = field(default_factory=lambda: array("d"))

    def add(self, image: str, label: str, score: float, corners: list[float]) -> None:
        image_number = self.images.setdefault(image, len(self.images))
        self._values.extend(
            (image_number, self.classes.setdefault(label, len(self.classes)), score, *corners)
        )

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


def read_predictions(path: PathLike, labels: NamedLabels) -> SavedPredictions:
    saved, recognised = SavedPredictions(), False
    for where, member in _files(path):
        suffix = suffix_of(where)
        if suffix == "parquet":
            with parsing(where, f"a table with the columns {', '.join(TABLE_COLUMNS)}"):
                saved.add_table(parquet.read_table(where, TABLE_COLUMNS))
        elif suffix in ("json", "txt"):
            data = read_limited(member, where, MAX_DATASET_LABEL_BYTES)
            if suffix == "json":
                _read_coco(data, where, labels, saved)
            else:
                _read_voc(data, where, saved)
        recognised |= suffix in ("parquet", "json", "txt")
    if not recognised:
        raise UsageError(f"{path} holds no predictions. Give {_FORMS}.")
    return saved


def _files(path: PathLike) -> Iterator[tuple[str, Member]]:
    listing = list_input(path)
    files: dict[str, Member] = {}
    for entry in listing.chosen:
        if kind_of(entry.uri) is Kind.SHARD and suffix_of(entry.uri) != "parquet":
            files |= {f"{entry.uri}#{name}": member for name, member in text_members(entry).items()}
        elif not is_clutter(listing.relative(entry.uri)):
            files[entry.uri] = Member.of(entry)
    # A VOC kit keeps its image lists near its results.
    results = {where: member for where, member in files.items() if _comp_class(where)}
    yield from (results or files).items()


def _comp_class(where: str) -> str | None:
    """The class of a file called comp4_det_test_dining_table.txt."""
    words = without_suffix(storage.name_of(as_path(where))).split("_")
    lowered = [word.lower() for word in words]
    if (
        suffix_of(where) != "txt"
        or "det" not in lowered
        or not lowered[0].startswith(("comp", "det"))
    ):
        return None
    return "_".join(words[lowered.index("det") + 2 :]) or None


def _read_voc(data: bytes, where: str, saved: SavedPredictions) -> None:
    """A file per class, whose lines start with the image; or one per image, the other way round."""
    label, stem = _comp_class(where), without_suffix(storage.name_of(as_path(where)))
    expected = f"{'an image' if label else 'a class'}, a score, then xmin ymin xmax ymax"
    lines, first = lines_of(data, where), len(saved.boxes())
    try:
        for line_number, line in lines:  # noqa: B007
            name, *fields = line.replace(",", " ").replace(";", " ").rsplit(None, 5)
            score, *corners = map(number, fields)
            if len(corners) != 4:
                raise ValueError("a value is missing")
            saved.add(name if label else stem, label or name, score, corners)
    except ValueError as error:
        raise LabelError(
            f"{where}, line {line_number}: {error}. It should be {expected}."
        ) from error
    added = saved.boxes()[first:]
    added[:] = box.from_voc(added)


def _read_coco(data: bytes, where: str, labels: NamedLabels, saved: SavedPredictions) -> None:
    content = load_json(data, where)
    with parsing(where, "COCO results: a list of image_id, category_id, bbox and score"):
        images: Mapping[str, str] = labels.image_ids
        categories: Mapping[str, str] = labels.categories
        if isinstance(content, dict):  # a whole COCO file numbers things in its own way
            own = coco.parse_coco(
                {"images": [], "categories": []} | content | {"annotations": []}, where
            )
            images, categories = own.images or images, own.categories or categories
            content = content["annotations"]
        for result in content:
            image, category = coco.id_text(result["image_id"]), coco.id_text(result["category_id"])
            if category not in categories:
                raise ValueError(f"category {category} is not among the categories of COCO labels")
            saved.add(
                images.get(image, image),
                categories[category],
                number(result["score"]),
                coco.corners(result["bbox"]),
            )
