"""Predictions as text: the VOC kit's in pixels, and Ultralytics' `save_txt` in fractions."""

from pipeline.annotations import yolo
from pipeline.annotations.parsing import lines_of, number, parsing
from pipeline.annotations.saved import SavedPredictions
from pipeline.core import boxes as box
from pipeline.core.errors import LabelError
from pipeline.core.kinds import as_path, suffix_of, without_suffix
from pipeline.storage import name_of

Lines = list[tuple[int, str]]


def class_of_file(where: str) -> str | None:
    """The class of a file called comp4_det_test_dining_table.txt."""
    words = _stem(where).split("_")
    lowered = [word.lower() for word in words]
    if suffix_of(where) == "txt" and "det" in lowered and lowered[0].startswith(("comp", "det")):
        return "_".join(words[lowered.index("det") + 2 :]) or None
    return None


def read_text(data: bytes, where: str, saved: SavedPredictions) -> None:
    lines = lines_of(data, where)
    if lines and not class_of_file(where) and _is_ultralytics(lines[0][1]):
        _read_ultralytics(lines, where, saved)
    else:
        _read_voc(lines, where, saved)


def _stem(where: str) -> str:
    return without_suffix(name_of(as_path(where)))


def _is_ultralytics(line: str) -> bool:
    try:
        index, *values = map(number, yolo.fields_of(line))
    except ValueError:
        return False
    return index.is_integer() and len(values) >= 4 and max(values[:4]) <= yolo.LARGEST_VALUE


def _read_ultralytics(lines: Lines, where: str, saved: SavedPredictions) -> None:
    """A row of YOLO labels, then a score."""
    image = _stem(where)
    saved.in_fractions.add(image)
    for line_number, line in lines:
        place = f"{where}, line {line_number}"
        with parsing(place, "a class number, then x y width height in 0-1, then a score"):
            index, *values, score = map(number, yolo.fields_of(line))
            if len(values) == 3 or (len(values) > 5 and len(values) % 2 and len(values) % 3 != 1):
                raise LabelError(f"{place} has no score. Predict again with save_conf=True.")
            if len(values) == 5 or not 0 <= score <= 1:
                raise ValueError("its last value is not a score")
            if len(values) % 3 == 1 and len(values) % 2:  # keypoints, each with a score
                values = values[:4]
            saved.add(image, f"{index:g}", score, yolo.box_of(values))


def _read_voc(lines: Lines, where: str, saved: SavedPredictions) -> None:
    """A file per class, whose lines start with the image; or one per image, the other way round."""
    class_name, stem, first = class_of_file(where), _stem(where), len(saved.boxes())
    expected = f"{'an image' if class_name else 'a class'}, a score, then xmin ymin xmax ymax"
    try:
        for line_number, line in lines:  # noqa: B007
            name, *fields = line.replace(",", " ").replace(";", " ").rsplit(None, 5)
            score, *corners = map(number, fields)
            if len(corners) != 4:
                raise ValueError("a value is missing")
            saved.add(name if class_name else stem, class_name or name, score, corners)
    except ValueError as error:
        raise LabelError(
            f"{where}, line {line_number}: {error}. It should be {expected}."
        ) from error
    added = saved.boxes()[first:]
    added[:] = box.from_voc(added)
