"""Reading and writing by URI: an absolute path, or an `s3://`, `gs://` or `az://` address."""

import os
import re
import threading
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from functools import lru_cache
from typing import IO

from pipeline.core.errors import StorageError, UsageError
from pipeline.storage.local import LocalStore
from pipeline.storage.remote import RemoteStore
from pipeline.storage.store import Entry, Store

PathLike = str | os.PathLike[str]

# A secret key may hold slashes, so a colon before the first one marks keys that run to the `@`.
_KEYS = re.compile(r"(\b[A-Za-z][A-Za-z0-9]*://)(?:[^/\s]*:(?!\d+/)\S*@|[^/\s]*@)")
_SIGNATURE = re.compile(
    r"(\bhttps?://[^?\s]*|\w://[^?\s]*(?=\?\S*(?:signature|sig|token)=))\?\S*", re.IGNORECASE
)
_REMOTE = ("s3://", "gs://", "az://")
_making_client = threading.Lock()


def resolve(path: PathLike) -> str:
    """The one spelling of a place, so that the same image never gets two names."""
    text = os.fspath(path)
    if not text:
        raise UsageError("A path is empty. Check for a variable that is not set.")
    scheme = re.match(r"([A-Za-z][A-Za-z0-9]*)://([^/]*)", text)
    if scheme and (cloud := f"{scheme[1].lower()}://") in _REMOTE:
        if ":" in scheme[2] or without_secrets(text) != text:
            usual = "the AWS variables or a profile" if cloud == "s3://" else "its usual variables"
            raise UsageError(f"Keep keys out of {cloud} paths. Use {usual}.")
        return cloud + text[len(cloud) :].rstrip("/")
    if scheme and scheme[1].lower() in ("http", "https"):
        raise UsageError("A URL is not a path. List URLs in a manifest, and give that as INPUT.")
    if scheme and scheme[1].lower() != "file":
        raise UsageError(
            f"{scheme[1]}:// paths are not supported. Use a local path, s3://, gs:// or az://."
        )
    local = os.path.expanduser(text[len("file://") :] if scheme else text)
    if os.path.isfile(local):  # a linked file keeps its own name, as it does in a listing
        folder, name = os.path.split(local)
        return os.path.join(os.path.realpath(folder), name)
    return os.path.realpath(local)


def real_folder(folder: str) -> str:
    """The folder with every link followed."""
    return folder if is_remote(folder) or not folder else os.path.realpath(folder)


def without_secrets(address: str) -> str:
    """The address less its keys and signature, so that it can be stored or shown."""
    return _SIGNATURE.sub(r"\1", _KEYS.sub(r"\1", address))


def is_remote(uri: str) -> bool:
    return uri.startswith(_REMOTE)


def name_of(uri: str) -> str:
    return uri.rpartition("/")[2]


def parent_of(uri: str) -> str:
    """The folder that holds `uri`. A bucket is its own parent."""
    parent = uri.rpartition("/")[0]
    return uri if f"{parent}/" in _REMOTE else parent


def stat(uri: str) -> Entry | None:
    """The file at `uri`, or None for a folder or for nothing."""
    return _store(uri).stat(uri)


def list_files(
    folder: str, *, recursive: bool = True, skip: str | None = None, keep_going: bool = False
) -> list[Entry]:
    """The files under `folder` but not under `skip`, by name. A missing folder holds none.

    With `keep_going`, a subfolder that cannot be listed is an entry with a `fault`, not an error.
    """
    entries = sorted(_store(folder).list_files(folder, recursive, skip))
    if not keep_going and (fault := next((entry.fault for entry in entries if entry.fault), "")):
        raise StorageError(fault)
    return entries


def read(uri: str, version: str | None = None) -> bytes:
    """The whole file. With `version`, a file that has changed since its listing is refused."""
    return _store(uri).read(uri, version)


def open_seekable(entry: Entry) -> AbstractContextManager[IO[bytes]]:
    """The file for random access. A large object is first copied to the temporary folder."""
    return _store(entry.uri).open_seekable(entry)


def open_in_part(entry: Entry) -> AbstractContextManager[IO[bytes]]:
    """As `open_seekable`, but even of a small object only the parts that are read are fetched."""
    if not is_remote(entry.uri):
        return open_seekable(entry)
    return _remote_store(entry.uri).open_in_part(entry)


def writing(uri: str) -> AbstractContextManager[IO[bytes]]:
    """A file that appears at `uri` whole when the block ends, or not at all."""
    return _store(uri).writing(uri)


def write(uri: str, data: bytes) -> None:
    with writing(uri) as file:
        file.write(data)


def write_many(folder: str, files: Iterable[tuple[str, bytes]]) -> None:
    """Small files by name, into a new folder. A crash may cut one short, unlike with `write`."""
    _store(folder).write_many((f"{folder}/{name}", data) for name, data in files)


def move(source: str, destination: str) -> None:
    """Move a file within one store. What was at `destination` is replaced in one step."""
    _store(source).move(source, destination)


def delete(uris: Sequence[str]) -> None:
    """Remove files of one store. Those that are already gone are no error."""
    if uris:
        _store(uris[0]).delete(uris)


def aws_settings() -> dict[str, str]:
    return _variables("AWS_")


def _variables(*prefixes: str) -> dict[str, str]:
    return {name: os.environ[name] for name in os.environ if name.startswith(prefixes)}


def _store(uri: str) -> Store:
    return _remote_store(uri) if is_remote(uri) else LocalStore()


def _remote_store(uri: str) -> RemoteStore:
    with _making_client:  # or each of a pool's threads would spend a second making its own
        if uri.startswith("s3://"):
            return _s3_store(tuple(aws_settings().items()))
        settings = _variables("AZURE_", "GOOGLE_").items()
        return _cloud_store("/".join(uri.split("/", 3)[:3]), tuple(settings))


@lru_cache(maxsize=16)
def _cloud_store(bucket: str, _settings: tuple[tuple[str, str], ...]) -> RemoteStore:
    from pipeline.storage.clouds import CloudStore

    return CloudStore(bucket)


@lru_cache(maxsize=1)
def _s3_store(_settings: tuple[tuple[str, str], ...]) -> RemoteStore:
    """One client per process, made again when a notebook changes its endpoint or keys."""
    from pipeline.storage.s3 import S3Store

    return S3Store()
