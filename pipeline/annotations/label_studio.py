"""Label Studio's JSON and JSON-MIN exports. Only what a person submitted counts."""

import base64
import math
from collections import defaultdict
from typing import Any
from urllib.parse import parse_qs, unquote, urlsplit

from pipeline.annotations.label_studio_brush import brush_corners
from pipeline.annotations.parsing import MODEL_LABELLED, class_name_of, number, parsing
from pipeline.annotations.shapes import (
    Drawing,
    LabelEntry,
    around,
    around_turned,
    mark_if_only_tagged,
)
from pipeline.core.kinds import Kind, kind_of
from pipeline.core.records import TrueObject

Json = dict[str, Any]

_EXPECTED = "Label Studio's JSON export"
_GEOMETRY = ("x", "y", "width", "height", "radiusX", "points", "rle", "vertices")
_SHAPES_WITH_CLASS = ("rectanglelabels", "polygonlabels", "ellipselabels", "brushlabels")
_TAG_KEYS = {"choices", "taxonomy", "text", "rating", "number", "datetime"}


def is_label_studio(content: Any) -> bool:
    first = content[0] if isinstance(content, list) and content else None
    return isinstance(first, dict) and (isinstance(first.get("data"), dict) or _is_minimal(first))


def parse_label_studio(tasks: list[Json], where: str) -> list[LabelEntry]:
    """A skipped or untouched task has no entry, which leaves its image unlabelled."""
    with parsing(where, _EXPECTED):
        tasks = [_from_minimal(task) if _is_minimal(task) else task for task in tasks]
        # Our export as it left has no `annotations` at all. Once through Label Studio, it has.
        ours = all("annotations" not in task and MODEL_LABELLED in str(task) for task in tasks)
    drawings = {}
    for position, task in enumerate(tasks, 1):
        with parsing(f"{where}, task {task.get('id', position)}", _EXPECTED):
            if annotation := task["predictions"][0] if ours else _submitted(task):
                image = _path(_address(task["data"], annotation["result"]))
                drawings[image] = _drawing(annotation["result"])
    mark_if_only_tagged(list(drawings.values()))
    return [drawing.entry(image, None, True, ours) for image, drawing in drawings.items()]


def _is_minimal(task: Json) -> bool:
    return "annotation_id" in task and "annotator" in task


def _from_minimal(row: Json) -> Json:
    """JSON-MIN has one row for each annotation, with each tag's values beside the task's data."""
    results = [
        value | {"value": value, "id": str([value.get(key) for key in _GEOMETRY])}
        for values in row.values()
        if isinstance(values, list)
        for value in values
        if isinstance(value, dict) and "original_width" in value
    ]
    results.append({"value": {"choices": []}})  # any of the row's other values may be a tag
    submitted = [] if row["annotation_id"] in (None, "") else [{"result": results}]
    return {"id": row.get("id"), "data": row, "annotations": submitted}


def _submitted(task: Json) -> Json | None:
    """The annotation that is marked as ground truth, or else the latest."""
    submitted = [a for a in task.get("annotations") or [] if not a.get("was_cancelled")]
    submitted.sort(key=lambda a: (bool(a.get("ground_truth")), a.get("updated_at") or ""))
    return submitted[-1] if submitted else None


def _address(data: Json, results: list[Json]) -> str:
    """A project may call its picture anything, and keep other facts before it."""
    texts = [value for value in data.values() if isinstance(value, str)]
    pictures = [text for text in texts if kind_of(_path(text)) is Kind.IMAGE]
    for key in (*(result.get("to_name", "") for result in results), "image"):
        if data.get(key) in pictures:
            return data[key]
    served = [text for text in pictures or texts if text.startswith("/") or "://" in text]
    address = next(iter(served or pictures), data.get("image"))
    if not isinstance(address, str):
        raise ValueError("its `data` has no one address of a picture")
    return address


