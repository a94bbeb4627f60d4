"""This machine's cache of things that can be made again: models, engines and features."""

import hashlib
import os
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path

from filelock import FileLock

from pipeline.core.digest import fingerprint
from pipeline.core.errors import StorageError, UsageError
from pipeline.core.limits import MIB
from pipeline.storage import files
from pipeline.storage.store import Entry


def cache_folder(kind: str) -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "lookonce"
    return Path(os.environ.get("LOOKONCE_CACHE") or default).absolute() / kind


def hub_cache() -> Path | None:
    """Where to download from the hub, or None for wherever its client would.

    Under LOOKONCE_CACHE if that is set, unless Hugging Face's own variables say otherwise.
    """
    chosen = os.environ.get("HF_HOME") or os.environ.get("HF_HUB_CACHE")
    ours = os.environ.get("LOOKONCE_CACHE") and not chosen
    return cache_folder("huggingface") / "hub" if ours else None


def cached(kind: str, name: str, make: Callable[[Path], object]) -> Path:
    """The cached file, made by `make` once per machine however many processes ask at once."""
    path = cache_folder(kind) / name
    if path.exists():
        return path
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{path}.lock"):
            if not path.exists():
                partial = path.with_name(f"partial-{name}")
                make(partial)
                partial.replace(path)
    except OSError as error:
        raise StorageError(
            f"Cannot write {path}: {error.strerror or error}. "
            "Set LOOKONCE_CACHE to a writable folder with free space."
        ) from error
    return path


def downloaded(entries: Sequence[Entry]) -> Path:
    """A local copy of these files of one remote folder, in a folder of the same name."""
    name = files.name_of(files.parent_of(entries[0].uri))

    def download(folder: Path) -> None:
        (folder / name).mkdir(parents=True, exist_ok=True)
        for entry in entries:
            destination = folder / name / files.name_of(entry.uri)
            with files.open_seekable(entry) as source, destination.open("wb") as copy:
                shutil.copyfileobj(source, copy, MIB)

    return cached("downloads", fingerprint([(e.uri, e.version) for e in entries]), download) / name


def file_hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def pinned_path(sha256: str, suffix: str) -> Path:
    """Where `pin_file` puts a file, on this machine or on a worker that it was shipped to."""
    return cache_folder("models") / f"{sha256[:24]}{suffix}"


def pin_file(source: Path, sha256: str, suffix: str) -> Path:
    """A copy of `source` in the `models` folder, so that a run never sees the file replaced."""

    def copy(destination: Path) -> None:
        shutil.copyfile(source, destination)
        if file_hash(destination) != sha256:
            raise UsageError(f"{source} changed while it was being read. Run again.")

    return cached("models", pinned_path(sha256, suffix).name, copy)
