"""This machine's cache of things that can be made again: models, engines and features."""

import os
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock

from pipeline.core.errors import StorageError


def cache_folder(kind: str) -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "lookonce"
    return Path(os.environ.get("LOOKONCE_CACHE") or default).absolute() / kind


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
