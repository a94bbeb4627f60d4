"""One writer at a time in a folder, without conditional writes, which some stores ignore.

A run writes its own lease and then lists them all. Of two runs that do so at once, at least one
sees the other and steps back. A holder keeps rewriting its lease, so a stale one marks a dead run.
"""

import os
import random
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from pipeline.core.digest import fingerprint
from pipeline.core.errors import StorageError
from pipeline.core.progress import Progress
from pipeline.storage import files

RENEW_SECONDS = 5.0
EXPIRY_SECONDS = 45.0
STATE_FOLDER = "_lookonce"


@contextmanager
def exclusive(folder: str, progress: Progress) -> Iterator[str]:
    """Wait until no live run holds `folder`, then hold it. Yields the lease's URI."""
    name = f"{_machine()}-{os.getpid()}-{uuid.uuid4().hex[:8]}"
    lease = f"{folder}/{STATE_FOLDER}/leases/{name}"
    released = threading.Event()
    renewal = threading.Thread(target=_renew, args=(lease, released), daemon=True)
    try:
        if not _acquire(lease):
            progress.say(f"Another run is writing to {folder}. Waiting for it to end.")
            while not _acquire(lease):
                time.sleep(random.uniform(0.2, 2))
        renewal.start()
        yield lease
    finally:
        released.set()
        if renewal.is_alive():
            renewal.join()
        with suppress(StorageError):  # it expires by itself
            files.delete([lease])


def check_held(lease: str) -> None:
    """Call before writing, so that a run that was taken for dead stops instead of interfering."""
    if files.stat(lease) is None:
        raise StorageError(
            f"This run no longer holds {lease.partition('/' + STATE_FOLDER)[0]}: it stalled, "
            "and another run took over. Run again to finish whatever that one leaves."
        )


def _acquire(lease: str) -> bool:
    files.write(lease, b"")
    leases = files.list_files(files.parent_of(lease))
    now = max(entry.modified for entry in leases)  # the store's clock, so skew cannot matter
    others = [e for e in leases if e.uri != lease and not files.name_of(e.uri).startswith(".")]
    if any(now - e.modified < EXPIRY_SECONDS and not _known_dead(e.uri) for e in others):
        files.delete([lease])
        return False
    files.delete([entry.uri for entry in others])
    return True


def _renew(lease: str, released: threading.Event) -> None:
    while not released.wait(RENEW_SECONDS):
        with suppress(StorageError):
            if files.stat(lease) is None:
                return
            files.write(lease, b"")


def _known_dead(lease: str) -> bool:
    """A holder on this machine can be looked up, which saves waiting for its lease to expire."""
    machine, _, rest = files.name_of(lease).partition("-")
    if machine != _machine():
        return False
    try:
        return psutil.Process(int(rest.partition("-")[0])).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def _machine() -> str:
    """Names the space in which process ids mean something. Containers each have their own."""
    linux = Path("/proc/sys/kernel/random/boot_id")
    where = (linux.read_text(), os.readlink("/proc/self/ns/pid")) if linux.exists() else ()
    return fingerprint(socket.gethostname(), *where)[:12]
