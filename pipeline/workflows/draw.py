"""`pipeline.draw`: one picture with its boxes, in the caller's own process."""

from typing import TYPE_CHECKING

from PIL import Image

from pipeline.core.errors import UsageError
from pipeline.report.colours import Palette
from pipeline.report.drawing import paint_detections
from pipeline.storage.parquet import BOX_COLUMNS
from pipeline.workflows.load_detector import ImageLike, as_picture

if TYPE_CHECKING:
    import pandas as pd


def draw(image: ImageLike, boxes: "pd.DataFrame") -> Image.Image:
    """An upright copy of `image` with `boxes` drawn on it. A notebook displays it as it is.

    `image` is whatever `predict` takes. `boxes` is what it returned, or rows of `detections`.
    """
    needed = ("label", "score", *BOX_COLUMNS)
    if missing := [name for name in needed if name not in getattr(boxes, "columns", ())]:
        raise UsageError(
            f"The boxes have no {', '.join(missing)}. Give the DataFrame that `predict` returned."
        )
    if "image" in boxes and (images := boxes["image"].nunique()) > 1:
        raise UsageError(f"The boxes are of {images:,} images. Give the rows of this one alone.")
    boxes = boxes.sort_values("score", ascending=False, kind="stable")
    photo, labels = as_picture(image).decode()[0].copy(), list(map(str, boxes["label"]))
    corners = boxes[list(BOX_COLUMNS)].to_numpy()
    paint_detections(photo, labels, boxes["score"], corners, Palette(labels))
    return photo
