"""Label Studio's JSON export. Only what a person submitted counts; predictions never do."""

import math
import re
from typing import Any
from urllib.parse import parse_qs, unquote, urlsplit

from pipeline.annotations.parsing import MODEL_LABELLED, number, parsing
from pipeline.core.records import TrueObject, Truth


def is_label_studio(content: Any) -> bool:
    first = content[0] if isinstance(content, list) and content else None
    return isinstance(first, dict) and isinstance(first.get("data"), dict)


def parse_label_studio(tasks: list[dict[str, Any]], where: str) -> dict[str, Truth]:
    """Labels by image path. A skipped or untouched task leaves its image unlabelled."""
    with parsing(where, "Label Studio's JSON export"):
        # Our export as it left has no `annotations` at all. Once through Label Studio, it has.
        if all("annotations" not in task and MODEL_LABELLED in str(task) for task in tasks):
            return {_path(t): _truth(t["predictions"][0], model_labelled=True) for t in tasks}
        truths = {}
        for task in tasks:
            submitted = [a for a in task.get("annotations", []) if not a.get("was_cancelled")]
            if submitted:
                submitted.sort(
                    key=lambda a: (bool(a.get("ground_truth")), a.get("updated_at") or "")
                )
                truths[_path(task)] = _truth(submitted[-1], model_labelled=False)
        return truths


def _path(task: dict[str, Any]) -> str:
    address = task["data"].get("image") or next(iter(task["data"].values()))
    if address.startswith("s3://"):
        return address
    url = urlsplit(address)
    if url.path.startswith("/data/upload/"):  # uploads get eight random characters in front
        return re.sub(r"^[0-9a-f]{8}-", "", unquote(url.path.rpartition("/")[2]))
    return parse_qs(url.query).get("d", [unquote(url.path)])[0]


def _truth(annotation: dict[str, Any], model_labelled: bool) -> Truth:
    objects = [
        TrueObject(label, _corners(region))
        for region in annotation["result"]
        for label in region.get("value", {}).get("rectanglelabels", [])
    ]
    return Truth(tuple(objects), normalised=True, model_labelled=model_labelled)


def _corners(region: dict[str, Any]) -> list[float]:
    """The upright box around a rectangle, which may be turned about its top left corner."""
    value = region["value"]
    x, y, width, height = (number(value[key]) / 100 for key in ("x", "y", "width", "height"))
    angle = math.radians(number(value.get("rotation") or 0))
    aspect = region["original_width"] / region["original_height"] if angle else 1
    cos, sin = math.cos(angle), math.sin(angle)
    steps = [(across, down) for across in (0, width) for down in (0, height)]
    xs = [x + across * cos - down * sin / aspect for across, down in steps]
    ys = [y + across * sin * aspect + down * cos for across, down in steps]
    return [min(xs), min(ys), max(xs), max(ys)]
