"""Which units an OUTPUT holds. Markers are folded into one file, so planning reads just that."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import fields

import pyarrow as pa

from pipeline import storage
from pipeline.core.errors import UsageError
from pipeline.results import journal
from pipeline.results.journal import Journal
from pipeline.results.tables import UNIT_TABLES
from pipeline.results.units import Unit, table_file
from pipeline.storage import parquet
from pipeline.storage.documents import read_document, write_document
from pipeline.storage.files import PathLike
from pipeline.storage.lease import STATE_FOLDER

_TYPES = {str: pa.large_string(), int: pa.int64(), float: pa.float64()}
_SCHEMA = parquet.schema_of(**{field.name: _TYPES[field.type] for field in fields(Unit)})  # type: ignore[index]
_OUR_FILE = re.compile(r"[0-9a-f]{24}\.parquet|\.[0-9a-f]{32}\.partial")


class Ledger:
    """Anyone may read one. Only the holder of OUTPUT's lease may settle or save it."""

    def __init__(self, output: str) -> None:
        self.output = output
        self._uri = f"{output}/{STATE_FOLDER}/ledger.parquet"
        self.exists = storage.stat(self._uri) is not None
        rows = parquet.read_table(self._uri).to_pylist() if self.exists else []
        self.units = {row["id"]: Unit(**row) for row in rows}
        self._unsettled = Journal()
        self.catch_up()

    def catch_up(self) -> None:
        """Take in what has been marked since the ledger was saved."""
        self._unsettled = log = journal.read_journal(self.output)
        for eviction in log.evictions:
            if (unit := self.units.pop(eviction.id, None)) and (
                left := unit.without(set(eviction.uris))
            ):
                self.units[left.id] = left
        # A marker that outlived its run's own record came from a straggler, and counts for nothing.
        self.units |= {unit.id: unit for unit in log.done if unit.run in log.nights}

    def settle(self) -> None:
        """Make the files agree with the markers, then fold the markers in. Safe to interrupt."""
        log = self._unsettled
        if not log.files:
            return
        journal.remove_rows(self.output, log.evictions)
        for night in {*log.nights.values(), *(unit.night for unit in log.done)}:
            self._remove_unmarked_files(night)
        self.save()
        storage.delete(log.files)
        self._unsettled = Journal()

    def save(self) -> None:
        units = list(self.units.values())
        columns = {name: [getattr(unit, name) for unit in units] for name in _SCHEMA.names}
        parquet.write_table(self._uri, parquet.build(_SCHEMA, columns))
        self.exists = True

    def files(self, table: str, units: Iterable[Unit]) -> list[str]:
        return [table_file(self.output, table, unit) for unit in units]

    def in_input_order(self) -> list[Unit]:
        return sorted(self.units.values(), key=lambda unit: (unit.first, unit.part))

    def latest_model(self) -> str:
        return max(self.units.values(), key=lambda unit: unit.run).model

    def record_model(self, model: str, classes: Sequence[str], trained_on: Iterable[str]) -> None:
        """Keep what scoring and calibration need, since the model file may later be gone."""
        if not storage.stat(self._model_uri(model)):
            described = {"classes": list(classes), "trained_on": sorted(trained_on)}
            write_document(self._model_uri(model), journal.FORMAT_VERSION, described)

    def described_model(self, model: str) -> dict[str, list[str]]:
        return read_document(self._model_uri(model), journal.FORMAT_VERSION)

    def _model_uri(self, model: str) -> str:
        return f"{self.output}/{STATE_FOLDER}/models/{model}.json"

    def _remove_unmarked_files(self, night: str) -> None:
        for table in UNIT_TABLES:
            marked = set(self.files(table, (u for u in self.units.values() if u.night == night)))
            found = (e.uri for e in storage.list_files(f"{self.output}/{table}/night={night}"))
            ours = (uri for uri in found if _OUR_FILE.fullmatch(storage.name_of(uri)))
            storage.delete([uri for uri in ours if uri not in marked])


def finished_output(path: PathLike) -> Ledger:
    """The ledger of a folder that `detect` has labelled something into."""
    ledger = Ledger(storage.resolve(path))
    if not ledger.units:
        raise UsageError(f"{path} holds no results. Give the OUTPUT folder of `lookonce detect`.")
    return ledger
