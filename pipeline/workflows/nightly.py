"""`lookonce nightly`: label what is new, check it against recent nights, and report."""

import json
import os
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import fields, replace
from typing import Any

from pipeline import storage
from pipeline.core.errors import LookonceError, NothingFoundError, UsageError
from pipeline.core.progress import SILENT, Progress
from pipeline.detectors import Device, Model, Precision
from pipeline.detectors.catalogue import ModelLike, Names
from pipeline.inputs.sources import Input
from pipeline.labelling.notes import describe_failure
from pipeline.metrics.drift import Moments, shifts
from pipeline.report.page import write_report
from pipeline.report.webhook import check_address, post_summary, without_secrets
from pipeline.results import Output
from pipeline.results.history import recent_runs
from pipeline.results.runs import Run, refuse_foreign_files
from pipeline.storage.files import PathLike
from pipeline.storage.lease import STATE_FOLDER
from pipeline.workflows.detect import detect
from pipeline.workflows.detect_settings import DetectSettings
from pipeline.workflows.places import require_lasting_input
from pipeline.workflows.updating import find_all, label, start_run

RECENT_NIGHTS = 14
_RUNS_TO_READ = 200
_REFERENCE_DROP = 0.01
_SETTINGS = {setting.name for setting in fields(DetectSettings)}


def nightly(
    inputs: PathLike | Sequence[PathLike],
    output: PathLike,
    *,
    model: ModelLike | None = None,
    find: Names | None = None,
    classes: Names | None = None,
    tile: int | None = None,
    fps: float | None = None,
    image_column: str | None = None,
    reference: PathLike | None = None,
    reference_labels: PathLike | None = None,
    webhook: str | None = None,
    labels: PathLike | None = None,
    class_names: Mapping[str, str] | None = None,
    min_score: float = 0.2,
    thresholds: PathLike | None = None,
    device: Device = "auto",
    precision: Precision = "auto",
    workers: int | None = None,
    split: str | None = None,
    exclude: Sequence[str] = (),
    retry_errors: bool = False,
    max_error_share: float = 0.1,
    verbose: bool = False,
    progress: Progress = SILENT,
) -> Run:
    """Label what is new, compare it with recent nights, write the report and post the summary.

    What goes wrong lands in the run's `problems`. Only wrong settings and an interruption are
    raised, and the webhook hears of those too.
    """
    options = {name: value for name, value in locals().items() if name in _SETTINGS}
    paths = [inputs] if isinstance(inputs, str | os.PathLike) else inputs
    if webhook:
        check_address(webhook)
    try:
        settings = DetectSettings(**options, keep_existing=True)
        run = start_run("nightly", paths, output, settings)
    except Exception as error:
        announce_refusal(describe_failure(error), webhook, progress)
        raise

    report, may_write = None, False
    try:
        with _noting_failure(run, webhook, progress):
            _refuse_foreign_output(run.output)
            may_write = True
            opened = settings.open_model()  # once, so that a promotion cannot split the night
            label(run, _find_all(paths, run, settings), opened, settings, progress)
            if reference:
                scoring = replace(settings, labels=reference_labels)
                _score_reference(run, reference, opened, scoring, progress)
            run.flags += _compare_with_recent(run)
        with _noting_failure(run, webhook, progress):
            if may_write := may_write and _is_ours_or_empty(run.output):
                run.record()
                report = write_report(run.output, keep=run.id)
                run.notes.append(f"Report: {report}")
    finally:
        _conclude(run, webhook, report, may_write)
    return run


def announce_refusal(reason: str, webhook: str | None, progress: Progress = SILENT) -> None:
    """Tell the webhook of a night that could not even start."""
    if webhook:
        problem = without_secrets(reason, webhook)
        try:
            check_address(webhook)
            post_summary(
                webhook, Run(command="nightly", output="", settings={}, problems=[problem])
            )
        except LookonceError as error:
            progress.say(str(error))


@contextmanager
def _noting_failure(run: Run, webhook: str | None, progress: Progress) -> Iterator[None]:
    """Turn any failure into one of the run's problems. Only an interruption goes on upwards."""
    try:
        yield
    except (Exception, KeyboardInterrupt) as error:
        run.problems.append(describe_failure(error))
        if isinstance(error, KeyboardInterrupt):
            raise
        if not isinstance(error, LookonceError):
            progress.say(without_secrets(traceback.format_exc(), webhook))
    finally:
        lines = (line for problem in run.problems for line in problem.splitlines())
        run.problems = list(dict.fromkeys(without_secrets(line, webhook) for line in lines))


def _conclude(run: Run, webhook: str | None, report: str | None, may_write: bool) -> None:
    """Post the summary, and record whatever went wrong too late for the run's row."""
    is_recorded = report is not None
    if webhook:
        try:
            post_summary(webhook, run, report)
        except LookonceError as error:
            run.problems.append(str(error))
            is_recorded = False
    with suppress(LookonceError):
        if may_write and not is_recorded and recent_runs(run.output, 1):
            run.record()


def _refuse_foreign_output(output: str) -> None:
    refuse_foreign_files(output)
    if storage.stat(page := f"{output}/report.html") and not _is_ours_or_empty(output):
        raise UsageError(f"{page} is not lookonce's, and would be replaced. Give a new folder.")


def _is_ours_or_empty(output: str) -> bool:
    """A night that failed before it could claim OUTPUT leaves others' folders as they were."""
    if Output.is_at(output) or recent_runs(output, 1):
        return True
    return not storage.list_files(output, skip=f"{output}/{STATE_FOLDER}")


def _find_all(inputs: Sequence[PathLike], run: Run, settings: DetectSettings) -> Input:
    def spare_the_others(path: PathLike, error: LookonceError) -> None:
        if not isinstance(error, NothingFoundError):
            run.problems.append(str(error))
        elif not _is_known_place(path, run.output):
            # An object store has no empty folders, so a final slash is all that can mark one.
            if storage.is_remote(storage.resolve(path)) and os.fspath(path).endswith("/"):
                run.notes.append(f"{path} is empty, and has never held an image. Is it right?")
            else:
                run.problems.append(str(error))

    for path in inputs:
        require_lasting_input(path)
    return find_all(inputs, run.output, settings, spare_the_others)


def _is_known_place(path: PathLike, output: str) -> bool:
    """Whether the input is an existing folder or was seen before, and so is no typing mistake."""
    prefix = storage.resolve(path).partition("*")[0]
    return os.path.isdir(prefix) or any(u.first.startswith(prefix) for u in Output(output).units)


def _score_reference(
    run: Run, reference: PathLike, model: Model, settings: DetectSettings, progress: Progress
) -> None:
    shared = (
        "labels",
        "fps",
        "class_names",
        "min_score",
        "device",
        "precision",
        "workers",
        "verbose",
    )
    options = {name: getattr(settings, name) for name in shared}
    output = f"{run.output}/reference/{model.id}"
    scored = detect(reference, output, model=model, relabel=True, progress=progress, **options)
    run.reference_map = scored.mean_ap()
    if run.reference_map is None:
        run.problems.append(f"{reference} has no labels of the model's classes. Check `reference`.")


def _compare_with_recent(run: Run) -> list[str]:
    earlier = [row for row in recent_runs(run.output, _RUNS_TO_READ) if row["run"] != run.id]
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
