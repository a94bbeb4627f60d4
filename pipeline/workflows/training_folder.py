"""A training's DEST: what it was begun with, so that only the very same training resumes there."""

from collections.abc import Callable, Mapping
from dataclasses import asdict
from typing import Any

from pipeline import storage
from pipeline.core.errors import UsageError
from pipeline.storage import parquet
from pipeline.storage.documents import read_document, write_document
from pipeline.storage.lease import STATE_FOLDER
from pipeline.storage.registry import MODEL_FILE, TRAINING_FILE
from pipeline.training.dataset import Dataset
from pipeline.training.history import TRAINING_IMAGES, checkpoint_uri
from pipeline.training.settings import TrainSettings

FORMAT_VERSION = 2  # 2 added `chosen`


def has_results(dest: str) -> bool:
    return bool(storage.stat(checkpoint_uri(dest)) or storage.stat(f"{dest}/{MODEL_FILE}"))


def refuse_other_training(dest: str, identity: Mapping[str, Any]) -> None:
    """Never write over another model. `identity` may be only the part that is known so far."""
    if not has_results(dest):
        return
    held = _held(dest)
    if changed := [name for name, value in identity.items() if held.get(name) != value]:
        raise _another_training(dest, ", ".join(changed).replace("_", " "))


def record_training(dest: str, identity: Mapping[str, Any], chosen: TrainSettings) -> None:
    write_document(_uri(dest), FORMAT_VERSION, {**identity, "chosen": asdict(chosen)})


def settings_begun_with(dest: str, version_1: Callable[[], TrainSettings]) -> TrainSettings | None:
    """What was chosen for the training that has a checkpoint here, on whatever device."""
    if not has_results(dest):
        return None
    held = _held(dest)
    return TrainSettings(**held["chosen"]) if "chosen" in held else version_1()


def claim_output(dest: str, name: str, version: str) -> str:
    """DEST/name as an OUTPUT, emptied if an earlier try had other images or another model."""
    output, uri = f"{dest}/{name}", f"{dest}/{STATE_FOLDER}/{name}.json"
    files = [entry.uri for entry in storage.list_files(output)]
    if not storage.stat(uri):
        if files:
            raise UsageError(f"{output} holds files that training did not write. Give a new DEST.")
    elif read_document(uri, 1)["version"] != version:
        if name == "teacher" and has_results(dest):
            raise _another_training(dest, "training images")
        storage.delete(files)
    write_document(uri, 1, {"version": version})
    return output


def list_images(dest: str, training: Dataset, validation: Dataset) -> None:
    records = [*training.records, *validation.records]
    columns = {
        "image": [record.image for record in records],
        "content_hash": [record.hash for record in records],
        "split": ["train"] * len(training) + ["val"] * len(validation),
    }
    parquet.write_table(f"{dest}/images/images.parquet", parquet.build(TRAINING_IMAGES, columns))


def _uri(dest: str) -> str:
    return f"{dest}/{TRAINING_FILE}"


def _held(dest: str) -> dict[str, Any]:
    return read_document(_uri(dest), FORMAT_VERSION) if storage.stat(_uri(dest)) else {}


def _another_training(dest: str, differences: str) -> UsageError:
    return UsageError(
        f"{dest} holds another training (it differs in: {differences}). "
        "Give a new folder, or repeat that training's settings to resume it."
    )
