"""COCO JSON: one file for many images. Ids are opaque, and classes go by name."""

from dataclasses import dataclass
from typing import Any

from pipeline.annotations.parsing import MODEL_LABELLED, flag, number, parsing
from pipeline.annotations.shapes import (
    Drawing,
    LabelEntry,
    around,
    around_turned,
    from_xywh,
    in_fractions,
    size_of,
)
from pipeline.core.errors import LabelError
from pipeline.core.records import TrueObject

_EXPECTED = "COCO JSON with images, categories and annotations"
_NOTHING = ("empty", "blank")  # COCO Camera Traps' categories for a frame with no animal


@dataclass(frozen=True)
class CocoFile:
    entries: list[LabelEntry]  # in order of id
    images: dict[str, str]  # file name by id
    categories: dict[str, str]  # class name by id


def is_coco(content: Any) -> bool:
    return isinstance(content, dict) and "images" in content and "annotations" in content


def id_text(value: object) -> str:
    """7, 7.0 and "7" are one id, while "007" is another."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()


def in_order(key: str) -> tuple[int, str]:
    """Sorts ids that are numbers by their value."""
    return (len(key), key) if key.isdigit() else (0, key)


def parse_coco(content: dict[str, Any], where: str) -> CocoFile:
    with parsing(where, _EXPECTED):
        categories = {id_text(c["id"]): _name_of(c) for c in content["categories"]}
        images: dict[str, Any] = {}
        for image in content["images"]:
            if images.setdefault(id_text(image["id"]), image) is not image:
                raise ValueError(f"two images have the id {image['id']}")
        names = {key: _file_name(images[key]) for key in sorted(images, key=in_order)}
        drawings = {key: Drawing() for key in names}
        for position, annotation in enumerate(content["annotations"], 1):
            try:
                _draw(annotation, drawings, categories)
            except (ValueError, TypeError, LookupError, AttributeError):
                with parsing(f"{where}, {_place(annotation, position, names)}", _EXPECTED):
                    raise

    ours, entries = MODEL_LABELLED in str(content.get("info")), {}
    fractions = in_fractions(list(drawings.values()))
    for (key, name), normalised in zip(names.items(), fractions, strict=True):
        if name in entries:
            raise LabelError(f"{where}: {name} is listed twice. It should be {_EXPECTED}.")
        with parsing(f"{where}, image {name}", _EXPECTED):
            size = size_of(images[key].get("width"), images[key].get("height"))
        entries[name] = drawings[key].entry(name, size, normalised, ours)
    return CocoFile(list(entries.values()), names, categories)


def _name_of(category: dict[str, Any]) -> str:
    name = "" if category["name"] is None else str(category["name"]).replace("\0", "").strip()
    if not name:
        raise ValueError(f"category {category['id']} has no name")
    return name


def _file_name(image: dict[str, Any]) -> str:
    name = image.get("file_name") or image.get("coco_url") or id_text(image["id"])
    return str(name).strip().replace("\\", "/")


def _place(annotation: Any, position: int, names: dict[str, str]) -> str:
    known = annotation if isinstance(annotation, dict) else {}
    image = names.get(id_text(known.get("image_id")))
    return f"annotation {known.get('id', f'number {position}')}" + (f" of {image}" if image else "")


def _draw(
    annotation: dict[str, Any], drawings: dict[str, Drawing], categories: dict[str, str]
) -> None:
    image, category = id_text(annotation["image_id"]), id_text(annotation["category_id"])
    if image not in drawings:
        raise ValueError(f"image {image} is used but not listed")
    if category not in categories:
        raise ValueError(f"category {category} is used but not listed")
    drawing, name = drawings[image], categories[category]
    if corners := _corners(annotation):
        drawing.objects.append(TrueObject(name, corners, crowd=_is_crowd(annotation)))
    elif annotation.get("segmentation"):
        drawing.unknown = f"a mask of {name} with no bbox"
    elif name.lower() not in _NOTHING:
        drawing.mark = f"{name} with no bbox"


def _corners(annotation: dict[str, Any]) -> list[float] | None:
    outline = annotation.get("segmentation")
    if bbox := annotation.get("bbox"):
        # CVAT gives a turned rectangle as it was before turning. An outline's bbox is final.
        degrees = 0 if outline else number(_attributes(annotation).get("rotation") or 0)
        return around_turned(from_xywh(bbox), degrees)
    if outline and isinstance(outline, list):
        return around(p for part in outline for p in zip(part[0::2], part[1::2], strict=True))
    return None


def _is_crowd(annotation: dict[str, Any]) -> bool:
    """CVAT, which gives every shape an `occluded` attribute, sets `iscrowd` on every mask."""
    attributes = _attributes(annotation)
    if "occluded" in attributes and isinstance(annotation.get("segmentation"), dict):
        return flag(attributes.get("iscrowd"))
    return flag(annotation.get("iscrowd"))


def _attributes(annotation: dict[str, Any]) -> dict[str, Any]:
    attributes = annotation.get("attributes")
    return attributes if isinstance(attributes, dict) else {}
