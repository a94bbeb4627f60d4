"""A model registry: immutable versions, and one small file that says which is current.

registry.json                       the versions promoted so far; the last is current
versions/0001/model.safetensors     or whichever files the model has
versions/0001/thresholds.json       if a target precision is set
versions/0001/version.json          written last
"""

from collections.abc import Sequence
from dataclasses import asdict, dataclass

from pipeline.core.errors import UsageError
from pipeline.storage import files
from pipeline.storage.documents import read_document, write_document
from pipeline.storage.lease import STATE_FOLDER

INDEX_FORMAT = 1
VERSION_FORMAT = 2  # 1 held only YOLOv1 models, and lacks the fields from `gain` on
MODEL_FILE = "model.safetensors"
TRAINING_FILE = f"{STATE_FOLDER}/training.json"  # in a DEST, from when its training begins


@dataclass(frozen=True, kw_only=True)
class Version:
    folder: str
    number: int
    model: str
    promoted_at: str
    map: float | None = None  # VOC07, on the images that it was promoted on
    images: int = 0
    target_precision: float | None = None
    #: The change in mAP from the version before, then the ends of its 95% interval.
    gain: Sequence[float] | None = None
    files: Sequence[str] = (MODEL_FILE,)
    name: str | None = None  # in place of files, for a model that is built in
    find: Sequence[str] | None = None
    classes: Sequence[str] | None = None
    tile: int | None = None

    @property
    def model_uri(self) -> str:
        """What to give as `--model`, beside `find`, `classes` and `tile`."""
        if self.name:
            return self.name
        return f"{self.folder}/{self.files[0]}" if len(self.files) == 1 else self.folder

    @property
    def thresholds_uri(self) -> str | None:
        return f"{self.folder}/thresholds.json" if self.target_precision else None


class Registry:
    """Hold `lease.exclusive(uri)` to change it. Reading needs nothing."""

    def __init__(self, uri: str) -> None:
        self.uri = uri
        self._index = f"{uri}/registry.json"

    def current(self) -> Version | None:
        history = self._history()
        return self._version(history[-1]) if history else None

    def versions(self) -> list[Version]:
        found = files.list_files(f"{self.uri}/versions")
        folders = (files.parent_of(e.uri) for e in found if files.name_of(e.uri) == "version.json")
        return [self._version(int(files.name_of(folder))) for folder in folders]

    def next_place(self) -> tuple[int, str]:
        """The next version's number and folder, emptied of what a failed promotion left."""
        number = max((version.number for version in self.versions()), default=0) + 1
        files.delete([entry.uri for entry in files.list_files(self._folder(number))])
        return number, self._folder(number)

    def commit(self, version: Version) -> None:
        """Make current a version whose files are already in its folder."""
        described = asdict(version)
        del described["folder"]  # so that a registry can be moved
        write_document(f"{version.folder}/version.json", VERSION_FORMAT, described)
        self._write_history([*self._history(), version.number])

    def roll_back(self) -> Version:
        history = self._history()
        if len(history) < 2:
            raise UsageError(f"{self.uri} has no earlier version to go back to.")
        self._write_history(history[:-1])
        return self._version(history[-2])

    def _history(self) -> list[int]:
        exists = files.stat(self._index)
        return read_document(self._index, INDEX_FORMAT)["history"] if exists else []

    def _write_history(self, history: list[int]) -> None:
        write_document(self._index, INDEX_FORMAT, {"history": history})

    def _folder(self, number: int) -> str:
        return f"{self.uri}/versions/{number:04}"

    def _version(self, number: int) -> Version:
        folder = self._folder(number)
        return Version(folder=folder, **read_document(f"{folder}/version.json", VERSION_FORMAT))
