"""Bringing an OUTPUT up to date with an input, for `detect` and for the commands built on it."""

import os
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import islice

from pipeline import storage
from pipeline.core.classes import ClassNames
from pipeline.core.errors import LookonceError, UsageError
from pipeline.core.progress import Progress
from pipeline.detectors import Model
from pipeline.detectors.selection import unselected
from pipeline.inputs.finding import find_inputs
from pipeline.inputs.sources import DEFAULT_FPS, Input, no_images
from pipeline.labelling import notes
from pipeline.labelling.labeller import Job
from pipeline.labelling.own_columns import keep_own_columns
from pipeline.labelling.planning import Plan, Policy, plan_work
from pipeline.metrics.thresholds import Thresholds, load_thresholds
from pipeline.results import Output, OutputWriter, writing
from pipeline.results.rows import RowSettings
from pipeline.results.runs import Run, refuse_foreign_files
from pipeline.storage.files import PathLike
from pipeline.workflows.calibrate import unlike_calibration
from pipeline.workflows.detect_settings import DetectSettings
from pipeline.workflows.places import lasting_folder


def start_run(
    command: str, inputs: Sequence[PathLike], output: PathLike, settings: DetectSettings
) -> Run:
    asked = vars(settings) | {"input": [storage.resolve(path) for path in inputs]}
    if settings.model is not None and not isinstance(settings.model, str | os.PathLike):
        asked["model"] = settings.model.id
    return Run(command=command, output=lasting_folder(output), settings=asked)


def find_all(
    inputs: Sequence[PathLike],
    output: str,
    settings: DetectSettings,
    on_error: Callable[[PathLike, LookonceError], None] | None = None,
) -> Input:
    for path in inputs:
        if storage.resolve(path) == output:
            raise UsageError(f"{path} is both INPUT and OUTPUT. Give OUTPUT a folder of its own.")
    return find_inputs(
        inputs,
        labels=settings.labels,
        split=settings.split,
        exclude=[settings.exclude] if isinstance(settings.exclude, str) else settings.exclude,
        skip=output,
        fps=settings.fps or DEFAULT_FPS,
        image_column=settings.image_column,
        on_error=on_error,
    )


def label(
    run: Run, found: Input, model: Model, settings: DetectSettings, progress: Progress
) -> None:
    """Bring OUTPUT up to date with `found`, and record in `run` how that went."""
    run.model = model.id
    run.settings |= {"model_origin": model.origin} if model.origin else {}
    thresholds = _thresholds_for(model, settings)
    class_names = ClassNames.of(unselected(model).classes, settings.class_names)
    policy = Policy(
        model=model.id,
        min_score=settings.min_score,
        existing="relabel" if settings.relabel else "keep" if settings.keep_existing else "refuse",
        retry_errors=settings.retry_errors,
        keeps_fps=settings.fps is None,
        class_names=dict(class_names.chosen),
    )
    if settings.dry_run:
        refuse_foreign_files(run.output)
        held = Output(run.output)
        notes.describe_plan(run, plan_work(found, held, policy), held, thresholds)
        run.notes += [*found.describe_labels(), *islice(found.unreachable.values(), 20)]
        return

    with writing(run.output, progress) as output:
        plan = plan_work(found, output, policy)
        run.tally.remarks += found.remarks
        with _recording(run, output):
            unfinished: dict[str, str] = {}
            if plan.tasks:
                revisions = [task.revision for task in plan.tasks if task.revision]
                job = Job(
                    destination=output.begin(
                        run, model.classes, model.trained_on(), {r.key for r in revisions}
                    ),
                    policy=policy,
                    rows=RowSettings(
                        model=model.id,
                        classes=model.classes,
                        min_score=settings.min_score,
                        thresholds=thresholds,
                        run=run.id,
                    ),
                    input_size=model.input_size,
                    class_names=class_names,
                    labels=found.labels,
                    only=found.only,
                    needs_network=len(revisions) < len(plan.tasks) or settings.relabel,
                )
                unfinished = _do_tasks(run, found, plan, job, model, settings, progress)
                notes.note_copies(run, output.commit())
            run.skipped_images = plan.skipped_images + run.tally.kept
            _drop_aliases(run, plan, output, unfinished)
            if found.only is None:
                unfinished |= found.unreachable | keep_own_columns(found, plan, output, unfinished)
            run.flags += unlike_calibration(output, thresholds, run.id)
            notes.note_verdicts(run, output.update_verdicts(thresholds) if thresholds else 0)
            run.ap, contests = output.update_ap()
            notes.note_problems(run, plan, unfinished, contests, settings.max_error_share)
            notes.note_leftovers(run, plan, output, policy, unselected(model).classes)
            notes.note_resampling(run, plan)
            notes.suggest_tiles(run, model)
            run.notes += found.describe_labels()
            is_empty = not run.tally.images + run.skipped_images and not run.problems
            if is_empty and run.command == "detect":
                raise no_images(*run.settings["input"])


def _thresholds_for(model: Model, settings: DetectSettings) -> Thresholds | None:
    """Verdicts go by class name, so thresholds hold whichever classes are kept."""
    file = settings.thresholds or model.thresholds_uri
    return load_thresholds(file, model.id, unselected(model).id) if file else None


def _do_tasks(
    run: Run,
    found: Input,
    plan: Plan,
    job: Job,
    model: Model,
    settings: DetectSettings,
    progress: Progress,
) -> dict[str, str]:
    """Run the plan on Ray. Returns why each source that is left unfinished is."""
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
        progress.start("Labelling", sum(task.size for task in plan.tasks))
        for outcome in workers.label(plan.tasks, job):
            run.workers = workers.most_at_once
            run.tally.add(outcome.tally)
            found.account.add(outcome.account)
            unfinished |= outcome.unfinished
            first_start = min(first_start, outcome.started_at)
            run.startup_seconds = first_start - run.started_at.timestamp()
            if run.tally.images:
                run.images_per_second = run.tally.images / max(time.time() - first_start, 1e-3)
    return unfinished


def _drop_aliases(
    run: Run, plan: Plan, output: OutputWriter, unfinished: Mapping[str, str]
) -> None:
    names, images = defaultdict(set), 0
    for alias in plan.aliases:
        for unit, covered in alias.held if alias.source not in unfinished else ():
            names[unit.id].add(covered.name)
            images += covered.images
    output.remove_sources(names)
    notes.note_aliases(run, images)


@contextmanager
def _recording(run: Run, output: OutputWriter) -> Iterator[None]:
    """Write the run's row however it ends."""
    try:
        yield
    except (Exception, KeyboardInterrupt) as error:
        run.problems.append(notes.describe_failure(error))
        with suppress(LookonceError):
            output.check_held()
            run.record()
        raise
    run.record()
