"""Writers for the forms that labelling tools import. Each takes one image at a time."""

import json
import shutil
import tempfile
from collections.abc import Iterable, Sequence
from typing import NamedTuple
from urllib.parse import quote
from xml.etree.ElementTree import Element, SubElement, indent, tostring

import yaml

from pipeline import storage
from pipeline.annotations.parsing import MODEL_LABELLED
from pipeline.annotations.writing import voc_xml
from pipeline.core import boxes as box
from pipeline.core.boxes import Array
from pipeline.core.kinds import without_suffix
from pipeline.core.records import TrueObject, Truth


class Exported(NamedTuple):
    name: str  # its file under images/
    image: str
    width: int
    height: int
    model: str
    labels: list[str]
    scores: list[float]
    verdicts: list[str | None]
    boxes: Array


def write_coco(dest: str, classes: Sequence[str], images: Iterable[Exported]) -> None:
    ids = {name: number for number, name in enumerate(classes, 1)}  # CVAT loses category 0
    head = {
        "info": {"description": MODEL_LABELLED},
        "licenses": [],
        "categories": [{"id": n, "name": name, "supercategory": ""} for name, n in ids.items()],
    }
    with storage.writing(f"{dest}/annotations.json") as file, tempfile.TemporaryFile() as later:
        file.write(json.dumps(head)[:-1].encode() + b', "images": [')
        count = 0
        for number, found in enumerate(images, 1):
            entry = {
                "id": number,
                "file_name": found.name,
                "width": found.width,
                "height": found.height,
            }
            file.write(_listed(entry, number))
            rows = (
                found.labels,
                found.scores,
                found.verdicts,
                box.to_xywh(found.boxes).round(2).tolist(),
            )
            for label, score, verdict, xywh in zip(*rows, strict=True):
                count += 1
                annotation = {
                    "id": count,
                    "image_id": number,
                    "category_id": ids[label],
                    "bbox": xywh,
                    "area": round(xywh[2] * xywh[3], 2),
                    "iscrowd": 0,
                    "segmentation": [],
                    "score": round(score, 4),
                    "attributes": {"model_labelled": True, "verdict": verdict or ""},
                }
                later.write(_listed(annotation, count))
        file.write(b'\n], "annotations": [')
        later.seek(0)
        shutil.copyfileobj(later, file)
        file.write(b"\n]}\n")


def write_yolo(dest: str, classes: Sequence[str], images: Iterable[Exported]) -> None:
    ids = {name: number for number, name in enumerate(classes)}

    def label_file(found: Exported) -> tuple[str, bytes]:
        rows = box.to_cxcywh(found.boxes / box.extent(found.width, found.height)).tolist()
        lines = (
            f"{ids[label]} {x:.6f} {y:.6f} {width:.6f} {height:.6f}\n"
            for label, (x, y, width, height) in zip(found.labels, rows, strict=True)
        )
        return f"{without_suffix(found.name)}.txt", "".join(lines).encode()

    layout = {
        "description": MODEL_LABELLED,
        "train": "images",
        "val": "images",
        "names": list(classes),
    }
    storage.write(f"{dest}/data.yaml", yaml.safe_dump(layout, encoding="utf-8", allow_unicode=True))
    storage.write_many(f"{dest}/labels", map(label_file, images))


def write_voc(dest: str, _classes: Sequence[str], images: Iterable[Exported]) -> None:
    def label_file(found: Exported) -> tuple[str, bytes]:
        objects = tuple(map(TrueObject, found.labels, found.boxes.tolist()))
        truth = Truth(objects, (found.width, found.height), model_labelled=True)
        return f"{without_suffix(found.name)}.xml", voc_xml(found.name, truth, found.scores)

    storage.write_many(f"{dest}/Annotations", map(label_file, images))


def write_label_studio(dest: str, classes: Sequence[str], images: Iterable[Exported]) -> None:
    view = Element("View")
    SubElement(view, "Image", name="image", value="$image")
    rectangles = SubElement(view, "RectangleLabels", name="label", toName="image")
    for name in classes:
        SubElement(rectangles, "Label", value=name)
    indent(view)
    storage.write(f"{dest}/config.xml", tostring(view, encoding="utf-8") + b"\n")

    folder = quote(storage.name_of(dest), errors="surrogateescape")
    served = dest if storage.is_remote(dest) else f"/data/local-files/?d={folder}"
    with storage.writing(f"{dest}/tasks.json") as file:
        file.write(b"[")
        for number, found in enumerate(images, 1):
            data = {"image": f"{served}/images/{found.name}", "source": found.image}
            file.write(_listed({"data": data, "predictions": [_prediction(found)]}, number))
        file.write(b"\n]\n")


def _prediction(found: Exported) -> dict:
    """All of an image's boxes in one prediction, since Label Studio shows only one of several."""
    percent = (100 * found.boxes / box.extent(found.width, found.height)).clip(0, 100).round(4)
    rows = zip(found.labels, found.scores, box.to_xywh(percent).round(4).tolist(), strict=True)
    regions = [
        {
            "id": f"box-{number}",
            "type": "rectanglelabels",
            "from_name": "label",
            "to_name": "image",
            "original_width": found.width,
            "original_height": found.height,
            "image_rotation": 0,
            "score": round(min(score, 1), 4),
            "value": {
                "x": x,
                "y": y,
                "width": width,
                "height": height,
                "rotation": 0,
                "rectanglelabels": [label],
            },
        }
        for number, (label, score, (x, y, width, height)) in enumerate(rows, 1)
    ]
    lowest = min((region["score"] for region in regions), default=0)  # type: ignore[type-var]
    return {
        "model_version": f"{found.model} ({MODEL_LABELLED})",
        "score": lowest,
        "result": regions,
    }


def _listed(item: object, position: int) -> bytes:
    return (b",\n" if position > 1 else b"\n") + json.dumps(item).encode()


WRITERS = {
    "coco": write_coco,
    "yolo": write_yolo,
    "voc": write_voc,
    "label-studio": write_label_studio,
}
