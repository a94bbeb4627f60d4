"""Doing a task: read its slices, run the detector, write each unit's files, then its marker."""

import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime

from pipeline.annotations.named import NamedLabels
from pipeline.core.digest import fingerprint
from pipeline.core.errors import ImageError, LookonceError, UsageError
from pipeline.core.names import printable
from pipeline.core.progress import SILENT, Progress
from pipeline.core.records import Sample
from pipeline.detectors import Detector
from pipeline.inputs.slices import Slice, read_slices
from pipeline.labelling.planning import Task
from pipeline.labelling.screening import screened
from pipeline.metrics.matching import SCORE_FLOOR
from pipeline.results import journal
from pipeline.results.rows import Result, RowSettings, Tally, unit_tables
from pipeline.results.units import Covered, Eviction, Unit, describe, table_file
from pipeline.storage import parquet
from pipeline.storage.lease import check_held

_TICK_SECONDS = 0.5


@dataclass(frozen=True, kw_only=True)
class Job:
    """What all the tasks of a run share."""

    output: str
    lease: str
    night: str
    rows: RowSettings
    input_size: int
    labels: NamedLabels | None


@dataclass
class Outcome:
    tally: Tally = field(default_factory=Tally)
    unfinished: dict[str, str] = field(default_factory=dict)  # why, by source
    work: float = 0  # in bytes of input
    started_at: float = field(default_factory=time.time)
    seconds: float = 0


def read_task(task: Task, labels: NamedLabels | None) -> Iterator[Slice | Outcome]:
    """The task's slices, and then, if it could not be read to the end, why."""
    try:
        yield from read_slices(task.sources, labels, task.done_parts)
    except (LookonceError, MemoryError) as error:
        yield _unfinished(task, error)


class Labeller:
    def __init__(self, job: Job, detector: Detector, progress: Progress = SILENT) -> None:
        self._job, self._detector, self._progress = job, detector, progress

    def label(
        self, task: Task, piece: Slice | Outcome | None = None, suspect: bool = False
    ) -> Outcome:
        """Label one slice that was read elsewhere, or the whole task. `suspect` follows a crash."""
        outcome = Outcome()
        for item in [piece] if piece else read_task(task, self._job.labels):
            if isinstance(item, Outcome):
                outcome.unfinished |= item.unfinished
                continue
            work = task.size / (item.parts - len(task.done_parts))
            outcome.work += work
            outcome.unfinished |= item.failures
            try:
                if item.sources:
                    outcome.tally.add(self._label_slice(task, item, work, suspect))
            except UsageError:
                raise  # it would be the same for every task
            except (LookonceError, MemoryError) as error:
                outcome.unfinished |= _unfinished(task, error).unfinished
        outcome.seconds = time.time() - outcome.started_at
        return outcome

    def _label_slice(self, task: Task, piece: Slice, work: float, suspect: bool) -> Tally:
        job, remarks = self._job, Counter(piece.remarks)
        samples = [self._with_trusted_labels(sample, remarks) for sample in piece.samples]
        if suspect:
            samples = list(screened(samples, job.input_size))
        results = self._predict(samples, work)
        rows, tally = unit_tables(samples, results, job.rows, datetime.now(UTC))
        tally.remarks += remarks

        unit = self._unit(task, piece, samples, results)
        check_held(job.lease)
        journal.evict(job.output, _evictions_for(task, piece))
        for table, content in rows.items():
            parquet.write_table(table_file(job.output, table, unit), content)
        journal.mark_done(job.output, unit)
        return tally

    def _with_trusted_labels(self, sample: Sample, remarks: Counter[str]) -> Sample:
        if not (sample.truth and sample.truth.model_labelled):
            return sample
        if self._job.labels:
            raise own_labels_refused(f"The labels of {sample.image}")
        remarks["labels from an unreviewed lookonce export were not scored against"] += 1
        return replace(sample, truth=None)

    def _predict(self, samples: Sequence[Sample], work: float) -> list[Result]:
        min_score = self._job.rows.min_score
        floor = min(SCORE_FLOOR, min_score) if any(s.truth for s in samples) else min_score
        results: list[Result] = []
        reported, last_tick = 0, time.monotonic()
        for result in self._detector.predict([sample.picture for sample in samples], floor):
            results.append(result)
            if len(results) == len(samples) or time.monotonic() - last_tick > _TICK_SECONDS:
                fresh = len(results) - reported
                self._progress.advance(work * fresh / len(samples), fresh)
                reported, last_tick = len(results), time.monotonic()
        return results

    def _unit(
        self, task: Task, piece: Slice, samples: Sequence[Sample], results: Sequence[Result]
    ) -> Unit:
        images, errors, labelled = Counter[str](), Counter[str](), Counter[str]()
        for sample, result in zip(samples, results, strict=True):
            failed = isinstance(result, ImageError)
            images[sample.source] += 1
            errors[sample.source] += failed
            labelled[sample.source] += sample.truth is not None and not failed
        covered = [
            Covered.of(
                source,
                *(count[printable(source.name)] for count in (images, errors, labelled)),
            )
            for source in piece.sources
        ]
        rows = self._job.rows
        inputs = [Covered.of(source) for source in task.sources]
        return Unit(
            # What it replaces counts too, so that new files never take the name of old ones.
            id=fingerprint(inputs, piece.part, rows.model, rows.min_score, task.evictions),
            night=self._job.night,
            run=rows.run,
            model=rows.model,
            min_score=rows.min_score,
            thresholds=rows.thresholds.version if rows.thresholds else "",
            part=piece.part,
            parts=piece.parts,
            **describe(covered),
        )


def own_labels_refused(subject: str) -> UsageError:
    return UsageError(
        f"{subject} are an unreviewed lookonce export, and a model cannot mark its own work. "
        "Score against labels that a person made or corrected."
    )


def _evictions_for(task: Task, piece: Slice) -> Sequence[Eviction]:
    """A loose file that could not be read keeps its earlier rows."""
    if not piece.failures:
        return task.evictions
    read = [source.entry.uri for source in piece.sources]
    return [eviction._replace(uris=read, whole=False) for eviction in task.evictions]


def _unfinished(task: Task, error: Exception) -> Outcome:
    uris = [source.entry.uri for source in task.sources]
    reason = str(error)
    if isinstance(error, MemoryError):
        reason = f"A worker ran out of memory on {uris[0]}. Run again with fewer --workers."
    return Outcome(unfinished=dict.fromkeys(uris, reason))
