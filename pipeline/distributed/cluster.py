"""Joining a Ray cluster, or starting a private one that calls nobody."""

import logging
import math
import os
import secrets
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import ray

from pipeline.core.errors import LookonceError, UsageError
from pipeline.core.limits import MIB
from pipeline.distributed import internals
from pipeline.distributed.leftovers import ending_workers, session_folder

_CALLING_NOBODY = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # listen on loopback only, on Linux too
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
}
# Only a dashboard would read these, and keeping them takes a share of a small machine.
_UNWATCHED = {"RAY_enable_metrics_collection": "0", "RAY_task_events_report_interval_ms": "0"}
_SMALLEST_STORE = 75 * MIB  # Ray's own limit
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
    cores, store_bytes = _our_share()
    with internals.on_loopback(), session_folder() as folder:
        try:
            _embedded = True
            with (
                internals.starting_quietly(log_monitor=options["log_to_driver"]),
                _environment(**_CALLING_NOBODY, **_UNWATCHED, RAY_TMPDIR=folder),
            ):
                _start(num_cpus=cores, object_store_memory=store_bytes, **options)
            yield
        finally:
            _embedded = False
            with ending_workers(folder):
                ray.shutdown()


def _start(**options: Any) -> None:
    try:
        ray.init("local", include_dashboard=False, **options)
    except Exception as error:  # a node that is slow to start raises this very class
        cause = str(error).strip().partition("\n")[0].partition(". ")[0]
        raise LookonceError(
            f"Ray could not start on this machine ({cause}). Check that it has a free core and "
            "2 GiB of memory, and run again, with --verbose for Ray's own logs."
        ) from error


def _our_share() -> tuple[int, int]:
    """Cores, and bytes for the object store, within a container's limits and CPU affinity."""
    quota, memory = internals.container_limits()
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else quota
    cores = math.ceil(min(quota, allowed))
    # Only slices of compressed shards pass through the store. A small one keeps memory flat.
    store = min(max(256, 32 * cores) * MIB, 4096 * MIB, memory // 4)
    if store < _SMALLEST_STORE:
        raise LookonceError(
            f"Only {memory // MIB} MiB of memory is free. Give this machine or container 2 GiB."
        )
    return cores, store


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
