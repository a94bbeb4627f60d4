"""From an export's metadata and outline to what running it takes, or the reason that it cannot."""

import ast
import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from pipeline.core.errors import UsageError
from pipeline.core.limits import MIB
from pipeline.detectors.exported.graphs import Outline, Shape

ROW_LENGTH = 6  # a finished detection: xyxy, score and class
_MAX_METADATA_BYTES = 2 * MIB  # some 50,000 class names
_MAX_SIDE = 16_384
_LITERALS = ("names", "imgsz", "args")


@dataclass(frozen=True, kw_only=True)
class ExportSpec:
    name: str
    names: tuple[str, ...]  # by the graph's class number
    height: int
    width: int
    stride: int | None  # any multiple of it is a valid side, if the graph's shapes are dynamic
    fixed_batch: int | None
    largest_batch: int | None
    gives_rows: bool  # the metadata promises finished detections

    @property
    def classes(self) -> tuple[str, ...]:
        """A name that the graph lists twice is one class."""
        return tuple(dict.fromkeys(self.names))


def read_yaml(path: Path, called: str) -> Mapping[str, Any]:
    """Every value stays text, so that a class called `no` or `007` keeps its name."""
    if path.stat().st_size > _MAX_METADATA_BYTES:
        raise _unreadable(called)
    try:
        metadata = yaml.load(path.read_bytes(), yaml.BaseLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise UsageError(
            f"Line {line} of {path.name} in {called} is not YAML: {error.problem}. Correct it."
        ) from error
    except (yaml.YAMLError, RecursionError) as error:
        raise _unreadable(called) from error
    if not isinstance(metadata, dict):
        raise _unreadable(called)
    return metadata


def parse_literals(metadata: Mapping[str, str], called: str) -> Mapping[str, Any]:
    """In an ONNX file, lists and mappings are stored as Python prints them."""
    if any(len(metadata.get(key, "")) > _MAX_METADATA_BYTES for key in _LITERALS):
        raise _unreadable(called)
    try:
        with warnings.catch_warnings(action="ignore"):
            parsed = {key: ast.literal_eval(metadata[key]) for key in _LITERALS if key in metadata}
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError) as error:
        raise _unreadable(called) from error
    return {**metadata, **parsed}


def describe(metadata: Mapping[str, Any], outline: Outline, called: str) -> ExportSpec:
    if missing := [key for key in ("task", "names", "imgsz", "stride") if key not in metadata]:
        raise UsageError(
            f"{called} lacks the metadata that Ultralytics writes ({', '.join(missing)}), so its "
            f"output cannot be read. {outline} Export it with `yolo export`."
        )
    try:
        return _describe(metadata, outline, called)
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise _unreadable(called) from error


def unknown_layout(called: str, shapes: object, classes: int) -> UsageError:
    return UsageError(
        f"The output layout of {called} is unknown. {shapes} A detection export gives one array: "
        f"[batch, {4 + classes}, places] for {classes} classes, or [batch, boxes, {ROW_LENGTH}]."
    )


def _describe(metadata: Mapping[str, Any], outline: Outline, called: str) -> ExportSpec:
    if (task := _word(metadata["task"]).lower()) != "detect":
        raise UsageError(
            f"{called} was exported for the task '{task}', and only 'detect' exports can be run. "
            f"{outline} Export a detection model."
        )
    # RT-DETR's output has the shape of an NMS-free YOLO's, but other units. Its attention samples.
    if "GridSample" in outline.operations or metadata.get("head") == "RTDETRDecoder":
        raise UsageError(
            f"{called} is an RT-DETR, and only Ultralytics' YOLO exports can be run. "
            "Use an RT-DETR that transformers loads, as --model hf:OWNER/NAME."
        )
    if len(outline.inputs) != 1 or not _fits(outline.inputs[0], (None, 3, None, None)):
        raise UsageError(f"{called} does not take one RGB image, [batch, 3, h, w]. {outline}")

    names = _names(metadata["names"])
    has_nms = _is_true(metadata.get("args", {}).get("nms"))
    gives_rows = has_nms or _is_true(metadata.get("end2end"))
    layouts: list[Shape] = [(None, None, ROW_LENGTH)]
    layouts += [] if gives_rows else [(None, 4 + len(names), None)]
    if len(outline.outputs) != 1 or not any(_fits(outline.outputs[0], one) for one in layouts):
        raise unknown_layout(called, outline, len(names))

    batch, _, height, width = outline.inputs[0]
    stated_height, stated_width = map(int, metadata["imgsz"])
    stride = int(metadata["stride"])
    family = re.match(r"Ultralytics (YOLO\w{1,12}) ", _word(metadata.get("description", "")), re.A)
    spec = ExportSpec(
        name=family[1].lower() if family else "ultralytics",
        names=names,
        height=height or stated_height,
        width=width or stated_width,
        stride=None if height or width else stride,
        fixed_batch=batch,
        # NMS inside a graph is unrolled for the batch that it was exported with.
        largest_batch=batch or (int(metadata.get("batch", 1)) if has_nms else None),
        gives_rows=gives_rows,
    )
    if not all(0 < side <= _MAX_SIDE for side in (spec.height, spec.width, stride)):
        raise ValueError("a size is out of range")
    return spec


def _names(listed: Any) -> tuple[str, ...]:
    numbered = dict(enumerate(listed)) if isinstance(listed, list) else listed
    by_number = {int(number): _word(name) for number, name in numbered.items()}
    names = tuple(by_number[number] for number in range(len(by_number)))
    if not names or not all(names):
        raise ValueError("a class has no name")
    return names


def _word(value: object) -> str:
    if not isinstance(value, str | int | float):
        raise TypeError("not a single value")
    return str(value)


def _is_true(value: object) -> bool:
    return value is not None and _word(value).lower() == "true"


def _fits(shape: Shape, pattern: Shape) -> bool:
    return len(shape) == len(pattern) and all(
        None in (length, wanted) or length == wanted
        for length, wanted in zip(shape, pattern, strict=True)
    )


def _unreadable(called: str) -> UsageError:
    return UsageError(
        f"The metadata of {called} cannot be read. It needs `names` numbered from 0, `imgsz` as a "
        "height and a width, and `stride`. Export it again."
    )
