"""PASCAL VOC XML: one file per image, with corners counted from 1."""

from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

from pipeline.annotations.parsing import MODEL_LABELLED, flag, number, parsing
from pipeline.core import boxes as box
from pipeline.core.errors import LabelError
from pipeline.core.records import TrueObject, Truth

CORNERS = ("xmin", "ymin", "xmax", "ymax")
# A box under one pixel wide rightly has xmin above xmax. Further than that, they are swapped.
_SWAPPED = 1.001


def parse_voc(data: bytes, where: str) -> Truth | None:
    """The image's labels, or None for XML of another kind, such as a camera's sidecar."""
    with parsing(where, "VOC XML"):
        root = _parse_xml(data, where)
        if root.tag != "annotation":
            return None
        sides = [(root.findtext(f"size/{side}") or "").strip() for side in ("width", "height")]
        return Truth(
            tuple(map(_read_object, root.iterfind("object"))),
            size=(number(sides[0]), number(sides[1])) if all(sides) else None,
            model_labelled=root.findtext("source/annotation", "").startswith(MODEL_LABELLED),
        )


def _read_object(element: Element) -> TrueObject:
    # Paths reach direct children only: a person's <part> has a name and a box of its own.
    left, top, right, bottom = (number(_text(element, f"bndbox/{name}")) for name in CORNERS)
    left, right = (right, left) if left - right > _SWAPPED else (left, right)
    top, bottom = (bottom, top) if top - bottom > _SWAPPED else (top, bottom)
    return TrueObject(
        _text(element, "name"),
        box.from_voc(box.as_boxes([left, top, right, bottom]))[0].tolist(),
        difficult=flag(element.findtext("difficult")),
        crowd=flag(element.findtext("crowd")),  # not VOC's own: `pack` keeps COCO's crowds in it
    )


def _text(element: Element, path: str) -> str:
    if text := (element.findtext(path) or "").strip():
        return text
    raise KeyError(f"<{path}> in an <object>")


def _parse_xml(data: bytes, where: str) -> Element:
    """Parse with tags in lower case. Entities are refused, since they can expand without end."""

    def refuse_entities(*_declaration: object) -> None:
        raise LabelError(f"{where} declares XML entities. Remove its <!DOCTYPE> section.")

    builder, parser = TreeBuilder(), expat.ParserCreate()
    parser.StartElementHandler = lambda tag, _attributes: builder.start(tag.lower(), {})
    parser.EndElementHandler = lambda tag: builder.end(tag.lower())
    parser.CharacterDataHandler = builder.data
    parser.EntityDeclHandler = refuse_entities
    try:
        parser.Parse(data.lstrip(), True)
    except expat.ExpatError as error:
        raise ValueError(str(error)) from error
    return builder.close()
