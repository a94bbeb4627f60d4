"""What a worker takes over from the driver: its view of storage, and the model."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import ray

from pipeline.core.errors import StorageError, UsageError
from pipeline.core.limits import MIB
from pipeline.distributed.cluster import is_embedded, set_environment
from pipeline.storage import is_remote, stat
from pipeline.storage.cache import cache_folder, cached

_SETTINGS = (
    "AWS_ENDPOINT_URL",
    "AWS_ENDPOINT_URL_S3",
    "AWS_REGION",
    "AWS_DEFAULT_REGION",
    "AWS_MAX_ATTEMPTS",
    "AWS_REQUEST_PAYER",
)
_KEYS = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
_OTHER_CLOUDS = ("AZURE_", "GOOGLE_")
_DRIVERS_FILES = (
    "GOOGLE_APPLICATION_CREDENTIALS",
    "GOOGLE_SERVICE_ACCOUNT",
    "GOOGLE_SERVICE_ACCOUNT_PATH",
    "AZURE_FEDERATED_TOKEN_FILE",
)
_CHUNK_BYTES = 32 * MIB  # so that weights larger than a node's object store still pass through it


@dataclass(frozen=True)
class DriverEnvironment:
    """What a worker needs in order to reach the same storage as the driver.

    The values travel through the object store, because Ray records the arguments of actors.
    """

    values: ray.ObjectRef
    keys_expire: bool = False
    same_machine: bool = False

    @classmethod
    def capture(cls) -> "DriverEnvironment":
        if is_embedded():  # the model is not shipped, so workers must look in the driver's cache
            values = {
                name: os.environ.get(name) for name in (*_SETTINGS, *_KEYS, *_of_other_clouds())
            }
            values["LOOKONCE_CACHE"] = str(cache_folder("models").parent)
            return cls(ray.put(values), same_machine=True)
        names = {*_SETTINGS, *_of_other_clouds()}.difference(_DRIVERS_FILES)
        values = {name: os.environ[name] for name in names if name in os.environ}
        if "AWS_ACCESS_KEY_ID" in os.environ:  # a worker's own token would not fit these keys
            values |= {name: os.environ.get(name) for name in _KEYS}
        return cls(ray.put(values), keys_expire=bool(values.get("AWS_SESSION_TOKEN")))

    def adopt(self) -> None:
        """Temporary keys are the last resort: a worker's own role is renewed, and they are not."""
        values = ray.get(self.values)
        if self.keys_expire and _has_own_credentials():
            values = {name: value for name, value in values.items() if name not in _KEYS}
        if self.same_machine:  # Ray may have started before the driver's settings changed
            values = dict.fromkeys(_of_other_clouds()) | values
        set_environment(values)


def _of_other_clouds() -> list[str]:
    return [name for name in os.environ if name.startswith(_OTHER_CLOUDS)]


@cache
def _has_own_credentials() -> bool:
    from pipeline.storage.s3 import has_credentials

    try:
        return has_credentials()
    except StorageError:
        return False


@dataclass(frozen=True)
class ShippedFiles:
    """A model's pinned files on their way to workers. Each node takes them from the driver once."""

    chunks: dict[str, list[ray.ObjectRef]]

    @classmethod
    def of(cls, names: Sequence[str]) -> "ShippedFiles":
        return cls({} if is_embedded() else {name: _put_chunks(name) for name in names})

    def arrive(self) -> None:
        for name, chunks in self.chunks.items():
            cached("models", name, partial(_write_chunks, chunks))


def _put_chunks(name: str) -> list[ray.ObjectRef]:
    with (cache_folder("models") / name).open("rb") as file:
        return [ray.put(chunk) for chunk in iter(partial(file.read, _CHUNK_BYTES), b"")]


def _write_chunks(chunks: list[ray.ObjectRef], path: Path) -> None:
    with path.open("wb") as file:
        file.writelines(map(ray.get, chunks))


def require_shared(lease: str, folder: str) -> None:
    """The driver has just written `lease`, so a worker that lacks it has another disk."""
    if not is_remote(lease) and stat(lease) is None:
        raise UsageError(
            f"A worker on {ray.util.get_node_ip_address()} cannot see {folder}, so its results "
            "would be lost. Use s3://, or a folder that every node mounts."
        )
