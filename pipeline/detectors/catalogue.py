"""From what the user gave as `--model` to the model that it names."""

from pipeline.detectors import Model
from pipeline.detectors.yolov1 import YoloV1Model
from pipeline.storage.files import PathLike
from pipeline.yolov1.files import ModelFile, open_model_file

#: A name, a path, what `train` returned, or a model that is already described.
ModelLike = PathLike | ModelFile | Model


def open_model(model: ModelLike) -> Model:
    if isinstance(model, Model):
        return model
    return YoloV1Model(open_model_file(model))
