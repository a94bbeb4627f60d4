"""What a worker takes over from the driver: its view of storage, and the model."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field

import ray

from pipeline.core.errors import UsageError
from pipeline.distributed.cluster import is_embedded, set_environment
from pipeline.storage import is_remote, stat
from pipeline.storage.cache import cache_folder, cached

_FORWARDED = (
    "AWS_ENDPOINT_URL",
    "AWS_ENDPOINT_URL_S3",
    "AWS_REGION",
    "AWS_DEFAULT_REGION",
    "AWS_ACCESS_KEY_ID",
    "AWS_SECRET_ACCESS_KEY",
    "AWS_SESSION_TOKEN",
    "AWS_MAX_ATTEMPTS",
)


@dataclass(frozen=True)
class DriverEnvironment:
    """What a worker needs in order to reach the same storage as the driver."""

    values: dict[str, str | None] = field(repr=False)

    @classmethod
    def capture(cls) -> "DriverEnvironment":
        values = {
            name: os.environ.get(name) for name in _FORWARDED if is_embedded() or name in os.environ
        }
        if "AWS_ACCESS_KEY_ID" in values:  # a worker's own session token would not fit these keys
            values.setdefault("AWS_SESSION_TOKEN", None)
        if is_embedded():  # the model is not shipped, so workers must look in the driver's cache
            values["LOOKONCE_CACHE"] = str(cache_folder("models").parent)
        return cls(values)

    def adopt(self) -> None:
        set_environment(self.values)


@dataclass(frozen=True)
class ShippedFiles:
    """A model's pinned files on their way to workers. Each node takes them from the driver once."""

    contents: dict[str, ray.ObjectRef]

    @classmethod
    def of(cls, names: Sequence[str]) -> "ShippedFiles":
        if is_embedded():
            return cls({})
        return cls({name: ray.put((cache_folder("models") / name).read_bytes()) for name in names})

    def arrive(self) -> None:
        for name, content in self.contents.items():
            cached("models", name, lambda path, ref=content: path.write_bytes(ray.get(ref)))  # type: ignore[misc]


def require_shared(lease: str, folder: str) -> None:
    """The driver has just written `lease`, so a worker that lacks it has another disk."""
    if not is_remote(lease) and stat(lease) is None:
        raise UsageError(
            f"A worker on {ray.util.get_node_ip_address()} cannot see {folder}, so its results "
            "would be lost. Use s3://, or a folder that every node mounts."
        )
