"""What a run did, for its caller and for the `runs` and `ap_history` tables."""

import json
import platform
import re
import secrets
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from importlib import metadata
from typing import Any

import pyarrow as pa

import pipeline
from pipeline import storage
from pipeline.core.errors import UsageError
from pipeline.core.names import printable
from pipeline.metrics.tables import AP
from pipeline.results.ledger import ledger_uri
from pipeline.results.rows import Tally
from pipeline.results.tables import AP_HISTORY, RUNS, UNIT_TABLES
from pipeline.storage import parquet

_LIBRARIES = ("ray", "torch", "openvino", "pillow", "pyarrow")
_RUN_FILE = re.compile(r"\d{8}T\d{6}\.\d{3}Z-[0-9a-f]{4}\.parquet")


@dataclass(kw_only=True)
class Run:
    command: str
    output: str
    settings: dict[str, Any]
    model: str = ""
    started_at: datetime = field(default_factory=lambda: datetime.now(UTC))
    id: str = field(init=False)
    tally: Tally = field(default_factory=Tally)  # of this run's own work
    skipped_images: int = 0
    copies: int = 0  # new images whose bytes OUTPUT already held under other names
    device: str | None = None
    precision: str | None = None
    workers: int | None = None
    seconds: float = 0
    startup_seconds: float | None = None  # until the first actor began its first unit
    images_per_second: float | None = None  # from then on
    ap: pa.Table = field(default_factory=AP.empty_table)
    reference_map: float | None = None
    notes: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)  # why the run failed
    flags: list[str] = field(default_factory=list)  # how this night differs from recent ones

    def __post_init__(self) -> None:
        # Ids sort by time.
        self.id = f"{self.started_at:%Y%m%dT%H%M%S.%f}"[:-3] + f"Z-{secrets.token_hex(2)}"

    @property
    def night(self) -> str:
        return f"{self.started_at:%Y-%m-%d}"

    @property
    def status(self) -> str:
        return "failed" if self.problems else "flagged" if self.flags else "ok"

    def mean_ap(self, protocol: str = "voc07") -> float | None:
        """This run's model's mAP, in 0-1, over every labelled image in OUTPUT."""
        rows = [
            r for r in self.ap.to_pylist() if (r["model"], r["protocol"]) == (self.model, protocol)
        ]
        values = [row["ap"] for row in rows if row["truths"]]
        return sum(values) / len(values) if values else None

    def row(self) -> dict[str, Any]:
        tally, boxes = self.tally, self.tally.boxes.total()
        own = {name: getattr(self, name) for name in RUNS.names if hasattr(self, name)}
        return own | {
            "run": self.id,
            "finished_at": datetime.now(UTC),
            "images": tally.images,
            "errors": tally.errors,
            "empty_images": tally.empty,
            "detections": boxes,
            "units": tally.units,
            "boxes_per_class": json.dumps(dict(sorted(tally.boxes.items()))),
            "mean_score": tally.score_sum / boxes if boxes else None,
            "problems": [printable(storage.without_secrets(problem)) for problem in self.problems],
            "settings": json.dumps(_storable(self.settings)),
            "statistics": json.dumps(tally.moments()),
            "versions": json.dumps(_versions()),
        }

    def record(self) -> None:
        """Write this run's rows. Doing so again replaces them."""
        refuse_foreign_files(self.output, ())
        self.seconds = (datetime.now(UTC) - self.started_at).total_seconds()
        columns = {name: self.ap[name] for name in self.ap.column_names}
        history = parquet.build(AP_HISTORY, columns, run=self.id)
        parquet.write_table(f"{self.output}/ap_history/{self.id}.parquet", history)
        row = pa.Table.from_pylist([self.row()], RUNS)
        parquet.write_table(f"{self.output}/runs/{self.id}.parquet", row)


def refuse_foreign_files(output: str, tables: Iterable[str] = (*UNIT_TABLES, "ap")) -> None:
    """Refuse to start an OUTPUT where someone else's files would mix with its tables."""
    if storage.stat(ledger_uri(output)):
        return
    foreign = [uri for table in tables for uri in parquet.table_files(f"{output}/{table}")]
    for table in ("runs", "ap_history"):  # a night that failed early leaves only these
        start = len(f"{output}/{table}/")
        files = parquet.table_files(f"{output}/{table}")
        foreign += [uri for uri in files if not _RUN_FILE.fullmatch(uri, start)]
    # A run that has begun meanwhile saved its ledger before any of these.
    if foreign and not storage.stat(ledger_uri(output)):
        raise UsageError(
            f"{output} holds files that lookonce has no record of, such as {foreign[0]}. "
            "Give a new folder."
        )


def _storable(value: Any) -> Any:
    """A setting as JSON, with no keys or signature in any address."""
    if isinstance(value, Mapping):
        return {name: _storable(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_storable(item) for item in value]
    is_plain = value is None or isinstance(value, bool | int | float)
    return value if is_plain else storage.without_secrets(str(value))


def _versions() -> dict[str, str]:
    versions = {"lookonce": pipeline.__version__, "python": platform.python_version()}
    for library in _LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            versions[library] = metadata.version(library)
    return versions
