"""S3 and compatible stores, as they really answer."""

import pytest

from pipeline import storage
from pipeline.core.errors import StorageError


def test_a_move_keeps_the_bytes_and_removes_the_source(bucket):
    from pipeline.storage.s3 import S3Store

    source, destination = f"{bucket}/staged/a #1?versionId=+é", f"{bucket}/night=1/a"
    storage.write(source, b"new"), storage.write(destination, b"old")
    S3Store().move(source, destination)
    assert storage.read(destination) == b"new" and storage.stat(source) is None
    with pytest.raises(StorageError, match="NoSuchKey"):
        S3Store().move(source, destination)
    assert storage.read(destination) == b"new"
