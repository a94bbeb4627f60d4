"""Predictions as JSON: COCO results, Ultralytics' two forms, and MegaDetector's batch output."""

from collections.abc import Mapping
from typing import Any

from pipeline.annotations.coco import id_text, parse_coco
from pipeline.annotations.named import NamedLabels
from pipeline.annotations.parsing import class_name_of, load_json, number, parsing
from pipeline.annotations.saved import SavedPredictions
from pipeline.annotations.shapes import around, from_xywh
from pipeline.core.kinds import as_path, without_image_suffix, without_suffix
from pipeline.storage import name_of


def read_json(data: bytes, where: str, labels: NamedLabels, saved: SavedPredictions) -> None:
    content = load_json(data, where)
    if isinstance(content, dict) and "detection_categories" in content:
        _read_megadetector(content, where, saved)
    elif isinstance(content, list) and content and _has_own_box(content[0]):
        _read_one_image(content, where, saved)
    else:
        _read_coco(content, where, labels, saved)


def _read_megadetector(content: dict[str, Any], where: str, saved: SavedPredictions) -> None:
    with parsing(where, "MegaDetector's batch output"):
        names = content["detection_categories"]
        for image in content["images"]:
            name = image["file"].replace("\\", "/")
            saved.in_fractions.add(name)
            for found in image.get("detections") or []:
                class_name = class_name_of(names[id_text(found["category"])])
                saved.add(name, class_name, number(found["conf"]), from_xywh(found["bbox"]))


def _read_one_image(results: list[Any], where: str, saved: SavedPredictions) -> None:
    """Ultralytics' `Results.to_json`, in a file named for its image."""
    image = without_suffix(name_of(as_path(where)))
    with parsing(where, "Ultralytics' results, each with a name, a confidence and a box"):
        for found in results:
            box = found["box"]
            corners = around((box[f"x{n}"], box[f"y{n}"]) for n in range(1, len(box) // 2 + 1))
            saved.add(image, class_name_of(found["name"]), number(found["confidence"]), corners)


def _read_coco(content: Any, where: str, labels: NamedLabels, saved: SavedPredictions) -> None:
    with parsing(where, "COCO results: a list of image_id, category_id, bbox and score"):
        images: Mapping[str, str] = labels.image_ids
        categories: Mapping[str, str] = labels.categories
        if isinstance(content, dict):  # a whole COCO file numbers things in its own way
            own = parse_coco(
                {"images": [], "categories": []} | content | {"annotations": []}, where
            )
            images, categories = own.images or images, own.categories or categories
            content = content["annotations"]
        # Ultralytics never sees the labels' ids: it gives a file's stem, and its own class numbers.
        ids, stems = {id_text(result["image_id"]) for result in content}, _stems(labels)
        by_stem = len(ids & stems.keys()) > len(ids & images.keys())
        images = stems if by_stem else images
        numbers = {id_text(result["category_id"]) for result in content}
        foreign = by_stem or any("file_name" in result for result in content[:1])
        if (foreign and categories is labels.categories) or not numbers <= categories.keys():
            categories, saved.counts_from = {}, 1
        for result in content:
            image, category = id_text(result["image_id"]), id_text(result["category_id"])
            saved.add(
                result.get("file_name", "").replace("\\", "/") or images.get(image, image),
                categories.get(category) or class_name_of(result.get("category_name") or category),
                number(result["score"]),
                from_xywh(result["bbox"]),
            )


def _stems(labels: NamedLabels) -> dict[str, str]:
    """Each labelled image's stem, by itself and, where it is a number, by that number."""
    stems = [without_image_suffix(name_of(c.targets[0])) for c in labels.index.candidates]
    return {stem.lstrip("0") or "0": stem for stem in stems if stem.isdigit()} | {
        stem: stem for stem in stems
    }


def _has_own_box(result: Any) -> bool:
    return isinstance(result, dict) and "box" in result and "image_id" not in result
