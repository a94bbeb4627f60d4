"""YOLO text: one file per image, a class number and 0-1 coordinates per line."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import yaml

from pipeline.annotations.parsing import MODEL_LABELLED, lines_of, number, parsing
from pipeline.annotations.shapes import around
from pipeline.core.digest import fingerprint
from pipeline.core.errors import LabelError
from pipeline.core.kinds import suffix_of
from pipeline.core.records import TrueObject, Truth

_CLASS_LIST_NAMES = ("classes.txt", "labels.txt", "_darknet.labels")
LARGEST_VALUE = 1.5  # above this, the numbers are surely pixels


class ClassList(NamedTuple):
    """What a data set's rows cannot be read without."""

    names: dict[int, str]
    model_labelled: bool = False
    keypoint_values: int = 0  # how many follow each box of a pose data set
    version: str = ""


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


def read_class_list(data: bytes, where: str) -> ClassList | None:
    """None for YAML of another kind."""
    if not (names := parse_class_list(data, where)):
        return None
    ours = MODEL_LABELLED.encode() in data
    settings = parse_dataset_yaml(data, where) if suffix_of(where) in ("yaml", "yml") else {}
    if not settings.get("kpt_shape"):
        return ClassList(names, ours, version=fingerprint(names, ours))
    with parsing(where, "YAML whose `kpt_shape` is like [17, 3]"):
        points, values = map(int, settings["kpt_shape"])
    return ClassList(names, ours, points * values, fingerprint(names, ours, points * values))


def parse_yolo(data: bytes, where: str, classes: ClassList) -> Truth:
    objects = []
    for line_number, line in lines_of(data, where):
        if line.startswith("#"):
            continue
        place = f"{where}, line {line_number}"
        with parsing(place, "a class number, then x y width height in 0-1"):
            index, *values = map(number, fields_of(line))
            corners = box_of(values, classes.keypoint_values)
        if index not in classes.names:
            raise LabelError(
                f"{place}: class {index:g} is not among the {len(classes.names)} of the class "
                "list. Add it there, or correct the line."
            )
        objects.append(TrueObject(classes.names[int(index)], corners))
    return Truth(tuple(objects), normalised=True, model_labelled=classes.model_labelled)


def fields_of(line: str) -> list[str]:
    """Commas between fields are separators; inside fields that are already apart, decimal marks."""
    fields = [field.strip(",") for field in re.split(r"[\s;]+", line)]
    if len(fields) == 1:
        return fields[0].split(",")
    return [field.replace(",", ".") for field in fields if field]


def box_of(values: Sequence[float], keypoint_values: int = 0) -> list[float]:
    """The box of a row's values after its class: a box, a box with keypoints, or a polygon."""
    if (keypoint_values and len(values) - keypoint_values in (4, 5)) or _has_visibilities(values):
        values = values[:4]
    elif keypoint_values and len(values) > 5:
        raise ValueError(f"{len(values) - 4} keypoint values do not fit `kpt_shape`")
    if any(abs(value) > LARGEST_VALUE for value in values):
        raise ValueError("these look like pixels; divide them by the image's size")
    if len(values) in (4, 5):  # a fifth value is a confidence
        x, y, width, height = *values[:2], *map(abs, values[2:4])  # negative if flipped
        return [x - width / 2, y - height / 2, x + width / 2, y + height / 2]
    if len(values) < 6 or len(values) % 2:
        raise ValueError(f"{len(values)} coordinates make neither a box nor a polygon")
    return around(zip(values[0::2], values[1::2], strict=True))


def _has_visibilities(values: Sequence[float]) -> bool:
    """Whether keypoints of x, y and 0, 1 or 2 follow a box, where no polygon could be meant."""
    flags = values[6::3]
    if len(values) % 3 != 1 or not flags or not set(flags) <= {0, 1, 2}:
        return False
    return len(values) % 2 == 1 or 2 in flags or not any(values[4:])
