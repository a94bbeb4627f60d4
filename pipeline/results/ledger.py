"""Which units an OUTPUT holds. Markers are folded into one file, so planning reads just that."""

import re
from collections.abc import Iterable
from dataclasses import fields

import pyarrow as pa

from pipeline import storage
from pipeline.results import journal, version1
from pipeline.results.journal import FORMAT_VERSION, Journal
from pipeline.results.tables import UNIT_TABLES
from pipeline.results.units import Unit, table_file
from pipeline.storage import parquet
from pipeline.storage.lease import STATE_FOLDER
from pipeline.storage.local import PARTIAL_NAME

_TYPES = {str: pa.large_string(), int: pa.int64(), float: pa.float64()}
_COLUMNS = {field.name: _TYPES[field.type] for field in fields(Unit)}  # type: ignore[index]
_SCHEMA = parquet.schema_of(FORMAT_VERSION, **_COLUMNS)
_OUR_FILE = re.compile(r"[0-9a-f]{24}\.parquet|" + PARTIAL_NAME)


class Ledger:
    """Anyone may read one. Only the holder of OUTPUT's lease may settle or save it."""

    def __init__(self, output: str) -> None:
        self.output, self.uri = output, ledger_uri(output)
        self.exists = storage.stat(self.uri) is not None
        saved = _SCHEMA.empty_table()
        if self.exists:
            saved = parquet.read_table(self.uri, supported=FORMAT_VERSION)
        self.units = {row["id"]: Unit(**row) for row in saved.to_pylist()}
        self._is_saved = self.exists and parquet.version_of(saved.schema) == FORMAT_VERSION
        self._unsettled = Journal()
        self.catch_up()
        if not self._is_saved:
            self.units = version1.migrated(self.units.values())

    def catch_up(self) -> list[Unit]:
        """Take in the units that were marked since the ledger was saved, and return them."""
        self._unsettled = log = journal.read_journal(self.output)
        version1.after_evictions(self.units, log.evictions)
        # A marker that outlived its run's own record came from a straggler, and counts for nothing.
        marked = [u for u in log.done if u.run in log.nights and u.id not in self.units]
        self.units |= {unit.id: unit for unit in marked}
        return marked

    def settle(self) -> None:
        """Make the files agree with the markers, then fold the markers in. Safe to interrupt."""
        log = self._unsettled
        if self._is_saved and not log.files:
            return
        version1.finish_evictions(self.output, log.evictions)
        for night in {*log.nights.values(), *(unit.night for unit in log.done)}:
            self._remove_unmarked_files(night)
        self.save()
        storage.delete(log.files)
        self._unsettled = Journal()

    def save(self) -> None:
        write_ledger(self.uri, self.units.values())
        self.exists = self._is_saved = True

    def _remove_unmarked_files(self, night: str) -> None:
        units = [unit for unit in self.units.values() if unit.night == night]
        for table in UNIT_TABLES:
            marked = {table_file(self.output, table, u) for u in units if table in u.tables}
            found = (e.uri for e in storage.list_files(f"{self.output}/{table}/night={night}"))
            ours = (uri for uri in found if _OUR_FILE.fullmatch(storage.name_of(uri)))
            storage.delete([uri for uri in ours if uri not in marked])


def ledger_uri(output: str) -> str:
    return f"{output}/{STATE_FOLDER}/ledger.parquet"


def write_ledger(uri: str, units: Iterable[Unit]) -> None:
    listed = list(units)
    columns = {name: [getattr(unit, name) for unit in listed] for name in _SCHEMA.names}
    parquet.write_table(uri, parquet.build(_SCHEMA, columns))
