"""Faults of a local disk, and of the process that uses it."""

import itertools
import os

from pipeline.storage.local import LocalStore

CHANGES = ("writing", "move", "delete")
EVERY_CALL = (*CHANGES, "stat", "list_files", "read", "open_seekable")


class Death(BaseException):
    """Nothing catches it, and no storage call works after it, as if the process had been killed."""


def die_at(fatal_step, patch, calls=EVERY_CALL):
    steps = itertools.count(1)

    def mortal(real):
        def call(self, target, *more):
            # The lease is let go, since this process lives on and would be waited for.
            if "/leases" not in str(target) and next(steps) >= fatal_step:
                raise Death
            return real(self, target, *more)

        return call

    for name in calls:
        patch.setattr(LocalStore, name, mortal(getattr(LocalStore, name)))


def fill_disk_after(files, patch):
    written = itertools.count(1)

    def fsync(descriptor):
        if os.fstat(descriptor).st_size and next(written) > files:
            raise OSError(28, "No space left on device")

    patch.setattr(os, "fsync", fsync)
