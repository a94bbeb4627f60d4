"""Hugging Face's `objects` column, in a Parquet shard or in an image folder's metadata.jsonl."""

import json
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import yaml

from pipeline.annotations.coco import id_text
from pipeline.annotations.parsing import class_name_of, flag, lines_of, number, parsing
from pipeline.annotations.shapes import Drawing, LabelEntry, Size, from_xywh, in_fractions, size_of
from pipeline.core.records import TrueObject

Layout = Callable[[Sequence[float]], list[float]]

EXPECTED = "`objects` with a `bbox` and a `category` for each"
BOX_KEYS = ("bbox", "bboxes", "boxes")
_CLASS_KEYS = ("category", "categories", "label", "labels", "category_id", "class_id")
FIELDS = (*BOX_KEYS, *_CLASS_KEYS, "area", "iscrowd")  # those of `objects` that are read
_SLACK = 1.02  # how far a box may pass the edge and still be within it


class _Row(NamedTuple):
    drawing: Drawing  # with boxes as they are written
    size: Size | None
    areas: list[Any]


def parse_metadata(data: bytes, where: str, class_names: Mapping[int, str]) -> list[LabelEntry]:
    """A line with no `objects`, such as one with only a caption, has no entry."""
    rows = []
    for line_number, line in lines_of(data, where):
        with parsing(f"{where}, line {line_number}", f"JSON with a `file_name` and {EXPECTED}"):
            row = json.loads(line)
            rows.append((row["file_name"].strip().replace("\\", "/"), row))
    return parse_rows(rows, where, class_names)


def parse_rows(
    rows: Sequence[tuple[str, Mapping[str, Any]]], where: str, class_names: Mapping[int, str]
) -> list[LabelEntry]:
    """`rows` are image names with their columns. Without `class_names`, numbers are the names."""
    parsed = {}
    for image, row in rows:
        if row.get("objects") is not None:
            with parsing(f"{where}, image {image}", EXPECTED):
                parsed[image] = _parse_row(row, class_names)
    drawings = [row.drawing for row in parsed.values()]
    fractions = in_fractions(drawings)
    convert = _layout(list(parsed.values()), fractions)
    for drawing in drawings:
        drawing.objects = [found._replace(box=convert(found.box)) for found in drawing.objects]
    return [
        row.drawing.entry(image, row.size, normalised)
        for (image, row), normalised in zip(parsed.items(), fractions, strict=True)
    ]


def class_names_in_schema(metadata: bytes, where: str) -> dict[int, str]:
    """From the `huggingface` entry of a Parquet file's metadata."""
    with parsing(where, "a Parquet file with Hugging Face's features"):
        return _class_names(json.loads(metadata))


def class_names_in_card(readme: bytes, where: str) -> dict[int, str]:
    """From the features at the top of a data set's README.md."""
    if b"class_label" not in readme:
        return {}
    with parsing(where, "a data set card that starts with YAML"):
        try:
            return _class_names(next(yaml.load_all(readme, yaml.BaseLoader)))
        except yaml.YAMLError as error:
            raise ValueError(" ".join(str(error).split())) from error


def _class_names(features: Any) -> dict[int, str]:
    for objects in _under(features, "objects"):
        for key in _CLASS_KEYS:
            for names in (n for feature in _under(objects, key) for n in _under(feature, "names")):
                numbered = names.items() if isinstance(names, dict) else enumerate(names)
                return {int(index): class_name_of(name) for index, name in numbered}
    return {}


def _under(node: Any, name: str) -> Iterator[Any]:
    """Whatever is called `name`, at any depth: as a key in JSON, or as `name: …` in a card."""
    seen, waiting = set(), [node]
    for item in waiting:
        if isinstance(item, dict | list) and id(item) not in seen:  # YAML's aliases may loop
            seen.add(id(item))
            if isinstance(item, dict) and (name in item or item.get("name") == name):
                yield item.get(name, item)
            waiting += item.values() if isinstance(item, dict) else item


def _parse_row(row: Mapping[str, Any], class_names: Mapping[int, str]) -> _Row:
    objects = row["objects"]
    if isinstance(objects, dict):  # a list for each field, rather than a record for each object
        if objects and not objects.keys() & BOX_KEYS:
            raise KeyError("bbox")
        used = {key: objects[key] for key in FIELDS if objects.get(key) is not None}
        if len({len(values) for values in used.values()}) > 1:
            raise ValueError(f"the lists {', '.join(used)} differ in length")
        objects = [dict(zip(used, one, strict=True)) for one in zip(*used.values(), strict=True)]
    drawing = Drawing()
    for found in objects:
        left, top, third, fourth = map(number, _first(found, BOX_KEYS))
        name = _class_name(_first(found, _CLASS_KEYS), class_names)
        crowd = flag(found.get("iscrowd"))
        drawing.objects.append(TrueObject(name, [left, top, third, fourth], crowd=crowd))
    size = size_of(row.get("width"), row.get("height"))
    return _Row(drawing, size, [found.get("area") for found in objects])


def _first(found: Mapping[str, Any], keys: Sequence[str]) -> Any:
    return found[next((key for key in keys if key in found), keys[0])]


def _class_name(value: Any, class_names: Mapping[int, str]) -> str:
    name = class_name_of(None if value is None else id_text(value))
    if not class_names or not name.lstrip("-").isdigit():
        return name
    if int(name) not in class_names:
        raise ValueError(f"class {name} is not among the {len(class_names)} that have names")
    return class_names[int(name)]


def _from_centre(values: Sequence[float]) -> list[float]:
    x, y, width, height = values
    return from_xywh([x - width / 2, y - height / 2, width, height])


def _layout(rows: Sequence[_Row], fractions: Sequence[bool]) -> Layout:
    """How the file's four numbers make a box. Nothing states it, and data sets differ.

    The convention is left, top, width and height. Corners, or a centre and a size, are taken only
    where they explain the stated areas and keep within the images far more often.
    """

    def faults(convert: Layout) -> int:
        count = 0
        for row, normalised in zip(rows, fractions, strict=True):
            width, height = (1, 1) if normalised else row.size or (math.inf, math.inf)
            for found, area in zip(row.drawing.objects, row.areas, strict=True):
                left, top, right, bottom = convert(found.box)
                outside = right > width * _SLACK or bottom > height * _SLACK
                outside |= min(left / width, top / height) < 1 - _SLACK
                has_area = isinstance(area, int | float) and area > 0 and not normalised
                odd_area = has_area and not math.isclose(
                    area, (right - left) * (bottom - top), rel_tol=0.02
                )
                count += 10 * (right < left or bottom < top) + outside + odd_area
        return count

    usual = faults(from_xywh)
    others: list[Layout] = [list, _from_centre] if any(fractions) else [list]
    other = min(others, key=faults) if usual else from_xywh
    return other if 4 * faults(other) < usual else from_xywh
