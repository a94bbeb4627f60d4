"""Revisions: new rows for sources that OUTPUT already holds, kept aside until they are whole.

Under `OUTPUT/_lookonce/staging/<revision>`, for each slice, in the order of writing:

    <part>-new-<table>.parquet        rows of images that went through the network
    <part>-rescored-<table>.parquet   new scores of images whose boxes stay
    <part>.json                       the marker, a `StagedPart`
"""

from collections import defaultdict
from collections.abc import Container, Mapping, Sequence
from dataclasses import asdict, dataclass

import pyarrow as pa

from pipeline import storage
from pipeline.core.threads import threaded_map
from pipeline.results.journal import FORMAT_VERSION
from pipeline.results.units import Covered, Unit
from pipeline.storage import parquet
from pipeline.storage.documents import read_document, write_document
from pipeline.storage.lease import STATE_FOLDER

SCORE_TABLES = ("images", "matches", "truths")


@dataclass(frozen=True, kw_only=True)
class StagedPart:
    revision: str
    part: int
    parts: int
    run: str
    earlier: Mapping[str, str]  # the stamp of each unit that it revises, by id
    covered: Sequence[Covered]  # the sources whose rows it replaces, as they are now
    kept: Mapping[str, Sequence[str]]  # the images whose boxes stay, by unit id
    rescored: Sequence[str]  # those of them that have new scores
    unscored: Mapping[str, Sequence[str]]  # sources with labels that could not be used, by unit id
    unit: Unit | None  # the new rows, if there are any

    def file(self, output: str, kind: str, table: str) -> str:
        return f"{staging_folder(output)}/{self.revision}/{self.part}-{kind}-{table}.parquet"

    def files(self, output: str) -> list[str]:
        new = [self.file(output, "new", table) for table in self.unit.tables] if self.unit else []
        return new + [self.file(output, "rescored", t) for t in SCORE_TABLES if self.rescored]


class Staging:
    """What is staged in an OUTPUT, as of one listing."""

    def __init__(self, output: str) -> None:
        self._folder = staging_folder(output)
        self._files = {entry.uri for entry in storage.list_files(self._folder)}
        self.revisions: dict[str, list[StagedPart]] = defaultdict(list)
        markers = sorted(uri for uri in self._files if uri.endswith(".json"))
        for staged in threaded_map(_read_marker, markers):
            if self._files.issuperset(staged.files(output)):
                self.revisions[staged.revision].append(staged)

    def whole(self) -> list[list[StagedPart]]:
        """The revisions that have all their slices, the latest first."""
        whole = [parts for parts in self.revisions.values() if len(parts) == parts[0].parts]
        return sorted(whole, key=lambda parts: max(staged.run for staged in parts), reverse=True)

    def files_except(self, revisions: Container[str]) -> list[str]:
        """Markers come first, so that deleting in order never leaves one without its files."""
        start = len(self._folder) + 1
        unwanted = (uri for uri in self._files if uri[start:].partition("/")[0] not in revisions)
        return sorted(unwanted, key=lambda uri: (not uri.endswith(".json"), uri))


def stage(
    output: str, staged: StagedPart, new: Mapping[str, pa.Table], rescored: Mapping[str, pa.Table]
) -> None:
    for kind, tables in (("new", new), ("rescored", rescored)):
        for table, rows in tables.items():
            parquet.write_table(staged.file(output, kind, table), rows)
    marker = f"{staging_folder(output)}/{staged.revision}/{staged.part}.json"
    write_document(marker, FORMAT_VERSION, asdict(staged))


def staging_folder(output: str) -> str:
    return f"{output}/{STATE_FOLDER}/staging"


def _read_marker(uri: str) -> StagedPart:
    fields = read_document(uri, FORMAT_VERSION)
    covered = [Covered(*source) for source in fields.pop("covered")]
    unit = fields.pop("unit")
    return StagedPart(**fields, covered=covered, unit=unit and Unit(**unit))
