"""COCO JSON: one file for many images. Ids are opaque, and classes go by name."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from pipeline.annotations.parsing import MODEL_LABELLED, flag, number, parsing
from pipeline.core.records import TrueObject, Truth


@dataclass(frozen=True)
class CocoFile:
    truths: dict[str, Truth]  # by file name, in order of id
    images: dict[str, str]  # file name by id
    categories: dict[str, str]  # class name by id


def is_coco(content: Any) -> bool:
    return isinstance(content, dict) and "images" in content and "annotations" in content


def id_text(value: object) -> str:
    """7, 7.0 and "7" are one id, while "007" is another."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()


def corners(bbox: Any) -> list[float]:
    left, top, width, height = map(number, bbox)
    if min(width, height) < 0:
        raise ValueError(f"bbox {bbox} has a negative size")
    return [left, top, left + width, top + height]


def _name_of(category: dict[str, Any]) -> str:
    name = "" if category["name"] is None else str(category["name"]).replace("\0", "").strip()
    if not name:
        raise ValueError(f"category {category['id']} has no name")
    return name


def parse_coco(content: dict[str, Any], where: str) -> CocoFile:
    with parsing(where, "COCO JSON with images, categories and annotations"):
        categories = {id_text(c["id"]): _name_of(c) for c in content["categories"]}
        images = {id_text(image["id"]): image for image in content["images"]}
        if len(images) < len(content["images"]):
            raise ValueError("two images share an id")
        objects = defaultdict(list)
        for annotation in content["annotations"]:
            image, category = id_text(annotation["image_id"]), id_text(annotation["category_id"])
            if image not in images or category not in categories:
                raise ValueError(f"image {image} or category {category} is used but not listed")
            crowd = flag(annotation.get("iscrowd"))
            found = TrueObject(categories[category], corners(annotation["bbox"]), crowd=crowd)
            objects[image].append(found)

        ours = MODEL_LABELLED in str(content.get("info"))
        truths, names = {}, {}
        for key in sorted(images, key=lambda key: (len(key), key) if key.isdigit() else (0, key)):
            image = images[key]
            names[key] = name = str(image.get("file_name") or key).strip().replace("\\", "/")
            if name in truths:
                raise ValueError(f"{name} is listed twice")
            sides = image.get("width"), image.get("height")
            size = None if None in sides else (number(sides[0]), number(sides[1]))
            truths[name] = Truth(tuple(objects[key]), size, model_labelled=ours)
        return CocoFile(truths, names, categories)
