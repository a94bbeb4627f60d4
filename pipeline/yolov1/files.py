"""The model file: safetensors with a description in its header. Reading one needs no torch."""

import hashlib
import json
import re
import shutil
from collections.abc import Collection
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy

from pipeline import storage
from pipeline.core.boxes import Array
from pipeline.core.digest import fingerprint
from pipeline.core.errors import UsageError
from pipeline.core.limits import MIB
from pipeline.storage.cache import cache_folder, cached
from pipeline.storage.documents import check_version
from pipeline.storage.files import PathLike
from pipeline.storage.registry import MODEL_FILE, TRAINING_FILE, Registry
from pipeline.yolov1 import trunk
from pipeline.yolov1.spec import ModelCard, ModelSpec

FORMAT_VERSION = 2  # 2 added the pyramid head, and a student's entries on the card
TRAINED_ON = "trained_on"  # a tensor of content hashes, so that they travel with the weights
BUNDLED = Path(__file__).parent / "bundled"
DEFAULT_MODEL = "voc"


@dataclass(frozen=True)
class ModelFile:
    """A verified model on this machine."""

    path: Path
    spec: ModelSpec
    card: ModelCard
    content: str  # a hash of the weights and the spec
    needs_trunk: bool
    thresholds_uri: str | None = None  # set for a registry's current model, if it has any

    @property
    def id(self) -> str:
        return f"{self.card.name}-{self.content[:12]}"

    def trained_on(self) -> frozenset[str]:
        """The content hash of every image that the model learnt from."""
        with safetensors.safe_open(self.path, "numpy") as file:
            return frozenset(row.tobytes().hex() for row in file.get_tensor(TRAINED_ON))

    def pin(self) -> list[str]:
        """Copy the file into the cache, fetch its trunk, and return their names there."""

        def copy(destination: Path) -> None:
            shutil.copyfile(self.path, destination)
            if read_model_file(destination, str(self.path)).content != self.content:
                raise UsageError(f"{self.path} changed while it was being read. Run again.")

        paths = [cached("models", self.in_cache().path.name, copy)]
        return [path.name for path in paths + ([trunk.fetch_trunk()] if self.needs_trunk else [])]

    def in_cache(self) -> "ModelFile":
        """The pinned copy on this machine."""
        return replace(self, path=cache_folder("models") / f"{self.content}.safetensors")


def bundled_names() -> list[str]:
    return sorted(path.stem for path in BUNDLED.glob("*.safetensors"))


def open_model_file(model: PathLike | ModelFile) -> ModelFile:
    """A bundled name, a model file, a training DEST, or a registry's current model."""
    if isinstance(model, ModelFile):
        return model
    if model in bundled_names():
        return read_model_file(BUNDLED / f"{model}.safetensors")
    uri = storage.resolve(model)
    entry = storage.stat(uri) or storage.stat(f"{uri}/{MODEL_FILE}")
    if entry is None and (current := Registry(uri).current()):
        return replace(open_model_file(current.model_uri), thresholds_uri=current.thresholds_uri)
    if entry is None:
        refuse_unfinished_training(uri)
        raise UsageError(
            f"There is no model at {model}. Give a model file, a finished training folder, "
            f"a registry, or one of: {', '.join(bundled_names())}."
        )
    if not storage.is_remote(uri):
        return read_model_file(Path(entry.uri))

    def download(destination: Path) -> None:
        with storage.open_seekable(entry) as source, destination.open("wb") as copy:
            shutil.copyfileobj(source, copy, MIB)

    name = f"download-{fingerprint(entry.uri, entry.version)}.safetensors"
    return read_model_file(cached("models", name, download), entry.uri)


def refuse_unfinished_training(uri: str) -> None:
    """For a folder that holds no model."""
    if storage.stat(f"{uri}/{TRAINING_FILE}"):
        raise UsageError(
            f"The training in {uri} has not finished. Wait for it, or if it has stopped, "
            "run its `lookonce train` command again to resume."
        )


def read_model_file(path: Path, called: str | None = None) -> ModelFile:
    called = called or str(path)
    try:
        with safetensors.safe_open(path, "numpy") as file:
            header = json.loads((file.metadata() or {})["lookonce"])
            check_version(called, header["format_version"], FORMAT_VERSION)
            spec = ModelSpec(**header["spec"] | {"classes": tuple(header["spec"]["classes"])})
            card = ModelCard(**header["card"])
        content = _content_hash(header, _tensor_hashes(path))
    except (safetensors.SafetensorError, OSError, KeyError, TypeError, ValueError) as error:
        raise UsageError(
            f"{called} is not a lookonce model file, or is cut short. "
            "Make one with `lookonce train`, or from Darknet weights with `lookonce models import`."
        ) from error
    if content != header.get("content"):
        raise UsageError(f"{called} does not match its own checksum. Copy it again.")
    return ModelFile(path, spec, card, content, needs_trunk=header["trunk"] is not None)


def write_model_file(
    uri: str,
    weights: dict[str, Array],
    spec: ModelSpec,
    card: ModelCard,
    trained_on: Collection[str] = (),
    needs_trunk: bool = False,
) -> None:
    if not all(np.isfinite(values).all() for values in weights.values()):
        raise UsageError(f"Some weights are not finite numbers, so {uri} was not written.")
    images = np.frombuffer(bytes.fromhex("".join(sorted(trained_on))), np.uint8).reshape(-1, 8)
    tensors = weights | {TRAINED_ON: images}
    header = {
        "format_version": FORMAT_VERSION,
        "spec": asdict(spec),
        "card": asdict(replace(card, name=safe_name(card.name))),
        "trunk": {"repository": trunk.REPOSITORY, "sha256": trunk.SHA256} if needs_trunk else None,
    }
    flat = {name: np.ascontiguousarray(values).ravel().data for name, values in tensors.items()}
    hashes = {name: hashlib.sha256(data).hexdigest() for name, data in flat.items()}
    header["content"] = _content_hash(header, hashes)
    storage.write(uri, safetensors.numpy.save(tensors, {"lookonce": json.dumps(header)}))


def safe_name(name: str) -> str:
    """A model's name ends up in paths."""
    return re.sub(r"[^A-Za-z0-9._-]+", "-", name).strip("-._")[:60] or "model"


def _tensor_hashes(path: Path) -> dict[str, str]:
    """Read in pieces: safetensors would hold the paper's largest layer twice, at 800 MB each."""
    hashes = {}
    with path.open("rb") as file:
        index = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        del index["__metadata__"]
        for (start, end), name in sorted((own["data_offsets"], n) for n, own in index.items()):
            digest = hashlib.sha256()
            for place in range(start, end, MIB):
                digest.update(file.read(min(MIB, end - place)))
            hashes[name] = digest.hexdigest()
    return hashes


def _content_hash(header: dict, tensor_hashes: dict[str, str]) -> str:
    return fingerprint(header["spec"], header["trunk"], sorted(tensor_hashes.items()))
