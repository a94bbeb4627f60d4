"""`lookonce nightly`: label what is new, check it against recent nights, and report."""

import json
import os
import urllib.request
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from http.client import HTTPException
from typing import Any

from pipeline import storage
from pipeline.core.errors import LookonceError, NothingFoundError, UsageError
from pipeline.core.names import counted
from pipeline.core.progress import SILENT, Progress
from pipeline.detectors import Model
from pipeline.inputs.sources import Input
from pipeline.metrics.drift import Moments, shifts
from pipeline.report.page import write_report
from pipeline.results import Output
from pipeline.results.runs import Run
from pipeline.results.tables import RUNS
from pipeline.storage import parquet
from pipeline.storage.files import PathLike
from pipeline.workflows.detect import DetectSettings, detect, find_all, label, start_run
from pipeline.workflows.places import require_lasting_input

RECENT_NIGHTS = 14
_RUNS_TO_READ = 200
_REFERENCE_DROP = 0.01


def nightly(
    inputs: Sequence[PathLike],
    output: PathLike,
    *,
    reference: PathLike | None = None,
    reference_labels: PathLike | None = None,
    webhook: str | None = None,
    progress: Progress = SILENT,
    **options: Any,
) -> Run:
    """One night. Whatever goes wrong lands in the run's `problems`, the page and the webhook."""
    if webhook and not webhook.startswith(("http://", "https://")):
        raise UsageError("--webhook must start with https:// or http://.")
    settings = DetectSettings(**options, keep_existing=True)
    run = start_run("nightly", inputs, output, settings)
    try:
        model = settings.open_model()  # once, so that a promotion cannot split the night
        label(run, _find_all(inputs, run, settings), model, settings, progress)
        if reference:
            _score_reference(
                run, reference, model, replace(settings, labels=reference_labels), progress
            )
        run.flags += _compare_with_recent(run)
    except LookonceError as error:
        run.problems = list(dict.fromkeys([*run.problems, *str(error).splitlines()]))
    try:
        run.record()
        run.notes.append(f"Report: {write_report(run.output)}")
    except LookonceError as error:
        run.problems.append(str(error))
    if webhook:
        _notify(webhook, run)
    return run


def _find_all(inputs: Sequence[PathLike], run: Run, settings: DetectSettings) -> Input:
    def spare_the_others(path: PathLike, error: LookonceError) -> None:
        if not (isinstance(error, NothingFoundError) and _is_merely_empty(path, run.output)):
            run.problems.append(str(error))

    for path in inputs:
        require_lasting_input(path)
    return find_all(inputs, run.output, settings, spare_the_others)


def _is_merely_empty(path: PathLike, output: str) -> bool:
    """A prefix that has never held anything is more likely a typing mistake."""
    prefix = storage.resolve(path).partition("*")[0]
    return os.path.isdir(prefix) or any(u.first.startswith(prefix) for u in Output(output).units)


def _score_reference(
    run: Run, reference: PathLike, model: Model, settings: DetectSettings, progress: Progress
) -> None:
    shared = ("labels", "class_names", "min_score", "device", "precision", "workers", "verbose")
    options = {name: getattr(settings, name) for name in shared}
    output = f"{run.output}/reference/{model.id}"
    scored = detect(reference, output, model=model, relabel=True, progress=progress, **options)
    run.reference_map = scored.mean_ap()
    if run.reference_map is None:
        run.problems.append(f"{reference} has no labels of the model's classes. Check `reference`.")


def _compare_with_recent(run: Run) -> list[str]:
    files = parquet.table_files(f"{run.output}/runs")[-_RUNS_TO_READ:]
    earlier = [row for row in parquet.read_tables(files, RUNS).to_pylist() if row["run"] != run.id]
    recent = [row for row in earlier if row["images"]][-RECENT_NIGHTS:]
    # Boxes and scores are comparable only under the same model and threshold.
    setup = run.model, run.settings["min_score"]
    alike = [
        row for row in recent if (row["model"], json.loads(row["settings"])["min_score"]) == setup
    ]
    flags = list(
        shifts(run.tally.moments(), list(map(_moments, recent)), list(map(_moments, alike)))
    )

    before = [row["reference_map"] for row in earlier if row["reference_map"] is not None]
    if (
        before
        and run.reference_map is not None
        and run.reference_map < before[-1] - _REFERENCE_DROP
    ):
        flags.append(
            f"The reference mAP fell from {100 * before[-1]:.1f} to {100 * run.reference_map:.1f}."
        )
    return flags


def _moments(row: dict[str, Any]) -> dict[str, Moments]:
    return {name: Moments(*values) for name, values in json.loads(row["statistics"]).items()}


def _notify(webhook: str, run: Run) -> None:
    row = run.row()
    names = (
        "run",
        "status",
        "model",
        "images",
        "errors",
        "detections",
        "reference_map",
        "problems",
        "flags",
    )
    # Chat tools render `text`, so it holds only our own words and counts.
    counts = f"{counted(run.tally.images, 'new image')}, {run.tally.errors:,} unreadable"
    text = f"lookonce night {run.night}: {run.status}. {counts}."
    summary = {"text": text, "report": f"{run.output}/report.html"} | {
        name: row[name] for name in names
    }
    request = urllib.request.Request(
        webhook, json.dumps(summary).encode(), {"Content-Type": "application/json"}
    )
    try:
        urllib.request.urlopen(request, timeout=20).close()
    except (OSError, HTTPException, ValueError) as error:  # their text may quote the secret address
        cause = getattr(error, "code", type(error).__name__)
        run.problems.append(f"The webhook did not take the summary ({cause}). Check its address.")
        with suppress(LookonceError):
            run.record()
