"""Joining a Ray cluster, or starting a private one that calls nobody."""

import logging
import os
import secrets
import site
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import ray

from pipeline.core.errors import LookonceError, UsageError
from pipeline.core.limits import MIB
from pipeline.model.files import ModelFile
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
_embedded = False


@contextmanager
def connected(verbose: bool = False) -> Iterator[None]:
    """Use the caller's Ray, or else the cluster at RAY_ADDRESS, or else an embedded one."""
    global _embedded
    if ray.is_initialized():
        yield
        return
    options: dict[str, Any] = {
        "log_to_driver": verbose,
        "logging_level": logging.INFO if verbose else logging.ERROR,
    }
    with tempfile.TemporaryDirectory(prefix="lookonce-") as private_home:
        try:
            if address := os.environ.get("RAY_ADDRESS"):
                _join(address, options)
            else:
                with _environment(**embedded_environment(Path(private_home))):
                    ray.init("local", **options, **embedded_options())
                _embedded = True
            yield
        finally:
            _embedded = False
            ray.shutdown()


def is_embedded() -> bool:
    return _embedded


def embedded_options() -> dict[str, Any]:
    # Only slices of large shards pass through the object store. A small one keeps memory flat.
    store = min(max(256, 32 * (os.cpu_count() or 1)), 4096) * MIB
    return {"include_dashboard": False, "object_store_memory": store}


def embedded_environment(private_home: Path) -> dict[str, str]:
    """A starting head probes cloud metadata addresses unless its home holds a launcher's file."""
    (private_home / "ray_bootstrap_config.yaml").write_text("{}\n")
    # Kept for the life of the process, because Ray remembers the first token that it reads.
    os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
    return {
        "HOME": str(private_home),
        "PYTHONUSERBASE": site.getuserbase(),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
    }


def _join(address: str, options: dict[str, Any]) -> None:
    if address.startswith(("http", "ray://")):
        raise UsageError(
            "RAY_ADDRESS names a cluster's dashboard or client port. "
            "Submit this with `ray job submit`, or unset it to run on this machine."
        )
    try:
        ray.init(address, **options)
    except (ConnectionError, ray.exceptions.RayError) as error:
        raise LookonceError(
            f"Cannot join the Ray cluster at {address}. Check RAY_ADDRESS and the cluster's token, "
            "or unset RAY_ADDRESS to run on this machine."
        ) from error


@contextmanager
def _environment(**values: str) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        _set_environment(before)


def _set_environment(values: dict[str, str | None]) -> None:
    for name, value in values.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


@dataclass(frozen=True)
class DriverEnvironment:
    """What a worker needs in order to reach the same storage as the driver."""

    values: dict[str, str | None] = field(repr=False)

    @classmethod
    def capture(cls) -> "DriverEnvironment":
        values = {
            name: os.environ.get(name) for name in _FORWARDED if _embedded or name in os.environ
        }
        if "AWS_ACCESS_KEY_ID" in values:  # a worker's own session token would not fit these keys
            values.setdefault("AWS_SESSION_TOKEN", None)
        if _embedded:  # workers inherited the private home
            values |= {name: os.environ.get(name) for name in ("HOME", "LOOKONCE_CACHE")}
        return cls(values)

    def adopt(self) -> None:
        _set_environment(self.values)


@dataclass(frozen=True)
class ShippedModel:
    """A pinned model on its way to workers. Each node takes it from the driver once."""

    model: ModelFile
    contents: dict[str, ray.ObjectRef]

    @classmethod
    def of(cls, model: ModelFile) -> "ShippedModel":
        paths = [] if _embedded else filter(None, (model.path, model.trunk_path))
        return cls(model, {path.name: ray.put(path.read_bytes()) for path in paths})

    def arrive(self) -> ModelFile:
        for name, content in self.contents.items():
            cached("models", name, lambda path, ref=content: path.write_bytes(ray.get(ref)))  # type: ignore[misc]
        here, trunk = cache_folder("models"), self.model.trunk_path
        return replace(
            self.model, path=here / self.model.path.name, trunk_path=trunk and here / trunk.name
        )


def require_shared(lease: str, folder: str) -> None:
    """The driver has just written `lease`, so a worker that lacks it has another disk."""
    if not is_remote(lease) and stat(lease) is None:
        raise UsageError(
            f"A worker on {ray.util.get_node_ip_address()} cannot see {folder}, so its results "
            "would be lost. Use s3://, or a folder that every node mounts."
        )
