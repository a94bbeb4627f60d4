"""CVAT for images 1.1: one XML file for a task or a project, in zero-based pixels."""

from xml.etree.ElementTree import Element

from pipeline.annotations.parsing import class_name_of, number, parse_xml, parsing
from pipeline.annotations.shapes import (
    Drawing,
    LabelEntry,
    around,
    around_turned,
    from_xywh,
    mark_if_only_tagged,
    size_of,
)
from pipeline.core.errors import LabelError
from pipeline.core.records import TrueObject

ROOT = "annotations"
_EXPECTED = "CVAT for images XML"
_MARKS = ("points", "polyline", "skeleton")


def parse_cvat(data: bytes, where: str) -> list[LabelEntry]:
    with parsing(where, _EXPECTED):
        root = parse_xml(data, where)
        images = root.findall("image")
        names = [image.attrib["name"].strip().replace("\\", "/") for image in images]
    if root.find("track") is not None:
        raise LabelError(f"{where} is CVAT for video. Export it as CVAT for images.")
    drawings, sizes = [], []
    for name, image in zip(names, images, strict=True):
        with parsing(f"{where}, image {name}", _EXPECTED):
            drawings.append(_drawing(image))
            sizes.append(size_of(image.get("width"), image.get("height")))
    mark_if_only_tagged(drawings)
    return [
        drawing.entry(name, size)._replace(subset=image.get("subset", ""))
        for name, image, drawing, size in zip(names, images, drawings, sizes, strict=True)
    ]


def _drawing(image: Element) -> Drawing:
    drawing = Drawing()
    # Outlines of one class that share a group are the visible parts of one object.
    groups: dict[tuple[str, str], int] = {}
    for shape in image:
        if shape.tag == "tag":
            drawing.tagged = True
        elif shape.tag in _MARKS:
            drawing.mark = f"<{shape.tag}>"
        elif (corners := _corners(shape)) is None:
            drawing.unknown = f"<{shape.tag}>"
        else:
            name, group = class_name_of(shape.attrib["label"]), shape.get("group_id", "0")
            row = len(drawing.objects)
            if group != "0" and shape.tag in ("polygon", "mask"):
                row = groups.setdefault((name, group), row)
            if row == len(drawing.objects):
                drawing.objects.append(TrueObject(name, corners))
            else:
                both = [*drawing.objects[row].box, *corners]
                joined = around(zip(both[0::2], both[1::2], strict=True))
                drawing.objects[row] = TrueObject(name, joined)
    return drawing


def _corners(shape: Element) -> list[float] | None:
    def values(*names: str) -> list[float]:
        return [number(shape.attrib[name]) for name in names]

    degrees = number(shape.get("rotation") or 0)
    match shape.tag:
        case "box":
            return around_turned(around([values("xtl", "ytl"), values("xbr", "ybr")]), degrees)
        case "ellipse":
            x, y, across, down = values("cx", "cy", "rx", "ry")
            return around_turned([x - across, y - down, x + across, y + down], degrees, True)
        case "polygon":
            return around(point.split(",") for point in shape.attrib["points"].split(";"))
        case "mask":
            return from_xywh(values("left", "top", "width", "height"))
    return None
