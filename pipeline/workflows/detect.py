"""`lookonce detect`."""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from pipeline import storage
from pipeline.core.errors import LookonceError, UsageError
from pipeline.core.names import counted, first_few
from pipeline.core.progress import SILENT, Progress
from pipeline.detectors import Model
from pipeline.detectors.catalogue import open_model
from pipeline.inputs.sources import Input, find_input, no_images
from pipeline.labelling.labeller import Job
from pipeline.labelling.planning import Plan, Policy, plan_work
from pipeline.metrics.thresholds import load_thresholds
from pipeline.results import journal
from pipeline.results.ledger import Ledger
from pipeline.results.rows import RowSettings
from pipeline.results.runs import Run
from pipeline.results.scoring import rewrite_verdicts, update_ap
from pipeline.results.tables import UNIT_TABLES
from pipeline.results.units import table_file
from pipeline.storage.files import PathLike
from pipeline.storage.lease import check_held, exclusive
from pipeline.workflows.detect_notes import describe_plan, review_run
from pipeline.workflows.detect_settings import DetectSettings
from pipeline.workflows.places import lasting_folder

_MOST_PROBLEMS = 20


class UnfinishedError(LookonceError):
    """Part of the input is not labelled. `run` says what is."""

    def __init__(self, run: Run) -> None:
        super().__init__("\n".join(run.problems))
        self.run = run


def detect(
    input: PathLike, output: PathLike, *, progress: Progress = SILENT, **options: Any
) -> Run:
    """Label what is new in `input` into `output`. `options` are `DetectSettings`."""
    settings = DetectSettings(**options)
    run = start_run("detect", [input], output, settings)
    model = open_model(settings.model)
    found = find(input, run.output, settings)
    label(run, found, model, settings, progress)
    if run.problems:
        raise UnfinishedError(run)
    if not settings.dry_run and not run.tally.images + run.skipped_images:
        raise no_images(input)
    return run


def start_run(
    command: str, inputs: Sequence[PathLike], output: PathLike, settings: DetectSettings
) -> Run:
    asked = vars(settings) | {"input": [storage.resolve(path) for path in inputs]}
    if not isinstance(settings.model, str | os.PathLike):
        asked["model"] = settings.model.id
    return Run(command=command, output=lasting_folder(output), settings=asked)


def find(input: PathLike, output: str, settings: DetectSettings) -> Input:
    if storage.resolve(input) == output:
        raise UsageError(f"{input} is both INPUT and OUTPUT. Give OUTPUT a folder of its own.")
    exclude = [settings.exclude] if isinstance(settings.exclude, str) else settings.exclude
    return find_input(
        input, labels=settings.labels, split=settings.split, exclude=exclude, skip=output
    )


def label(
    run: Run, found: Input, model: Model, settings: DetectSettings, progress: Progress
) -> None:
    """Bring OUTPUT up to date with `found`, and record in `run` how that went."""
    run.model = model.id
    thresholds_file = settings.thresholds or model.thresholds_uri
    thresholds = load_thresholds(thresholds_file, model.id) if thresholds_file else None
    policy = Policy(
        model=model.id,
        min_score=settings.min_score,
        existing="relabel" if settings.relabel else "keep" if settings.keep_existing else "refuse",
        retry_errors=settings.retry_errors,
    )
    if settings.dry_run:
        ledger = _open_ledger(run.output)
        describe_plan(run, plan_work(found.sources, ledger, policy), ledger, thresholds)
        return

    with exclusive(run.output, progress) as lease:
        ledger = _open_ledger(run.output)
        ledger.settle()
        if not ledger.exists:
            ledger.save()
        plan = plan_work(found.sources, ledger, policy)
        run.skipped_images = plan.skipped_images
        run.tally.remarks += found.remarks
        with _recording(run, lease):
            if plan.tasks:
                rows = RowSettings(
                    model=model.id,
                    classes=model.classes,
                    min_score=settings.min_score,
                    thresholds=thresholds,
                    run=run.id,
                )
                job = Job(
                    output=run.output,
                    lease=lease,
                    night=run.night,
                    rows=rows,
                    input_size=model.input_size,
                    labels=found.labels,
                )
                _execute(run, plan, job, ledger, model, settings, progress)
                ledger.catch_up()
                check_held(lease)
                ledger.settle()
            if thresholds and (rewritten := rewrite_verdicts(ledger, thresholds)):
                run.notes.append(f"Verdicts were rewritten for {counted(rewritten, 'image')}.")
            run.ap = update_ap(ledger)
            review_run(run, plan, ledger, policy, settings)


def _open_ledger(output: str) -> Ledger:
    ledger = Ledger(output)
    if not ledger.exists and any(
        storage.list_files(f"{output}/{t}") for t in ("detections", "images", "ap")
    ):
        raise UsageError(
            f"{output} holds files that `lookonce detect` has no record of, in detections/, "
            "images/ or ap/. Give a new folder."
        )
    newest = max(ledger.units.values(), key=lambda unit: unit.run, default=None)
    for uri in [table_file(output, table, newest) for table in UNIT_TABLES] if newest else ():
        if not storage.stat(uri):
            raise UsageError(f"{uri} has been deleted. Restore it, or label into a new folder.")
    return ledger


def _execute(
    run: Run,
    plan: Plan,
    job: Job,
    ledger: Ledger,
    model: Model,
    settings: DetectSettings,
    progress: Progress,
) -> None:
    from pipeline.distributed.labelling import labelling_workers

    unfinished: dict[str, str] = {}
    first_start = float("inf")
    with labelling_workers(
        model,
        plan.tasks,
        device=settings.device,
        precision=settings.precision,
        workers=settings.workers,
        verbose=settings.verbose,
        progress=progress,
    ) as workers:
        run.device, run.precision = workers.device, workers.precision
        ledger.record_model(model.id, model.classes, model.trained_on())
        journal.mark_started(run.output, run.id, run.night)

        progress.start("Labelling", sum(task.size for task in plan.tasks))
        for outcome in workers.label(plan.tasks, job):
            run.workers = workers.most_at_once
            run.tally.add(outcome.tally)
            unfinished |= outcome.unfinished
            first_start = min(first_start, outcome.started_at)
            run.startup_seconds = first_start - run.started_at.timestamp()
            run.images_per_second = run.tally.images / max(time.time() - first_start, 1e-3)

    reasons = list(dict.fromkeys(unfinished.values()))
    run.problems += reasons[:_MOST_PROBLEMS]
    if unfinished:
        run.problems.append(
            f"{counted(len(unfinished), 'input')} unfinished: {first_few(sorted(unfinished))}. "
            "The next run tries again."
        )


@contextmanager
def _recording(run: Run, lease: str) -> Iterator[None]:
    """Write the run's row however it ends."""
    try:
        yield
    except (LookonceError, KeyboardInterrupt) as error:
        run.problems.append(str(error) or "The run was interrupted.")
        with suppress(LookonceError):
            check_held(lease)
            run.record()
        raise
    run.record()
