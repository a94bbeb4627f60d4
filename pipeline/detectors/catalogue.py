"""From what the user gave as `--model` to the model that it names."""

from collections.abc import Sequence

from pipeline.core.errors import UsageError
from pipeline.detectors import Model
from pipeline.detectors.selection import keep_classes
from pipeline.detectors.yolov1 import YoloV1Model
from pipeline.storage.files import PathLike
from pipeline.yolov1.files import DEFAULT_MODEL, ModelFile, open_model_file

#: A name, a path, what `train` returned, or a model that is already described.
ModelLike = PathLike | ModelFile | Model


def open_model(
    model: ModelLike | None = None,
    *,
    find: str | Sequence[str] | None = None,
    classes: str | Sequence[str] | None = None,
    tile: int | None = None,
) -> Model:
    """Describe a model without loading it. None is the default: `voc`, or OWL-ViT with `find`."""
    if find is not None or tile is not None:
        raise UsageError("No model takes --find or --tile.")
    if not isinstance(model, Model):
        model = YoloV1Model(open_model_file(DEFAULT_MODEL if model is None else model))
    return model if classes is None else keep_classes(model, classes)
