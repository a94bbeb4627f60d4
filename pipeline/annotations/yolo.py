"""YOLO text: one file per image, a class number and 0-1 coordinates per line."""

import re
from collections.abc import Sequence

import yaml

from pipeline.annotations.parsing import MODEL_LABELLED, lines_of, number, parsing
from pipeline.core.errors import LabelError
from pipeline.core.kinds import suffix_of
from pipeline.core.records import TrueObject, Truth

_CLASS_LIST_NAMES = ("classes.txt", "labels.txt", "_darknet.labels")
_OVERSHOOT = 0.5  # further outside 0-1 than this, the numbers are surely pixels


def may_list_classes(name: str) -> bool:
    return name.lower() in _CLASS_LIST_NAMES or suffix_of(name) in ("yaml", "yml", "names")


def parse_dataset_yaml(data: bytes, where: str) -> dict:
    """Empty for YAML of another kind, which need not even be valid."""
    if not re.search(rb"""\bnames["']?\s*:""", data.replace(b"\0", b"")):
        return {}
    with parsing(where, "YAML with a list of `names`"):
        try:
            # The base loader keeps every value as text, so a class called "no" stays "no".
            content = yaml.load(data, yaml.BaseLoader)
        except yaml.YAMLError as error:
            raise ValueError(" ".join(str(error).split())) from error
    return content if isinstance(content, dict) else {}


def parse_class_list(data: bytes, where: str) -> dict[int, str]:
    """Class names by number. Empty for YAML of another kind."""
    if suffix_of(where) not in ("yaml", "yml"):
        return dict(enumerate(line for _, line in lines_of(data, where)))
    names = parse_dataset_yaml(data, where).get("names", [])
    with parsing(where, "YAML with a list of `names`"):
        if isinstance(names, str):
            raise TypeError("`names` is not a list")
        numbered = names.items() if isinstance(names, dict) else enumerate(names)
        return {int(index): name.strip() for index, name in numbered}


def is_our_export(class_list: bytes) -> bool:
    return MODEL_LABELLED.encode() in class_list


def parse_yolo(data: bytes, where: str, classes: dict[int, str], model_labelled: bool) -> Truth:
    objects = []
    for line_number, line in lines_of(data, where):
        if line.startswith("#"):
            continue
        place = f"{where}, line {line_number}"
        with parsing(place, "a class number, then x y width height in 0-1"):
            index, *values = map(number, _fields(line))
            corners = _enclosing_box(values)
        if index not in classes:
            raise LabelError(
                f"{place}: class {index:g} is not among the {len(classes)} of the class list. "
                "Add it there, or correct the line."
            )
        if not all(-_OVERSHOOT <= value <= 1 + _OVERSHOOT for value in values):
            raise LabelError(f"{place}: these look like pixels. Divide them by the image's size.")
        objects.append(TrueObject(classes[int(index)], corners))
    return Truth(tuple(objects), normalised=True, model_labelled=model_labelled)


def _fields(line: str) -> list[str]:
    """Commas between fields are separators; inside fields that are already apart, decimal marks."""
    fields = [field.strip(",") for field in re.split(r"[\s;]+", line)]
    if len(fields) == 1:
        return fields[0].split(",")
    return [field.replace(",", ".") for field in fields if field]


def _enclosing_box(values: Sequence[float]) -> list[float]:
    if len(values) in (4, 5):  # a fifth value is a confidence
        x, y, width, height = values[:4]
        if min(width, height) < 0:
            raise ValueError("the size is negative")
        return [x - width / 2, y - height / 2, x + width / 2, y + height / 2]
    if len(values) < 6 or len(values) % 2:
        raise ValueError(f"{len(values)} coordinates make neither a box nor a polygon")
    xs, ys = values[0::2], values[1::2]
    return [min(xs), min(ys), max(xs), max(ys)]
