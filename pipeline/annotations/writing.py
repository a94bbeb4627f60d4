"""Writing one image's labels as VOC XML. ElementTree would take most of a large export's time."""

import re
from xml.sax.saxutils import escape

from pipeline.annotations.parsing import MODEL_LABELLED
from pipeline.core import boxes as box
from pipeline.core.records import TrueObject, Truth

_NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")
_SOURCE = f"  <source>\n    <annotation>{MODEL_LABELLED}</annotation>\n  </source>\n"


def voc_xml(file_name: str, truth: Truth, scores: list[float] | None = None) -> bytes:
    """`truth` is in pixels and has a size. With `scores`, corners are whole, as readers expect."""
    assert truth.size and not truth.normalised
    boxes = truth.boxes
    if scores is not None:
        boxes = boxes.round()
        boxes[:, :2] = boxes[:, :2].clip(max=[side - 1 for side in truth.size])
        boxes[:, 2:] = boxes[:, 2:].clip(min=boxes[:, :2] + 1)
    objects = (
        _object(found, corners, scores[row] if scores else None)
        for row, (found, corners) in enumerate(
            zip(truth.objects, box.to_voc(boxes).tolist(), strict=True)
        )
    )
    return f"""<annotation>
  <filename>{_text(file_name)}</filename>
{_SOURCE if truth.model_labelled else ""}  <size>
    <width>{round(truth.size[0])}</width>
    <height>{round(truth.size[1])}</height>
    <depth>3</depth>
  </size>
{"".join(objects)}</annotation>
""".encode()


def _object(found: TrueObject, corners: list[float], score: float | None) -> str:
    extras = "    <crowd>1</crowd>\n" if found.crowd else ""
    extras += "" if score is None else f"    <score>{score:.4f}</score>\n"
    x_min, y_min, x_max, y_max = corners
    return f"""  <object>
    <name>{_text(found.class_name)}</name>
    <difficult>{found.difficult:d}</difficult>
{extras}    <bndbox>
      <xmin>{x_min:.15g}</xmin>
      <ymin>{y_min:.15g}</ymin>
      <xmax>{x_max:.15g}</xmax>
      <ymax>{y_max:.15g}</ymax>
    </bndbox>
  </object>
"""


def _text(value: str) -> str:
    return escape(_NOT_XML.sub("\ufffd", value))
