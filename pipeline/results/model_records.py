"""What an OUTPUT remembers of each model, since the model's own files may later be gone."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from pipeline import storage
from pipeline.storage.documents import read_document, write_document
from pipeline.storage.lease import STATE_FOLDER

FORMAT_VERSION = 1


class ModelRecord(NamedTuple):
    classes: list[str]
    trained_on: list[str]  # content hashes


def record_model(output: str, id: str, classes: Sequence[str], trained_on: Iterable[str]) -> None:
    if not storage.stat(_uri(output, id)):
        record = ModelRecord(list(classes), sorted(trained_on))
        write_document(_uri(output, id), FORMAT_VERSION, record._asdict())


def read_model_record(output: str, id: str) -> ModelRecord:
    return ModelRecord(**read_document(_uri(output, id), FORMAT_VERSION))


def _uri(output: str, id: str) -> str:
    return f"{output}/{STATE_FOLDER}/models/{id}.json"
