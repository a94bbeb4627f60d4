"""Leaving nothing of an embedded Ray behind: no session folder, and no process."""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

_PREFIX = "lookonce-"
_MARK = ".ray-session"  # only a folder that holds this is ever removed
_LONGEST_PARENT = 16  # Ray's sockets lie deep inside, and a socket's path ends at 103 bytes


@contextmanager
def session_folder() -> Iterator[str]:
    """A folder for Ray's logs and sockets. Those that killed runs left are removed too."""
    parent = os.environ.get("RAY_TMPDIR") or tempfile.gettempdir()
    if len(os.fsencode(parent)) > _LONGEST_PARENT and "RAY_TMPDIR" not in os.environ:
        parent = "/tmp"
    os.makedirs(parent, exist_ok=True)
    for folder in Path(parent).glob(f"{_PREFIX}*"):
        with suppress(OSError):
            if (folder / _MARK).exists():
                with _locked(folder):
                    shutil.rmtree(folder)
    with (
        tempfile.TemporaryDirectory(prefix=_PREFIX, dir=parent, ignore_cleanup_errors=True) as ours,
        _locked(ours),
    ):
        Path(ours, _MARK).touch()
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
def ending_workers(session: str) -> Iterator[None]:
    """After the block, kill whatever the raylet of this session folder had started.

    `ray.shutdown` ends only Ray's own daemons. A worker that is stuck in exiting would stay.
    """
    workers: list[psutil.Process] = []
    for child in psutil.Process().children():
        with suppress(psutil.Error):
            if child.name() == "raylet" and session in " ".join(child.cmdline()):
                workers += child.children(recursive=True)
    try:
        yield
    finally:
        for process in workers:
            with suppress(psutil.NoSuchProcess):
                process.kill()
