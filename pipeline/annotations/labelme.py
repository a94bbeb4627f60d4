"""LabelMe JSON: one file per image, with shapes as points in zero-based pixels."""

import math
import re
from typing import Any

from pipeline.annotations.parsing import class_name_of, load_json, number, parsing
from pipeline.annotations.shapes import Drawing, LabelEntry, around, size_of
from pipeline.core.records import TrueObject

_EXPECTED = "LabelMe JSON"
_OUTLINES = ("rectangle", "polygon", "mask", "oriented_rectangle", "rotation")
_MARKS = ("point", "points", "line", "linestrip")
_NOT_OBJECTS = ("_background_", "__ignore__")  # LabelMe's names for areas of a segmentation


def is_labelme(data: bytes) -> bool:
    """True of a file that is cut short too."""
    return bool(re.search(rb'"shapes"\s*:\s*\[', data)) and bool(
        re.search(rb'"(imagePath|imageData|shape_type)"', data)
    )


def parse_labelme(data: bytes, where: str) -> LabelEntry | None:
    """None for JSON of another kind, such as an image's metadata."""
    content = load_json(data, where)
    if not isinstance(content, dict) or "shapes" not in content:
        return None
    drawing = Drawing()
    with parsing(where, _EXPECTED):
        for position, shape in enumerate(content["shapes"], 1):
            with parsing(f"{where}, shape {position}", _EXPECTED):
                _draw(shape, drawing)
        if any((content.get("flags") or {}).values()) and not content["shapes"]:
            drawing.mark = "a flag for the whole image"
        return drawing.entry(where, size_of(content.get("imageWidth"), content.get("imageHeight")))


def _draw(shape: dict[str, Any], drawing: Drawing) -> None:
    name = class_name_of(shape["label"])
    kind = (shape.get("shape_type") or "polygon").strip().lower()
    if name in _NOT_OBJECTS:
        return
    if kind in _OUTLINES:
        drawing.objects.append(TrueObject(name, around(shape["points"])))
    elif kind == "circle":
        (x, y), rim = ([number(value) for value in point] for point in shape["points"])
        radius = math.dist((x, y), rim)
        drawing.objects.append(TrueObject(name, [x - radius, y - radius, x + radius, y + radius]))
    elif kind in _MARKS:
        drawing.mark = f"a {kind}"
    else:
        drawing.unknown = f"a {kind}"
