"""Leaving nothing of an embedded Ray behind: no session folder, and no process."""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

_PREFIX = "lookonce-"
_LONGEST_PARENT = 20  # Ray's sockets lie deep inside, and a socket's path ends at 103 bytes


@contextmanager
def session_folder() -> Iterator[str]:
    """A folder for Ray's logs and sockets. Those that killed runs left are removed too."""
    parent = os.environ.get("RAY_TMPDIR") or tempfile.gettempdir()
    if len(os.fsencode(parent)) > _LONGEST_PARENT and "RAY_TMPDIR" not in os.environ:
        parent = "/tmp"
    os.makedirs(parent, exist_ok=True)
    for session in Path(parent).glob(f"{_PREFIX}*/ray"):
        with suppress(OSError), _locked(session.parent):
            shutil.rmtree(session.parent)
    with (
        tempfile.TemporaryDirectory(prefix=_PREFIX, dir=parent, ignore_cleanup_errors=True) as ours,
        _locked(ours),
    ):
        yield ours


@contextmanager
def _locked(folder: str | Path) -> Iterator[None]:
    """Raises `OSError` while another process has it. The kernel releases a dead one's lock."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)


@contextmanager
def ending_descendants(parents: Sequence[psutil.Process]) -> Iterator[None]:
    """After the block, kill whatever these processes had started.

    `ray.shutdown` ends only Ray's own daemons, and leaves each worker to notice and exit.
    """
    descendants = []
    for parent in parents:
        with suppress(psutil.NoSuchProcess):
            descendants += parent.children(recursive=True)
    try:
        yield
    finally:
        for process in descendants:
            with suppress(psutil.NoSuchProcess):
                process.kill()
