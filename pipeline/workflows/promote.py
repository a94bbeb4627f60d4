"""`lookonce models promote` and `rollback`."""

from collections.abc import Mapping
from dataclasses import replace
from datetime import UTC, datetime

from pipeline import storage
from pipeline.core.classes import names_known_to
from pipeline.core.digest import fingerprint
from pipeline.core.errors import UsageError
from pipeline.core.names import counted, first_few
from pipeline.core.progress import SILENT, Progress
from pipeline.detectors import Device, Model, Precision
from pipeline.detectors.catalogue import ModelLike, Names, open_model, open_version
from pipeline.detectors.registered import store_model
from pipeline.detectors.selection import unselected
from pipeline.inputs.finding import find_input
from pipeline.metrics.ap import mean_ap
from pipeline.metrics.comparison import ENOUGH_IMAGES, compare_rankings
from pipeline.metrics.ranking import Ranking
from pipeline.results import Output
from pipeline.storage.files import PathLike
from pipeline.storage.lease import check_held, exclusive
from pipeline.storage.registry import Registry, Version
from pipeline.workflows.calibrate import fit_from_output
from pipeline.workflows.detect import detect_with
from pipeline.workflows.detect_settings import DetectSettings
from pipeline.workflows.places import lasting_folder


def promote(
    registry: PathLike,
    candidate: ModelLike | None = None,
    *,
    find: Names | None = None,
    classes: Names | None = None,
    tile: int | None = None,
    val: PathLike | None = None,
    labels: PathLike | None = None,
    split: str | None = None,
    class_names: Mapping[str, str] | None = None,
    target_precision: float | None = None,
    device: Device = "auto",
    precision: Precision = "auto",
    workers: int | None = None,
    verbose: bool = False,
    progress: Progress = SILENT,
) -> Version:
    """Make `candidate` the current version, unless it is worse than that one on `val`."""
    if candidate is None and find is None:
        raise UsageError("Name the CANDIDATE, or give --find.")
    store = Registry(lasting_folder(registry))
    model = open_model(candidate, find=find, classes=classes, tile=tile)

    def score(contestant: Model, val: PathLike, scores: str) -> Output:
        progress.say(f"Scoring {contestant.id}.")
        names = class_names or {}
        if contestant is not model:  # the current model may lack a class that the candidate adds
            names = names_known_to(unselected(contestant).classes, names)
        settings = DetectSettings(
            model=contestant,
            labels=labels,
            split=split,
            class_names=names,
            device=device,
            precision=precision,
            workers=workers,
            verbose=verbose,
        )
        return Output(detect_with(settings, val, f"{scores}/{contestant.id}", progress).output)

    with exclusive(store.uri, progress) as lease:
        current = store.current()
        target_precision = target_precision or (current.target_precision if current else None)
        if current and (current.model, current.target_precision) == (model.id, target_precision):
            progress.say(f"{model.id} is already current.")
            return current
        if not val and (current or target_precision):
            raise UsageError(
                "Promotion needs labelled images to judge the candidate on. Add --val."
            )

        number, folder = store.next_place()
        version = Version(
            folder=folder,
            number=number,
            model=model.id,
            promoted_at=datetime.now(UTC).isoformat(timespec="seconds"),
            target_precision=target_precision,
        )
        if val:
            scores = f"{store.uri}/scores/{_state_of(val, labels, split)}"
            rival = open_version(current) if current and current.model != model.id else None
            seen = model.trained_on() | (rival.trained_on() if rival else set())
            scored = score(model, val, scores)
            ranking = scored.ranking(model.id, without=seen)
            _require_enough(ranking, val, deciding=rival is not None)
            version = replace(version, map=mean_ap(ranking), images=ranking.images)
            if rival:
                theirs = score(rival, val, scores).ranking(rival.id, without=seen)
                version = replace(version, gain=_gain(model, ranking, rival, theirs))
            if version.thresholds_uri and target_precision:
                fit_from_output(scored, model.id, target_precision).save(version.thresholds_uri)
        version = store_model(model, version)
        check_held(lease)
        store.commit(version)
    return version


def rollback(registry: PathLike, *, progress: Progress = SILENT) -> Version:
    store = existing_registry(registry)
    with exclusive(store.uri, progress):
        return store.roll_back()


def existing_registry(path: PathLike) -> Registry:
    store = Registry(storage.resolve(path))
    if store.current() is None:
        raise UsageError(f"{path} is not a registry. Start one with `lookonce models promote`.")
    return store


def _state_of(val: PathLike, labels: PathLike | None, split: str | None) -> str:
    """Changes with the images and their labels, so both models are scored on the very same."""
    found = find_input(val, labels=labels, split=split)
    return fingerprint(
        [(s.entry.uri, s.entry.version, s.labels_version, s.splits) for s in found.sources]
    )


def _require_enough(ranking: Ranking, val: PathLike, deciding: bool) -> None:
    if not any(len(own.truth_images) for own in ranking.classes.values()):
        raise UsageError(
            f"{val} has no labelled objects of the candidate's classes on images that neither "
            "model was trained on. Give other images as --val."
        )
    if deciding and ranking.images < ENOUGH_IMAGES:
        raise UsageError(
            f"{val} has {counted(ranking.images, 'labelled image')} that neither model was "
            f"trained on, which is too few to decide. Give at least {ENOUGH_IMAGES} as --val."
        )


def _gain(model: Model, ours: Ranking, rival: Model, theirs: Ranking) -> list[float] | None:
    """The change in mAP and its interval. A candidate that is surely worse is refused."""
    if (comparison := compare_rankings(ours, theirs)) is None:
        return None
    if worse := comparison.regressions():
        raise UsageError(
            f"{model.id} was not promoted: on {counted(ours.images, 'image')} it is worse than "
            f"{rival.id} {first_few(worse)}."
        )
    return [comparison.mean.change, *comparison.mean.interval()]
