"""Putting any kind of model into a registry's version, and what it is when it comes out."""

import shutil
from dataclasses import dataclass, replace

from pipeline import storage
from pipeline.core.limits import MIB
from pipeline.detectors import Model
from pipeline.detectors.wrapper import ModelWrapper
from pipeline.storage.registry import Version


@dataclass(frozen=True)
class RegisteredModel(ModelWrapper):
    """It keeps the id that it was promoted under, though its files are now called otherwise."""

    version: Version

    @property
    def id(self) -> str:
        return self.version.model

    @property
    def thresholds_uri(self) -> str | None:
        return self.version.thresholds_uri


def store_model(model: Model, version: Version) -> Version:
    """Copy the model's files into the version's folder, and return the version that lists them."""
    portable = model.portable()
    for name, path in portable.files.items():
        with path.open("rb") as source, storage.writing(f"{version.folder}/{name}") as copy:
            shutil.copyfileobj(source, copy, MIB)
    return replace(
        version,
        files=sorted(portable.files),
        name=portable.name,
        find=portable.find,
        classes=portable.classes,
        tile=portable.tile,
    )
