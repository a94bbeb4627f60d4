"""Reading an OUTPUT."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import cached_property

import pyarrow as pa

from pipeline import storage
from pipeline.core.errors import LookonceError, UsageError
from pipeline.core.names import counted, first_few
from pipeline.metrics.ranking import Ranking
from pipeline.metrics.thresholds import Thresholds
from pipeline.results.ledger import Ledger, ledger_uri
from pipeline.results.model_records import ModelRecord, read_model_record
from pipeline.results.reading import LabelledImage, labelled_images
from pipeline.results.scoring import rank_units
from pipeline.results.staging import Staging
from pipeline.results.swap import is_swapping
from pipeline.results.tables import TABLES, UNIT_TABLES
from pipeline.results.units import Unit, table_file
from pipeline.storage import parquet
from pipeline.storage.files import PathLike


class Output:
    """An OUTPUT as it was when opened. A folder that holds nothing yet is an empty one."""

    def __init__(self, path: PathLike) -> None:
        self.uri = storage.resolve(path)
        if is_swapping(self.uri):
            raise LookonceError(
                f"A run is replacing rows in {path}, or died while it was. "
                "Wait for it, or run `lookonce detect` on this OUTPUT again."
            )
        self.ledger = Ledger(self.uri)
        self._records: dict[str, ModelRecord] = {}

    @classmethod
    def finished(cls, path: PathLike) -> "Output":
        """A folder that `detect` has labelled something into."""
        output = cls(path)
        if not output.units:
            damage = output.describe_damage() or "Give the OUTPUT folder of `lookonce detect`."
            raise UsageError(f"{path} holds no results. {damage}")
        return output

    @staticmethod
    def is_at(path: PathLike) -> bool:
        """Whether `detect` has ever written to this folder."""
        return storage.stat(ledger_uri(storage.resolve(path))) is not None

    @property
    def units(self) -> list[Unit]:
        """The units that have all their files, in the order of their sources."""
        whole = (unit for unit in self.ledger.units.values() if not self.missing(unit))
        return sorted(whole, key=lambda unit: (unit.first, unit.part))

    @property
    def damaged_units(self) -> list[Unit]:
        return [unit for unit in self.ledger.units.values() if self.missing(unit)]

    def missing(self, unit: Unit) -> Collection[str]:
        """The tables from which the unit's file has been deleted."""
        return self._missing.get((unit.id, unit.run), ())

    def describe_damage(self) -> str | None:
        """What to tell the user about deleted files, if there are any."""
        if not (damaged := self.damaged_units):
            return None
        files = [table_file(self.uri, t, unit) for unit in damaged for t in self.missing(unit)]
        return (
            f"{counted(sum(unit.images for unit in damaged), 'image')} left out, because "
            f"{first_few(files, 1)} went missing. Run `lookonce detect` on "
            f"{first_few(dict.fromkeys(unit.first for unit in damaged), 2)} to label them again, "
            "or `lookonce forget` them."
        )

    def stale_verdicts(self, thresholds: Thresholds) -> list[Unit]:
        """The units of the thresholds' model whose verdicts follow other thresholds, or none."""
        model, version = thresholds.model, thresholds.version
        return [unit for unit in self.units if unit.model == model and unit.thresholds != version]

    def staged_parts(self) -> dict[str, frozenset[int]]:
        """The slices of each unfinished revision that need no doing again."""
        revisions = Staging(self.uri).revisions
        return {key: frozenset(staged.part for staged in parts) for key, parts in revisions.items()}

    def latest_model(self) -> str:
        return max(self.units, key=lambda unit: unit.run).model

    def model(self, id: str) -> ModelRecord:
        if id not in self._records:
            self._records[id] = read_model_record(self.uri, id)
        return self._records[id]

    def labelled_units(self, model: str) -> list[Unit]:
        return [unit for unit in self.units if unit.labelled and unit.model == model]

    def table(self, name: str, unit: Unit, columns: Sequence[str] = ()) -> pa.Table:
        """One unit's rows of a table."""
        if name not in unit.tables:
            return parquet.read_tables([], UNIT_TABLES[name], columns)
        return parquet.read_table(table_file(self.uri, name, unit), columns or None)

    def read(
        self, name: str, units: Iterable[Unit] | None = None, columns: Sequence[str] = ()
    ) -> pa.Table:
        """These units' rows of a table, in their order, or else the whole table."""
        if units is None:
            files = parquet.table_files(f"{self.uri}/{name}")
        else:
            files = [table_file(self.uri, name, unit) for unit in units if name in unit.tables]
        return parquet.read_tables(files, TABLES[name], columns)

    def images(
        self, units: Iterable[Unit] | None = None, accepted_only: bool = False
    ) -> Iterator[LabelledImage]:
        """Every image that was read, with its boxes. Those with none come too."""
        return labelled_images(self.uri, self.units if units is None else units, accepted_only)

    def ranking(self, model: str, without: Collection[str] = ()) -> Ranking:
        """One model's matches, less the images whose content hashes are in `without`."""
        return rank_units(self.uri, self.labelled_units(model), self.model(model).classes, without)

    @cached_property
    def _missing(self) -> dict[tuple[str, str], list[str]]:
        """Found with one listing for each table."""
        missing: dict[tuple[str, str], list[str]] = {}
        for table in UNIT_TABLES:
            units = [unit for unit in self.ledger.units.values() if table in unit.tables]
            found = set(parquet.table_files(f"{self.uri}/{table}")) if units else set()
            for unit in units:
                if table_file(self.uri, table, unit) not in found:
                    missing.setdefault((unit.id, unit.run), []).append(table)
        return missing
