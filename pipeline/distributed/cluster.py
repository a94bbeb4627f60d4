"""Joining a Ray cluster, or starting a private one that calls nobody."""

import logging
import os
import secrets
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any
from unittest import mock

import ray
from ray._private import ray_constants
from ray._private.node import Node

from pipeline.core.errors import LookonceError, UsageError
from pipeline.core.limits import MIB

_CALLING_NOBODY = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # listen on loopback only, on Linux too
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
}
# Only a dashboard would read these, and keeping them takes a share of a small machine.
_UNWATCHED = {"RAY_enable_metrics_collection": "0", "RAY_task_events_report_interval_ms": "0"}
_embedded = False


@contextmanager
def connected(verbose: bool = False) -> Iterator[None]:
    """Use the caller's Ray, or else the cluster at RAY_ADDRESS, or else an embedded one."""
    if ray.is_initialized():
        yield
        return
    options = {
        "log_to_driver": verbose,
        "logging_level": logging.INFO if verbose else logging.ERROR,
    }
    on_terminate = signal.getsignal(signal.SIGTERM)
    with ExitStack() as running:
        with nullcontext() if verbose else _core_silenced():
            address = os.environ.get("RAY_ADDRESS")
            running.enter_context(_joined(address, options) if address else _private_ray(options))
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, on_terminate)  # Ray has put in a handler of its own
        yield


def is_embedded() -> bool:
    return _embedded


@contextmanager
def _private_ray(options: dict[str, Any]) -> Iterator[None]:
    global _embedded
    # Ray would otherwise write a token into the user's home. It remembers the first that it reads.
    if "RAY_AUTH_TOKEN_PATH" not in os.environ and not (Path.home() / ".ray/auth_token").is_file():
        os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
    # Only slices of large shards pass through the object store. A small one keeps memory flat.
    store = min(max(256, 32 * (os.cpu_count() or 1)), 4096) * MIB
    # `ray.init` has no switch for these processes. The first probes cloud metadata addresses, even
    # with no dashboard and no usage reports. The others would only slow the start.
    unwanted = ["start_api_server", "start_monitor"]
    unwanted += [] if options["log_to_driver"] else ["start_log_monitor"]

    with mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False):
        try:
            _embedded = True
            with (
                mock.patch.multiple(Node, **dict.fromkeys(unwanted, mock.DEFAULT)),
                _environment(**_CALLING_NOBODY, **_UNWATCHED),
            ):
                ray.init("local", include_dashboard=False, object_store_memory=store, **options)
            yield
        finally:
            _embedded = False
            ray.shutdown()


@contextmanager
def _joined(address: str, options: dict[str, Any]) -> Iterator[None]:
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
    try:
        yield
    finally:
        ray.shutdown()


@contextmanager
def _core_silenced() -> Iterator[None]:
    """Ray's core prints a harmless error for every actor pool, and a line when told not to."""
    terminal = os.dup(2)
    try:
        with open(os.devnull, "w") as nowhere, _environment(RAY_BACKEND_LOG_LEVEL="fatal"):
            os.dup2(nowhere.fileno(), 2)
            yield
    finally:
        os.dup2(terminal, 2)
        os.close(terminal)


@contextmanager
def _environment(**values: str) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        set_environment(before)


def set_environment(values: dict[str, str | None]) -> None:
    for name, value in values.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
