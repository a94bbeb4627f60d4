"""The teacher's part of `train --find` and `train --teacher`."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from pipeline.core.classes import ClassNames
from pipeline.core.digest import fingerprint
from pipeline.core.errors import NothingFoundError
from pipeline.core.names import class_key, counted, first_few, printable
from pipeline.core.progress import Progress
from pipeline.detectors import Device, Model
from pipeline.detectors.selection import keep_classes
from pipeline.inputs.sources import Input, group_sources, no_images
from pipeline.report.page import write_report
from pipeline.results import Output
from pipeline.results.history import recent_runs
from pipeline.results.reading import LabelledImage
from pipeline.results.runs import Run
from pipeline.training.dataset import Dataset
from pipeline.training.lessons import FOUND_SCORE, LEAST_SCORE, Lessons, choose_cuts
from pipeline.training.sampling import Candidate, candidates_in, draw_sample, sources_to_sample
from pipeline.workflows.detect import UnfinishedError
from pipeline.workflows.detect_settings import DetectSettings
from pipeline.workflows.training_folder import claim_output
from pipeline.workflows.updating import label, start_run

_MOST_RESUMES = 100


class Showing(NamedTuple):
    """How a model did on people's labels."""

    model: str
    mean_ap: float | None
    images_per_second: float | None


@dataclass(frozen=True, kw_only=True)
class Teaching:
    """Runs `detect` into folders under `dest`. It needs Ray to be connected."""

    teacher: Model
    dest: str
    sample: int
    seed: int
    every_class: bool  # whether the user named the classes, so that each must be found
    device: Device
    verbose: bool
    progress: Progress

    def lessons(self, inputs: Sequence[Input]) -> list[tuple[Input, Lessons | None]]:
        """What to learn from the training input, and what to validate against, if there is one."""
        drawn = self._draw(inputs[0])
        found, images = self._ask_teacher(inputs[0], drawn, "teacher")
        cuts, label_names = choose_cuts(images), {n for c in drawn for n in c.classes or ()}
        classes = self._classes(images, cuts, label_names)
        lessons = Lessons.of(images, cuts, classes, label_names)
        self._describe(lessons, cuts)
        results: list[tuple[Input, Lessons | None]] = [(found, lessons)]
        for validation in inputs[1:]:
            drawn = self._draw(validation)
            if any(candidate.classes is not None for candidate in drawn):
                results.append((validation, None))
            else:
                found, images = self._ask_teacher(validation, drawn, "teacher-val")
                results.append((found, Lessons.of(images, cuts, classes, ())))
        return results

    def present(
        self, student: Model, found: Input, validation: Dataset
    ) -> tuple[dict[str, Showing], str]:
        """Both models' figures, if people labelled `validation`; and a page of boxes."""
        found = replace(found, only=frozenset(record.image for record in validation.records))
        self.progress.say("Labelling the validation images with the student.")
        runs = {"student": self._detect(student, found, "student")}
        page = write_report(runs["student"].output)
        if validation.lessons:
            return {}, page
        self.progress.say("And with the teacher.")
        teacher = keep_classes(
            self.teacher, [n for n in student.classes if n in self.teacher.classes]
        )
        runs = {"teacher": self._detect(teacher, found, "teacher-val"), **runs}
        return {role: _showing(run) for role, run in runs.items()}, page

    def _draw(self, found: Input) -> list[Candidate]:
        from pipeline.distributed.datasets import map_on_cluster

        groups = list(group_sources(sources_to_sample(found.sources, self.sample, self.seed)))
        listed = partial(candidates_in, labels=found.labels, most=self.sample, seed=self.seed)
        self.progress.start("Drawing a sample", len(groups))
        candidates: list[Candidate] = []
        for own in map_on_cluster(listed, groups, self.progress):
            candidates = draw_sample(candidates + own, self.sample)
            self.progress.advance(1, len(own))
        if not candidates:
            raise no_images(found.root)
        return candidates

    def _ask_teacher(
        self, found: Input, drawn: Sequence[Candidate], name: str
    ) -> tuple[Input, list[LabelledImage]]:
        wanted = {candidate.source for candidate in drawn}
        sources = [source for source in found.sources if printable(source.name) in wanted]
        found = replace(found, sources=sources, only=frozenset(c.image for c in drawn))
        self.progress.say(
            f"{self.teacher.id} labels {counted(len(drawn), 'image')} into {self.dest}/{name}."
        )
        output = self._detect(self.teacher, found, name, min_score=LEAST_SCORE).output
        write_report(output)
        return found, list(Output(output).images())

    def _detect(
        self, model: Model, found: Input, name: str, min_score: float = DetectSettings.min_score
    ) -> Run:
        output = claim_output(self.dest, name, fingerprint(model.id, sorted(found.only or ())))
        settings = DetectSettings(
            model=model,
            min_score=min_score,
            device=self.device,
            max_error_share=1,  # unreadable images are left out and counted, as in any training
            verbose=self.verbose,
        )
        run = start_run("detect", [found.root], output, settings)
        label(run, found, model, settings, self.progress)
        if run.problems:
            raise UnfinishedError(run)
        return run

    def _classes(
        self, images: Sequence[LabelledImage], cuts: dict[str, float], label_names: set[str]
    ) -> list[str]:
        """The teacher's classes that it found, or that people labelled."""
        names = ClassNames.of(self.teacher.classes)
        shown = {class_key(name) for name in [*cuts, *map(names.name_of, label_names)]}
        classes = [name for name in self.teacher.classes if class_key(name) in shown]
        missing = [name for name in self.teacher.classes if name not in classes]
        if not classes or (missing and self.every_class):
            raise NothingFoundError(
                f"The teacher never found {first_few(missing)} in {counted(len(images), 'image')}: "
                f"no box scores {FOUND_SCORE}. Describe it in other words, as in "
                '--find "van=a white delivery van", raise --sample if it is rare, or leave it out. '
                f"{self.dest}/teacher/report.html shows what it did find."
            )
        if missing:
            self.progress.say(
                f"Left out, since the teacher never found them: {first_few(missing)}."
            )
        return classes

    def _describe(self, lessons: Lessons, cuts: dict[str, float]) -> None:
        counts = Counter(
            (found.class_name, found.difficult)
            for objects in lessons.objects.values()
            for found in objects
        )
        for name, cut in sorted(cuts.items()):
            self.progress.say(
                f"{name}: {counted(counts[name, False], 'box')} from a score of {cut:.2f}, "
                f"and {counts[name, True]:,} doubtful ones below it."
            )


def _showing(run: Run) -> Showing:
    # A resumed run may have had nothing left to do, so the rate is that of the fullest one.
    runs = recent_runs(run.output, _MOST_RESUMES)
    fullest = max(runs, key=lambda row: row["images"])
    return Showing(fullest["model"], run.mean_ap(), fullest["images_per_second"])
