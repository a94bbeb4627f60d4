"""CSV with a header and one box per row, as TensorFlow's tools and Open Images have it."""

import csv
import re
from collections.abc import Iterator, Mapping
from io import StringIO
from itertools import islice

from pipeline.annotations.parsing import class_name_of, flag, number, parsing
from pipeline.annotations.shapes import Drawing, LabelEntry, Size, around, in_fractions, size_of
from pipeline.annotations.voc import CORNERS, from_voc_corners
from pipeline.core.kinds import Kind, kind_of
from pipeline.core.records import TrueObject

EXPECTED = "CSV with the columns filename, class, xmin, ymin, xmax and ymax"
# Each column's headings, best first, in lower case and without separators.
_HEADINGS = {
    "image": ("filename", "imagepath", "imagename", "image", "file", "path", "imageid", "frame"),
    "class": ("class", "classname", "label", "labelname", "category", "name"),
    **{name: (name, short) for name, short in zip(CORNERS, ("x1", "y1", "x2", "y2"), strict=True)},
    "width": ("width", "imagewidth"),
    "height": ("height", "imageheight"),
    "score": ("score", "confidence", "conf"),
    "difficult": ("difficult",),
    "crowd": ("iscrowd", "isgroupof"),
}
_REQUIRED = ("image", "class", *CORNERS)
_TITLE_ROWS = 10
_BOX_HEADING = re.compile(r"(?<![a-z])(x_?min|y_?2|b_?box|region_shape|x_?cent|rectanglelabels)")


class ScoredError(Exception):
    """The rows are a model's detections."""


def is_class_table(name: str) -> bool:
    """Open Images gives classes as codes such as /m/0bt9lr, and their names in such a file."""
    return name.lower() == "classes.csv" or "class-descriptions" in name.lower()


def parse_class_table(data: bytes, where: str) -> dict[str, str]:
    with parsing(where, "CSV of class codes and names"):
        rows = _rows(data.decode("utf-8-sig"), ",")
        return {row[0]: row[1] for _, row in rows if len(row) > 1 and row[0].startswith("/")}


def may_hold_boxes(data: bytes) -> bool:
    """Whether the first lines have a heading of boxes, or an image's name and four numbers."""
    lines = data[:8192].replace(b"\0", b"").decode("latin-1").lower().splitlines()[:_TITLE_ROWS]
    if any(_BOX_HEADING.search(line) for line in lines):
        return True
    cells = re.split(r"\s*[,;\t]\s*", lines[0]) if lines else []
    numbers = sum(bool(re.fullmatch(r"[\d.]+", cell)) for cell in cells)
    return numbers >= 4 and any(kind_of(cell) is Kind.IMAGE for cell in cells)


def parse_csv(data: bytes, where: str, class_names: Mapping[str, str]) -> list[LabelEntry] | None:
    """None if it lacks the columns. Corners are VOC's pixels, or fractions of the image."""
    with parsing(where, EXPECTED):
        records = list(_records(data.decode("utf-8-sig"))) or None
    if records is None:
        return None
    drawings: dict[str, Drawing] = {}
    sizes: dict[str, Size | None] = {}
    for line, row in records:
        image = row["image"].replace("\\", "/")
        with parsing(f"{where}, line {line} ({image})", EXPECTED):
            if not image:
                raise ValueError("no image is named")
            if row.get("score") and 0 < _number(row["score"]) < 1:
                raise ScoredError
            drawing = drawings.setdefault(image, Drawing())
            _draw(row, drawing, class_names)
            sides = (row.get(side) and _number(row[side]) for side in ("width", "height"))
            sizes[image] = size_of(*sides)
    entries = []
    fractions = in_fractions(list(drawings.values()))
    for (image, drawing), normalised in zip(drawings.items(), fractions, strict=True):
        if not normalised:
            drawing.objects = [o._replace(box=from_voc_corners(o.box)) for o in drawing.objects]
        entries.append(drawing.entry(image, sizes[image], normalised))
    return entries


def _draw(row: Mapping[str, str], drawing: Drawing, class_names: Mapping[str, str]) -> None:
    if any(row[corner] for corner in CORNERS):
        left, top, right, bottom = (_number(row[corner]) for corner in CORNERS)
        name = class_name_of(class_names.get(row["class"], row["class"]))
        # Open Images has -1 for "not known".
        flags = (row.get(key) != "-1" and flag(row.get(key)) for key in ("difficult", "crowd"))
        drawing.objects.append(TrueObject(name, around([(left, top), (right, bottom)]), *flags))
    elif row["class"]:
        drawing.mark = f"{row['class']} with no corners"


def _number(cell: str) -> float:
    if re.fullmatch(r"[1-9]\d{0,2},\d{3}", cell):
        raise ValueError(f"the comma in {cell} may mark decimals or thousands; write it without")
    return number(cell.replace(",", "."))


def _records(text: str) -> Iterator[tuple[int, dict[str, str]]]:
    """The rows below the header by column, with their line numbers."""
    for separator in ",;\t|":
        rows = _rows(text, separator)
        for _, header in islice(rows, _TITLE_ROWS):
            if columns := _columns(header):
                for line, row in rows:
                    if len(row) <= max(columns[key] for key in _REQUIRED) or any(
                        row[len(header) :]
                    ):
                        raise ValueError(f"line {line} has {len(row)} of {len(header)} cells")
                    if row != header:  # files joined with `cat` repeat it
                        yield line, {key: row[at] for key, at in columns.items() if at < len(row)}
                return


def _rows(text: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
    try:
        for row in reader:
            if any(cells := [cell.strip() for cell in row]):
                yield reader.line_num, cells
    except csv.Error as error:
        raise ValueError(f"line {reader.line_num}: {error}") from error


def _columns(header: list[str]) -> dict[str, int] | None:
    headings = [re.sub(r"[^a-z0-9]", "", heading.lower()) for heading in header]
    columns = {
        key: headings.index(spelling)
        for key, spellings in _HEADINGS.items()
        for spelling in reversed(spellings)
        if spelling in headings
    }
    return columns if all(key in columns for key in _REQUIRED) else None
