"""One self-contained page that says how the last run went."""

import json
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import partial
from typing import Any, NamedTuple

import pyarrow.compute as pc

from pipeline import storage
from pipeline.core.errors import UsageError
from pipeline.core.names import printable
from pipeline.report import galleries
from pipeline.report.accuracy import accuracy_of
from pipeline.report.templates import template
from pipeline.results import Output, Unit
from pipeline.results.history import recent_runs
from pipeline.storage.files import PathLike

_TREND_RUNS = 60
_MOST_FAILURES = 100
_MOST_CLASS_BARS = 30
_MOST_WARNINGS = 5

Row = dict[str, Any]


class Trend(NamedTuple):
    title: str
    style: str  # a format specification
    values: list[float]
    runs: list[Row]

    @property
    def points(self) -> list[tuple[float, float]]:
        """In a 200 by 50 drawing whose bottom is zero."""
        top, last = max(self.values) or 1, len(self.values) - 1
        return [
            (round(200 * i / last, 1), round(50 - 50 * v / top, 1))
            for i, v in enumerate(self.values)
        ]


def write_report(output: PathLike, keep: str | None = None) -> str:
    """Write OUTPUT/report.html on the last run, and return its address.

    With `keep`, the page is on the run of that id, and the address is of a copy that stays.
    """
    folder = storage.resolve(output)
    runs = [row for row in recent_runs(folder, _TREND_RUNS) if row["run"] <= (keep or row["run"])]
    if not runs:
        raise UsageError(
            f"{output} holds no runs. Give the OUTPUT folder of detect, nightly or evaluate."
        )
    run, held = runs[-1], Output(folder)
    units = sorted(held.units, key=lambda unit: (unit.run, unit.first), reverse=True)
    has_reference = run["reference_map"] is not None
    scored = Output(f"{folder}/reference/{run['model']}") if has_reference else held
    worked = next((row for row in reversed(runs) if row["images"]), run)
    boxes = sorted(json.loads(worked["boxes_per_class"]).items(), key=lambda item: -item[1])

    render = partial(
        template("page.html").render,
        output=printable(folder),
        run=run,
        worked=worked,
        held={name: sum(getattr(unit, name) for unit in units) for name in ("images", "errors")},
        boxes=boxes[:_MOST_CLASS_BARS],
        trends=_trends(runs),
        accuracy=accuracy_of(scored, run["model"]),
        has_reference=has_reference,
        photos=galleries.detection_gallery(held, units),
        failures=_failures(held, units),
        colours=galleries,
        damage=held.describe_damage(),
        warnings=_earlier_warnings(runs),
        kept={storage.name_of(entry.uri) for entry in storage.list_files(f"{folder}/reports")},
    )
    latest, kept = f"{folder}/report.html", f"{folder}/reports/{keep}.html"
    if keep:
        storage.write(kept, render(reports="").encode())
    storage.write(latest, render(reports="reports/").encode())
    return kept if keep else latest


def _earlier_warnings(runs: Sequence[Row]) -> list[Row]:
    """The failed and flagged runs of the week before the last run, newest first."""
    since = runs[-1]["started_at"] - timedelta(days=7)
    recent = (row for row in reversed(runs[:-1]) if row["started_at"] > since)
    return [row for row in recent if row["status"] != "ok"][:_MOST_WARNINGS]


def _trends(runs: Sequence[Row]) -> list[Trend]:
    def per_image(column: str) -> Callable[[Row], float | None]:
        return lambda row: row[column] / row["images"] if row["images"] else None

    figures: list[tuple[str, str, Callable[[Row], float | None]]] = [
        ("New images", ",.0f", lambda row: row["images"]),
        ("Images per second", ",.1f", lambda row: row["images_per_second"]),
        ("Unreadable", ".1%", per_image("errors")),
        ("With no boxes", ".1%", per_image("empty_images")),
        ("Boxes per image", ".2f", per_image("detections")),
        ("Mean score", ".2f", lambda row: row["mean_score"]),
        ("Reference mAP", ".1%", lambda row: row["reference_map"]),
    ]
    trends = []
    for title, style, figure in figures:
        known = [(value, row) for row in runs if (value := figure(row)) is not None]
        if len(known) > 1:
            trends.append(
                Trend(title, style, [value for value, _ in known], [row for _, row in known])
            )
    return trends


def _failures(held: Output, newest_first: Sequence[Unit]) -> list[Row]:
    failing = [unit for unit in newest_first if unit.errors][:_MOST_FAILURES]
    rows = held.read("images", failing, ("image", "error"))
    return rows.filter(pc.field("error").is_valid())[:_MOST_FAILURES].to_pylist()
