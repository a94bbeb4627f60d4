"""A large shard is indexed once, and each slice is then read from its own byte range."""

import gzip
import io
import pickle
import random
import tarfile
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pipeline import storage
from pipeline.core.errors import LookonceError
from pipeline.inputs.finding import find_input
from pipeline.inputs.ranges import fetched
from pipeline.inputs.slices import read_slices
from tests.support.scenes import labelled_files

#: Three slices, of which the first has labels. Nothing here decodes an image.
FILES = labelled_files(range(3)) | {
    f"{number}.jpg": random.Random(number).randbytes(1500) for number in range(2100)
}


def as_tar():
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as tar:
        for name, data in FILES.items():
            info = tarfile.TarInfo(name)
            info.size = len(data)
            tar.addfile(info, io.BytesIO(data))
    return buffer.getvalue()


def as_zip(compression=zipfile.ZIP_DEFLATED):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", compression) as zipped:
        for name, data in FILES.items():
            zipped.writestr(name, data)
    return buffer.getvalue()


def as_parquet():
    buffer = io.BytesIO()
    table = pa.table({"name": list(FILES), "image": list(FILES.values())})
    pq.write_table(table, buffer, row_group_size=300)
    return buffer.getvalue()


def slices(uri, **options):
    return list(read_slices(find_input(uri).sources, None, **options))


@pytest.mark.parametrize(
    ("name", "make"), [("a.tar", as_tar), ("a.zip", as_zip), ("a.parquet", as_parquet)]
)
def test_slices_are_the_same_whoever_reads_their_bytes(name, make, tmp_path):
    storage.write(uri := f"{tmp_path}/{name}", make())
    deferred = pickle.loads(pickle.dumps(slices(uri, defer=True)))
    assert len(deferred) == 3 and not any(s.data for piece in deferred for s in piece.samples)
    assert [fetched(piece) for piece in reversed(deferred)] == slices(uri)[::-1]


def test_a_compressed_tar_is_read_by_whoever_indexes_it(tmp_path):
    storage.write(uri := f"{tmp_path}/a.tar.gz", gzip.compress(as_tar(), 1))
    assert slices(uri, defer=True) == slices(uri)


def test_damage_and_replacement_are_noticed_by_whoever_reads_the_bytes(tmp_path):
    whole = as_zip(zipfile.ZIP_STORED)
    storage.write(uri := f"{tmp_path}/a.zip", whole.replace(FILES["1500.jpg"], bytes(1500)))
    first, second, _ = slices(uri, defer=True)
    assert fetched(first).samples[-1].data
    with pytest.raises(LookonceError, match=r"a\.zip is cut short or damaged"):
        fetched(second)
    storage.write(uri, whole + b" ")
    with pytest.raises(LookonceError, match="changed while it was being read"):
        fetched(first)
