"""How a worker adds to an OUTPUT. It never removes or changes a row that is there."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import pyarrow as pa

from pipeline.results import journal, staging
from pipeline.results.model_records import read_model_record
from pipeline.results.staging import StagedPart
from pipeline.results.units import Unit, table_file
from pipeline.storage import parquet
from pipeline.storage.lease import check_held


@dataclass(frozen=True)
class Destination:
    output: str
    lease: str
    night: str

    def add(self, unit: Unit, tables: Mapping[str, pa.Table]) -> None:
        """Write a unit of new sources into the tables, then its marker."""
        check_held(self.lease)
        for table, rows in tables.items():
            parquet.write_table(table_file(self.output, table, unit), rows)
        journal.mark_done(self.output, unit)

    def stage(
        self,
        part: StagedPart,
        new: Mapping[str, pa.Table],
        rescored: Sequence[Mapping[str, pa.Table]],
    ) -> None:
        """Set one slice of a revision aside, for the driver to commit once all are there."""
        check_held(self.lease)
        names = rescored[0] if rescored else ()
        scores = {name: pa.concat_tables(tables[name] for tables in rescored) for name in names}
        staging.stage(self.output, part, new, scores)

    def classes_of(self, model: str) -> tuple[str, ...]:
        return tuple(read_model_record(self.output, model).classes)
