"""PASCAL VOC XML: one file per image, with corners counted from 1."""

from collections.abc import Sequence
from xml.etree.ElementTree import Element

from pipeline.annotations.parsing import MODEL_LABELLED, flag, number, parse_xml, parsing
from pipeline.core import boxes as box
from pipeline.core.records import TrueObject, Truth

ROOT = "annotation"
CORNERS = ("xmin", "ymin", "xmax", "ymax")
# A box under one pixel wide rightly has xmin above xmax. Further than that, they are swapped.
_SWAPPED = 1.001


def parse_voc(data: bytes, where: str) -> Truth | None:
    """The image's labels, or None for XML of another kind, such as a camera's sidecar."""
    with parsing(where, "VOC XML"):
        root = parse_xml(data, where)
        if root.tag != ROOT:
            return None
        sides = [(root.findtext(f"size/{side}") or "").strip() for side in ("width", "height")]
        return Truth(
            tuple(map(_read_object, root.iterfind("object"))),
            size=(number(sides[0]), number(sides[1])) if all(sides) else None,
            model_labelled=root.findtext("source/annotation", "").startswith(MODEL_LABELLED),
        )


def from_voc_corners(corners: Sequence[float]) -> list[float]:
    left, top, right, bottom = corners
    left, right = (right, left) if left - right > _SWAPPED else (left, right)
    top, bottom = (bottom, top) if top - bottom > _SWAPPED else (top, bottom)
    return box.from_voc(box.as_boxes([left, top, right, bottom]))[0].tolist()


def _read_object(element: Element) -> TrueObject:
    # Paths reach direct children only: a person's <part> has a name and a box of its own.
    corners = [number(_text(element, f"bndbox/{name}")) for name in CORNERS]
    return TrueObject(
        _text(element, "name"),
        from_voc_corners(corners),
        difficult=flag(element.findtext("difficult")),
        crowd=flag(element.findtext("crowd")),  # not VOC's own: `pack` keeps COCO's crowds in it
    )


def _text(element: Element, path: str) -> str:
    if text := (element.findtext(path) or "").strip():
        return text
    raise KeyError(f"<{path}> in an <object>")