def _path(address: str) -> str:
    """The picture's path, as far as its address tells."""
    if address.startswith(("s3://", "gs://", "azure-blob://")):
        return address
    if not address.startswith(("/", "http://", "https://")):
        return unquote(address).replace("\\", "/")
    url = urlsplit(address)
    query = parse_qs(url.query)
    if "fileuri" in query:  # a cloud address, behind Label Studio's own
        return base64.urlsafe_b64decode(query["fileuri"][0]).decode()
    path = (query.get("d") or query.get("filepath") or [unquote(url.path)])[0].replace("\\", "/")
    is_upload = "/data/upload/" in url.path or "filepath" in query
    return path.rpartition("/")[2] if is_upload else path


def _drawing(results: list[Json]) -> Drawing:
    """A region whose class is in a tag of its own has several results, which share an id."""
    drawing, regions = Drawing(), defaultdict(list)
    for position, result in enumerate(results):
        if "value" in result:  # a relation has none
            regions[result.get("id") or position].append(result)
    for region in regions.values():
        # A result with both shape and class stands alone, even if an import repeated its id.
        whole = [[r] for r in region if any(r["value"].get(key) for key in _SHAPES_WITH_CLASS)]
        for parts in whole or [region]:
            _draw(parts, drawing)
    pictures = {(r.get("to_name"), r.get("item_index")) for r in results if "original_width" in r}
    if len(pictures) > 1:
        drawing.unknown = "several pictures in one task"
    return drawing


def _draw(region: list[Json], drawing: Drawing) -> None:
    value = {key: item for result in region for key, item in result["value"].items()}
    kind, names = region[0].get("type", "shape"), _class_names([r["value"] for r in region])
    if corners := _corners(value, region[0]):
        drawing.objects += [TrueObject(name, corners) for name in names]
        if not names:
            drawing.unknown = f"a {kind} with no class"
    elif "x" in value or value.get("closed") is False:
        drawing.mark = "a point or a line"
    elif value.keys() <= _TAG_KEYS:
        drawing.tagged = True
    else:
        drawing.unknown = f"a region of type {kind}"


def _class_names(values: list[Json]) -> list[str]:
    """From a region's labels or, if it has none, from its one choice."""
    names = [n for value in values for key in value if key.endswith("labels") for n in value[key]]
    chosen = [name for value in values for name in value.get("choices", [])]
    chosen += [branch[-1] for value in values for branch in value.get("taxonomy", [])]
    return [class_name_of(name) for name in names or (chosen if len(chosen) == 1 else [])]


def _corners(value: Json, result: Json) -> list[float] | None:
    """A region's box in 0-1, if it has an area."""

    def fractions(*keys: str) -> list[float]:
        return [number(value[key]) / 100 for key in keys]

    degrees = number(value.get("rotation") or 0)
    aspect = result["original_width"] / result["original_height"] if degrees else 1
    if "height" in value:
        return _turned_about_its_corner(fractions("x", "y", "width", "height"), degrees, aspect)
    if "radiusX" in value:
        x, y, across, down = fractions("x", "y", "radiusX", "radiusY")
        to_scale = [(x - across) * aspect, y - down, (x + across) * aspect, y + down]
        left, top, right, bottom = around_turned(to_scale, degrees, ellipse=True)
        return [left / aspect, top, right / aspect, bottom]
    if "points" in value:
        return [side / 100 for side in around(value["points"])]
    if "vertices" in value and value.get("closed"):
        return [side / 100 for side in around((v["x"], v["y"]) for v in value["vertices"])]
    if "rle" in value:
        return brush_corners(value["rle"], result["original_width"], result["original_height"])
    return None


def _turned_about_its_corner(xywh: list[float], degrees: float, aspect: float) -> list[float]:
    x, y, width, height = xywh
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    return around(
        (x + across * cos - down * sin / aspect, y + across * sin * aspect + down * cos)
        for across in (0, width)
        for down in (0, height)
    )
