"""From what the user gave as `--model` to the model that it names."""

import os
from collections.abc import Sequence
from pathlib import Path

from pipeline import storage
from pipeline.core.errors import UsageError
from pipeline.detectors import Model, coco, exported, hub
from pipeline.detectors.registered import RegisteredModel
from pipeline.detectors.selection import keep_classes
from pipeline.detectors.tiling import with_tiles
from pipeline.detectors.wrapper import innermost
from pipeline.detectors.yolov1 import YoloV1Model
from pipeline.storage.cache import downloaded
from pipeline.storage.files import PathLike
from pipeline.storage.registry import MODEL_FILE, Registry, Version
from pipeline.yolov1.files import (
    DEFAULT_MODEL,
    ModelFile,
    bundled_names,
    open_model_file,
    read_model_file,
    refuse_unfinished_training,
)

#: A name, a path, what `train` returned, or a model that is already described.
ModelLike = PathLike | ModelFile | Model
#: Names separated by commas, or a list of them.
Names = str | Sequence[str]

#: One of these marks a folder that transformers or Ultralytics wrote.
_DESCRIPTIONS = ("config.json", "metadata.yaml")
_FOLDER_SUFFIXES = (".json", ".safetensors", ".txt", ".xml", ".bin", ".yaml")


def open_model(
    model: ModelLike | None = None,
    *,
    find: Names | None = None,
    classes: Names | None = None,
    tile: int | None = None,
) -> Model:
    """Describe a model without loading it. None is the default: `voc`, or OWL-ViT with `find`."""
    if model is None:
        model = DEFAULT_MODEL if find is None else hub.DEFAULT_FINDER
    if isinstance(model, str | os.PathLike):
        model = _named(os.fspath(model), find)
    elif find is not None:
        raise hub.cannot_find(model.id)
    elif isinstance(model, ModelFile):
        model = _yolov1(model)
    if tile is not None:
        model = with_tiles(model, tile)
    return model if classes is None else keep_classes(model, classes)


def open_yolov1(model: ModelLike, needed_by: str, remedy: str) -> ModelFile:
    """The file of a model that must be a YOLOv1. Any other kind is refused, with `remedy`."""
    opened = open_model(model)
    if not isinstance(network := innermost(opened), YoloV1Model):
        raise UsageError(f"{needed_by} takes a YOLOv1, and {opened.id} is not one. {remedy}")
    return network.file


def open_version(version: Version) -> Model:
    model = open_model(
        version.model_uri, find=version.find, classes=version.classes, tile=version.tile or 0
    )
    return RegisteredModel(model, version)


def built_in_names() -> list[str]:
    return [*bundled_names(), coco.NAME]


def _named(name: str, find: Names | None) -> Model:
    if hub.is_hub_name(name):
        return hub.open_hub_model(name, find)
    exported.refuse_unexported(name)
    path = None if name in built_in_names() else _on_this_machine(storage.resolve(name))
    if path and hub.recognises(path):
        return hub.open_hub_model(path, find)
    model = _with_fixed_classes(name, path)
    if find is not None:
        raise hub.cannot_find(name)
    return model


def _with_fixed_classes(name: str, path: Path | None) -> Model:
    if name == coco.NAME:
        return coco.CocoModel()
    if name in bundled_names():
        return _yolov1(open_model_file(name))
    if path and exported.recognises(path):
        return exported.open_export(path, name)
    if path:
        return _yolov1(read_model_file(path, name))
    if current := Registry(storage.resolve(name)).current():
        return open_version(current)
    refuse_unfinished_training(storage.resolve(name))
    raise UsageError(
        f"There is no model at {name}. Give one of {', '.join(built_in_names())}, "
        "hf:OWNER/NAME, a model file or folder, a finished training folder, or a registry."
    )


def _yolov1(file: ModelFile) -> Model:
    """One that learnt from tiles runs on tiles."""
    return with_tiles(YoloV1Model(file), file.card.tile or 0)


def _on_this_machine(uri: str) -> Path | None:
    """The model's file or folder, downloaded first if need be. None if there is no model there."""
    remote = storage.is_remote(uri)
    if uri.endswith(".xml") and remote:  # an OpenVINO graph's weights and classes lie beside it
        folder = _on_this_machine(storage.parent_of(uri))
        return folder and folder / storage.name_of(uri)
    if not (entry := storage.stat(uri)):
        if any(storage.stat(f"{uri}/{name}") for name in _DESCRIPTIONS):
            listed = storage.list_files(uri, recursive=False)
            files = [file for file in listed if file.uri.endswith(_FOLDER_SUFFIXES)]
            return downloaded(files) if remote else Path(uri)
        entry = storage.stat(f"{uri}/{MODEL_FILE}")
    if entry is None:
        # An export that lacks its description gets a message of its own.
        return Path(uri) if not remote and exported.recognises(Path(uri)) else None
    return downloaded([entry]) / storage.name_of(entry.uri) if remote else Path(entry.uri)
