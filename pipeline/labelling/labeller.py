"""Doing a task: read its slices, run the detector, and hand the rows to OUTPUT."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import cache, lru_cache

import pyarrow as pa

from pipeline.annotations.account import LabelAccount
from pipeline.annotations.named import NamedLabels
from pipeline.core.classes import ClassNames, names_known_to
from pipeline.core.digest import fingerprint
from pipeline.core.errors import LookonceError, UsageError
from pipeline.core.names import printable
from pipeline.core.progress import SILENT, Progress
from pipeline.core.records import Sample
from pipeline.detectors import Detector
from pipeline.inputs.ranges import fetched
from pipeline.inputs.reader import Slice
from pipeline.inputs.slices import read_undecoded
from pipeline.inputs.sources import Source
from pipeline.inputs.video.frames import picture_runs
from pipeline.labelling.planning import Policy, Task
from pipeline.labelling.revising import rescore, triage, with_class_names
from pipeline.labelling.screening import screened
from pipeline.metrics.matching import SCORE_FLOOR
from pipeline.results import Destination, Unit
from pipeline.results.earlier import EarlierRows, Revision
from pipeline.results.rows import Result, RowSettings, Tally, unit_tables
from pipeline.results.staging import StagedPart
from pipeline.results.units import Covered, describe, more_tables, with_counts

_TICK_SECONDS = 0.5
Tables = dict[str, pa.Table]


@dataclass(frozen=True, kw_only=True)
class Job:
    """What all the tasks of a run share."""

    destination: Destination
    policy: Policy
    rows: RowSettings
    input_size: int
    class_names: ClassNames
    labels: NamedLabels | None
    only: frozenset[str] | None = None  # if set, every other image is passed over
    needs_network: bool = True  # False if the boxes that OUTPUT holds may be enough

    @property
    def output(self) -> str:
        return self.destination.output

    @property
    def lease(self) -> str:
        return self.destination.lease


@dataclass
class Outcome:
    tally: Tally = field(default_factory=Tally)
    account: LabelAccount = field(default_factory=LabelAccount)
    unfinished: dict[str, str] = field(default_factory=dict)  # why, by source
    work: float = 0  # in bytes of input
    started_at: float = field(default_factory=time.time)
    seconds: float = 0


def read_task(
    task: Task, labels: NamedLabels | None, defer: bool = False
) -> Iterator[Slice | Outcome]:
    """The task's slices, and then, if it could not be read to the end, why."""
    try:
        yield from read_undecoded(task.sources, labels, task.done_parts, defer=defer)
    except (LookonceError, MemoryError) as error:
        yield unfinished(task, error)


