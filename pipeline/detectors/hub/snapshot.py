"""A model's files at one revision: finding them, identifying them and pinning them."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from pipeline.core.digest import fingerprint
from pipeline.core.errors import UsageError
from pipeline.core.progress import Progress
from pipeline.detectors.hub.client import File, Repository
from pipeline.storage.cache import cached, file_hash, pin_file, pinned_path

CONFIG, WEIGHTS, _SHARD_INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"
_PROCESSOR, _IMAGE_PROCESSOR = "processor_config.json", "preprocessor_config.json"
_VOCABULARIES = ("tokenizer.json", "merges.txt")
_TOKENIZER = ("tokenizer_config.json", "special_tokens_map.json", "vocab.json", *_VOCABULARIES)


@dataclass(frozen=True, kw_only=True)
class Snapshot:
    folder: Path  # on the driver; a hub model's weights may not be in it yet
    repository: Repository | None  # at a commit
    config: dict[str, Any]
    image_settings: dict[str, Any]  # the image processor's
    files: dict[str, File]

    def __str__(self) -> str:
        return str(self.repository or self.folder)

    @property
    def model_type(self) -> str:
        return str(self.config.get("model_type"))

    @property
    def weights(self) -> dict[str, File]:
        return {name: file for name, file in self.files.items() if name.endswith(".safetensors")}

    @property
    def content(self) -> str:
        """Identifies the network and its input, wherever they came from."""
        hashes = sorted(file.sha256 for file in self.weights.values())
        return fingerprint(hashes, self.config, self.image_settings)

    def pinned(self) -> dict[str, Path]:
        """Where each file is in this machine's cache, once pinned or shipped."""
        return {name: pinned_path(f.sha256, Path(name).suffix) for name, f in self.files.items()}

    def pin(self, progress: Progress) -> list[str]:
        for name, file in self.files.items():
            source = self.folder / name
            if self.repository and not source.exists():
                progress.say(
                    f"Downloading {name} of {self.repository.name} ({file.size / 1e6:,.0f} MB) "
                    "from Hugging Face. Later runs reuse it."
                )
                self.repository.download(name)
            pin_file(source, file.sha256, source.suffix)
        return [path.name for path in self.pinned().values()]


def open_snapshot(model: str | Path) -> Snapshot:
    """A saved folder, or a hub model. The hub is asked only for what its cache here lacks."""
    if isinstance(model, Path):
        return _read_folder(model.absolute(), None)

    asked = Repository.named(model)
    # With no revision named, stay at the one in the cache, so that no push changes a nightly run.
    for held in [] if asked.names_a_branch else asked.cached(CONFIG):
        asked = replace(asked, revision=asked.revision or held.parent.name)
        with suppress(UsageError):
            if held.parent.name == asked.revision:
                return _read_folder(held.parent, asked)
    return _fetch(asked)


def _fetch(asked: Repository) -> Snapshot:
    """Download all but the weights, whose hashes the hub can tell."""
    config = asked.download(CONFIG)
    if config is None:
        raise UsageError(
            f"{asked} has no {CONFIG}, so it is not a transformers model. If it holds an ONNX or "
            "OpenVINO export, download that and give its path."
        )
    folder, repository = config.parent, replace(asked, revision=config.parent.name)
    listed = repository.listing()

    def fetch(name: str) -> File | None:
        if name.endswith(".safetensors") and listed.get(name):
            return listed[name]
        path = repository.download(name) if name in listed else None
        return _local_file(path) if path else None

    return _read(folder, repository, fetch)


def _read_folder(folder: Path, repository: Repository | None) -> Snapshot:
    return _read(folder, repository, lambda name: _local_file(folder / name))


def _read(
    folder: Path, repository: Repository | None, find: Callable[[str], File | None]
) -> Snapshot:
    """`find` gives None for a missing file, and leaves any other JSON file in `folder`."""
    called = f"hf:{repository.name}" if repository else folder
    files: dict[str, File] = {}

    def has(name: str) -> bool:
        if file := find(name):
            files[name] = file
        return file is not None

    def read(name: str) -> dict[str, Any]:
        return _read_json(folder / name) if has(name) else {}

    config = read(CONFIG)
    _require_plain_detector(called, config)
    image_settings = read(_PROCESSOR).get("image_processor") or read(_IMAGE_PROCESSOR)
    if not image_settings:
        raise UsageError(
            f"{called} has no {_IMAGE_PROCESSOR}, which says how to resize images. "
            "Save the image processor there too, with its save_pretrained."
        )
    if not has(WEIGHTS):
        shards = set(read(_SHARD_INDEX).get("weight_map", {}).values())
        if not shards or not all(re.fullmatch(r"[\w.-]+\.safetensors", str(s)) for s in shards):
            raise UsageError(
                f"{called} has no {WEIGHTS}. Weights in .bin files are pickles, which can run "
                "code, so they are never opened. If you trust them, load the model in "
                "transformers, call save_pretrained(FOLDER), and give --model FOLDER."
            )
        if missing := [shard for shard in sorted(shards) if not has(shard)]:
            raise UsageError(f"{called} lacks {missing[0]}, a part of its weights. Copy it again.")
    if "text_config" in config and not {n for n in _TOKENIZER if has(n)} & set(_VOCABULARIES):
        raise UsageError(
            f"{called} has no tokenizer. Save the processor there too, with its save_pretrained."
        )
    return Snapshot(
        folder=folder,
        repository=repository,
        config=config,
        image_settings=image_settings,
        files=files,
    )


def _require_plain_detector(called: object, config: dict[str, Any]) -> None:
    architecture = ", ".join(config.get("architectures") or [str(config.get("model_type"))])
    if "ObjectDetection" not in architecture:
        raise UsageError(
            f"{called} is not an object detector: its architecture is {architecture}. "
            "Give a model for object detection, such as hf:facebook/detr-resnet-50."
        )
    if config.get("quantization_config"):
        raise UsageError(f"{called} was saved quantised. Give the model with float weights.")


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return {**json.loads(path.read_bytes())}
    except (ValueError, TypeError, RecursionError) as error:
        raise UsageError(f"{path} is not a JSON object ({error}). Save it again.") from error


def _local_file(path: Path) -> File | None:
    """Its hash is remembered until it changes, so that a rerun need not read the weights."""
    if not path.is_file():
        return None
    if path.suffix == ".safetensors":
        try:
            safe_open(path, "numpy")
        except SafetensorError as error:
            raise UsageError(
                f"{path} is cut short, or only points to the weights. Copy it again, "
                "or run `git lfs pull`."
            ) from error
    status = path.stat()
    state = fingerprint(str(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    sha256 = cached("hashes", state, lambda memo: memo.write_text(file_hash(path))).read_text()
    return File(sha256, status.st_size)
