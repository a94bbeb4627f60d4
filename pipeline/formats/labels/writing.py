"""Writing one image's labels as VOC XML."""

import re
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from pipeline.core import boxes as box
from pipeline.core.records import Truth
from pipeline.formats.labels.parsing import MODEL_LABELLED
from pipeline.formats.labels.voc import CORNERS

_NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")


def voc_xml(file_name: str, truth: Truth, scores: list[float] | None = None) -> bytes:
    """`truth` is in pixels and has a size. With `scores`, corners are whole, as readers expect."""
    assert truth.size and not truth.normalised
    root = Element("annotation")
    _add(root, filename=file_name)
    if truth.model_labelled:
        _add(SubElement(root, "source"), annotation=MODEL_LABELLED)
    _add(SubElement(root, "size"), width=round(truth.size[0]), height=round(truth.size[1]), depth=3)
    boxes = truth.boxes
    if scores is not None:
        boxes = boxes.round()
        boxes[:, :2] = boxes[:, :2].clip(max=[side - 1 for side in truth.size])
        boxes[:, 2:] = boxes[:, 2:].clip(min=boxes[:, :2] + 1)
    for row, (found, corners) in enumerate(zip(truth.objects, box.to_voc(boxes), strict=True)):
        element = SubElement(root, "object")
        _add(element, name=found.label, difficult=int(found.difficult))
        if found.crowd:
            _add(element, crowd=1)
        if scores is not None:
            _add(element, score=f"{scores[row]:.4f}")
        _add(
            SubElement(element, "bndbox"),
            **{n: f"{c:.15g}" for n, c in zip(CORNERS, corners, strict=True)},
        )
    indent(root)
    return tostring(root, encoding="utf-8") + b"\n"


def _add(parent: Element, **children: object) -> None:
    for tag, value in children.items():
        SubElement(parent, tag).text = _NOT_XML.sub("\ufffd", str(value))