class Labeller:
    def __init__(
        self, job: Job, open_detector: Callable[[], Detector], progress: Progress = SILENT
    ) -> None:
        self._job, self._progress = job, progress
        self._open_detector, self._opening = cache(open_detector), threading.Lock()
        self._classes_of = cache(job.destination.classes_of)
        # The slices of a large shard all look among the same earlier rows.
        self._earlier_rows = lru_cache(2)(lambda revision: EarlierRows(job.output, revision))
        if job.needs_network:
            self._open_detector()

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
            outcome.account.add(item.account)
            outcome.unfinished |= item.failures
            try:
                if item.sources:
                    outcome.tally.add(self._label_slice(task, fetched(item), work, suspect))
            except UsageError:
                raise  # it would be the same for every task
            except (LookonceError, MemoryError) as error:
                outcome.unfinished |= unfinished(task, error).unfinished
        outcome.seconds = time.time() - outcome.started_at
        return outcome

    def _label_slice(self, task: Task, piece: Slice, work: float, suspect: bool) -> Tally:
        job, remarks = self._job, Counter(piece.remarks)
        samples = [
            self._with_trusted_labels(sample, remarks)
            for sample in piece.samples
            if job.only is None or sample.image in job.only
        ]
        if suspect:
            samples = list(screened(samples, job.input_size))
        if task.revision:
            tally = self._revise(task.revision, piece, samples, work)
        else:
            renamed = [with_class_names(sample, job.class_names) for sample in samples]
            tables, tally = self._label(renamed, work)
            inputs = [Covered.of(source) for source in task.sources]
            id = fingerprint(inputs, piece.part, job.rows.model, job.rows.min_score)
            unit = self._unit(id, piece.sources, tables)
            job.destination.add(replace(unit, part=piece.part, parts=piece.parts), tables)
        tally.remarks += remarks
        return tally

    def _revise(
        self, revision: Revision, piece: Slice, samples: Sequence[Sample], work: float
    ) -> Tally:
        job, rows = self._job, self._earlier_rows(revision)
        earlier = rows.find(sample.image for sample in samples)
        sorted_out = triage(samples, earlier, job.policy, self._names_for, job.labels is not None)
        tables, tally = self._label(sorted_out.to_label, work)
        tally.remarks += sorted_out.remarks
        tally.kept = len(samples) - len(sorted_out.to_label)

        scores: list[Tables] = []
        for unit, chosen in sorted_out.to_rescore.items():
            classes = self._classes_of(unit.model)
            settings = replace(job.rows, model=unit.model, classes=classes, thresholds=None)
            rescored, counts = rescore(chosen, earlier, rows, settings)
            scores.append(rescored)
            tally.add(counts)

        # A source needs a place in the new unit, unless earlier ones keep all that it has here.
        settled = {sample.source for kept in sorted_out.kept.values() for sample in kept}
        settled -= {sample.source for sample in sorted_out.to_label}
        sources = [source for source in piece.sources if printable(source.name) not in settled]
        id = fingerprint(revision.key, piece.part)
        staged = StagedPart(
            revision=revision.key,
            part=piece.part,
            parts=piece.parts,
            run=job.rows.run,
            earlier={unit.id: unit.stamp for unit in revision.units},
            covered=[Covered.of(source) for source in piece.sources],
            kept={unit.id: [s.image for s in kept] for unit, kept in sorted_out.kept.items()},
            rescored=[s.image for chosen in sorted_out.to_rescore.values() for s in chosen],
            unscored={unit.id: sorted(names) for unit, names in sorted_out.unscored.items()},
            unit=self._unit(id, sources, tables) if sources else None,
        )
        job.destination.stage(staged, tables if sources else {}, scores)
        return tally

    def _label(self, samples: Sequence[Sample], work: float) -> tuple[Tables, Tally]:
        results = self._predict(samples, work)
        return unit_tables(samples, results, self._job.rows, datetime.now(UTC))

    def _predict(self, samples: Sequence[Sample], work: float) -> list[Result]:
        if not samples:
            self._progress.advance(work, 0)
            return []
        with self._opening:
            detector = self._open_detector()
        min_score = self._job.rows.min_score
        floor = min(SCORE_FLOOR, min_score) if any(s.truth for s in samples) else min_score
        results: list[Result] = []
        reported, last_tick = 0, time.monotonic()
        for result in _predicted(detector, samples, floor):
            results.append(result)
            if len(results) == len(samples) or time.monotonic() - last_tick > _TICK_SECONDS:
                fresh = len(results) - reported
                self._progress.advance(work * fresh / len(samples), fresh)
                reported, last_tick = len(results), time.monotonic()
        return results

    def _with_trusted_labels(self, sample: Sample, remarks: Counter[str]) -> Sample:
        if not (sample.truth and sample.truth.model_labelled):
            return sample
        if self._job.labels:
            raise own_labels_refused(f"The labels of {sample.image}")
        remarks["labels from an unreviewed lookonce export were not scored against"] += 1
        return replace(sample, truth=None)

    def _names_for(self, model: str) -> ClassNames:
        """An earlier model takes those of the user's `class_names` that name its classes."""
        if model == self._job.rows.model:
            return self._job.class_names
        classes = self._classes_of(model)
        return ClassNames.of(classes, names_known_to(classes, self._job.policy.class_names))

    def _unit(self, id: str, sources: Sequence[Source], tables: Mapping[str, pa.Table]) -> Unit:
        rows = self._job.rows
        return Unit(
            id=id,
            night=self._job.destination.night,
            run=rows.run,
            model=rows.model,
            min_score=rows.min_score,
            thresholds=rows.thresholds.version if rows.thresholds else "",
            more_tables=more_tables(tables),
            **describe(with_counts(map(Covered.of, sources), tables["images"])),
        )


def _predicted(detector: Detector, samples: Sequence[Sample], floor: float) -> Iterator[Result]:
    """The detector works on one run of pictures while the next is decoded."""
    waiting: Iterator[Result] = iter(())
    for pictures in picture_runs(samples):
        following = detector.predict(pictures, floor)
        yield from waiting
        waiting = following
    yield from waiting


def own_labels_refused(subject: str) -> UsageError:
    return UsageError(
        f"{subject} are an unreviewed lookonce export, and a model cannot mark its own work. "
        "Score against labels that a person made or corrected."
    )


def unfinished(task: Task, error: Exception) -> Outcome:
    uris = [source.entry.uri for source in task.sources]
    reason = str(error)
    if isinstance(error, MemoryError):
        reason = f"A worker ran out of memory on {uris[0]}. Run again with fewer --workers."
    return Outcome(unfinished=dict.fromkeys(uris, reason))
