"""What a run leaves behind as it goes, so that the next can carry on from wherever it died.

Under `OUTPUT/_lookonce/journal`, in the order of writing:

    run-<run>.json              this run writes to this night's partition
    drop-<fingerprint>.json     these rows are about to be removed
    done-<unit>-<run>.json      the marker: this unit's files are all in place
"""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field

import pyarrow as pa
import pyarrow.compute as pc

from pipeline import storage
from pipeline.core.digest import fingerprint
from pipeline.core.names import printable
from pipeline.core.threads import threaded_map
from pipeline.results.tables import UNIT_TABLES
from pipeline.results.units import Eviction, Unit, table_file
from pipeline.storage import parquet
from pipeline.storage.documents import read_document, write_document
from pipeline.storage.lease import STATE_FOLDER

FORMAT_VERSION = 1


@dataclass
class Journal:
    files: list[str] = field(default_factory=list)
    nights: dict[str, str] = field(default_factory=dict)  # by run
    evictions: list[Eviction] = field(default_factory=list)
    done: list[Unit] = field(default_factory=list)


def read_journal(output: str) -> Journal:
    journal = Journal([entry.uri for entry in storage.list_files(_folder(output))])
    whole = [uri for uri in journal.files if uri.endswith(".json")]
    for record in threaded_map(lambda uri: read_document(uri, FORMAT_VERSION), whole):
        if "evictions" in record:
            journal.evictions += [Eviction(*fields) for fields in record["evictions"]]
        elif "unit" in record:
            journal.done.append(Unit(**record["unit"]))
        else:
            journal.nights[record["run"]] = record["night"]
    return journal


def mark_started(output: str, run: str, night: str) -> None:
    write_document(
        f"{_folder(output)}/run-{run}.json", FORMAT_VERSION, {"run": run, "night": night}
    )


def mark_done(output: str, unit: Unit) -> None:
    uri = f"{_folder(output)}/done-{unit.id}-{unit.run}.json"
    write_document(uri, FORMAT_VERSION, {"unit": asdict(unit)})


def evict(output: str, evictions: Sequence[Eviction]) -> None:
    """Remove earlier rows, before those that replace them are written."""
    # Each slice of a shard asks for this. The last file to go shows that another has finished it.
    if not evictions or not storage.stat(table_file(output, "images", evictions[-1])):
        return
    uri = f"{_folder(output)}/drop-{fingerprint(evictions)}.json"
    write_document(uri, FORMAT_VERSION, {"evictions": evictions})
    remove_rows(output, evictions)


def remove_rows(output: str, evictions: Sequence[Eviction]) -> None:
    """Safe to repeat."""
    for table in UNIT_TABLES:
        storage.delete([table_file(output, table, e) for e in evictions if e.whole])
        for eviction in evictions:
            uri = table_file(output, table, eviction)
            if not eviction.whole and storage.stat(uri):
                rows = parquet.read_table(uri)
                gone = pc.is_in(rows["image"], pa.array(map(printable, eviction.uris)))
                parquet.write_table(uri, rows.filter(pc.invert(gone)))


def _folder(output: str) -> str:
    return f"{output}/{STATE_FOLDER}/journal"
