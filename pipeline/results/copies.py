"""Counting new images whose bytes an OUTPUT already holds under another name.

`_lookonce/hashes.parquet` keeps each unit's content hashes, so that a run reads one file for this
and not one for each unit. It is only a cache: whatever it lacks is read from `images`.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from pipeline import storage
from pipeline.core.boxes import Array
from pipeline.core.threads import chunks, threaded_map
from pipeline.results.output import Output
from pipeline.results.units import Unit
from pipeline.storage import parquet
from pipeline.storage.lease import STATE_FOLDER

_SCHEMA = parquet.schema_of(stamp=pa.string(), hashes=pa.large_binary())
_UNITS_AT_ONCE = 1024


def count_copies(output: Output, new: Sequence[Unit]) -> int:
    stamps = {unit.stamp for unit in new}
    earlier = {unit.stamp: unit for unit in output.units if unit.stamp not in stamps}
    if not new or not earlier:
        return 0
    uri = f"{output.uri}/{STATE_FOLDER}/hashes.parquet"
    with parquet.table_writer(uri, _SCHEMA) as cache:
        own = pa.concat_tables(_read_hashes(output, new))
        cache.write_table(own)
        wanted, times = np.unique(_numbers(own), return_counts=True)
        held = np.zeros(len(wanted), bool)
        for rows in _hashes_of(output, earlier, uri):
            cache.write_table(rows)
            numbers = _numbers(rows) if len(wanted) else wanted
            places = np.searchsorted(wanted, numbers).clip(max=len(wanted) - 1)
            held[places[wanted[places] == numbers]] = True
    return int(times[held].sum())


def _hashes_of(output: Output, units: dict[str, Unit], cache: str) -> Iterator[pa.Table]:
    left = dict(units)
    if entry := storage.stat(cache):
        with storage.open_seekable(entry) as file, suppress(pa.ArrowInvalid):
            for batch in pq.ParquetFile(file).iter_batches(_UNITS_AT_ONCE):
                current = [
                    left.pop(stamp, None) is not None for stamp in batch["stamp"].to_pylist()
                ]
                yield pa.Table.from_batches([batch.filter(pa.array(current))], _SCHEMA)
    yield from _read_hashes(output, list(left.values()))


def _read_hashes(output: Output, units: Sequence[Unit]) -> Iterator[pa.Table]:
    def read(unit: Unit) -> bytes:
        rows = output.table("images", unit, ("content_hash", "status"))
        readable = rows.filter(pc.equal(rows["status"], "ok"))
        return bytes.fromhex("".join(readable["content_hash"].to_pylist()))

    for some in chunks(units, _UNITS_AT_ONCE):
        columns = {"stamp": [u.stamp for u in some], "hashes": list(threaded_map(read, some))}
        yield parquet.build(_SCHEMA, columns)


def _numbers(rows: pa.Table) -> Array:
    return np.frombuffer(b"".join(rows["hashes"].to_pylist()), np.uint64)
