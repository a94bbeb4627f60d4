"""`lookonce models promote` and `rollback`."""

import shutil
from datetime import UTC, datetime
from typing import Any

from pipeline import storage
from pipeline.core.digest import fingerprint
from pipeline.core.errors import UsageError
from pipeline.core.names import counted, first_few
from pipeline.core.progress import SILENT, Progress
from pipeline.inputs.sources import find_input
from pipeline.metrics.ap import mean_ap
from pipeline.metrics.comparison import regressions
from pipeline.results.ledger import Ledger
from pipeline.results.scoring import stored_ranking
from pipeline.storage.files import PathLike
from pipeline.storage.lease import check_held, exclusive
from pipeline.storage.registry import Registry, Version
from pipeline.workflows.calibrate import fit_from_output
from pipeline.workflows.detect import detect
from pipeline.workflows.places import lasting_folder
from pipeline.yolov1.files import ModelFile, open_model_file


def promote(
    registry: PathLike,
    candidate: PathLike,
    *,
    val: PathLike | None = None,
    target_precision: float | None = None,
    progress: Progress = SILENT,
    **options: Any,
) -> Version:
    """Make `candidate` current, unless it is worse on `val`. `options` go to `detect`."""
    store, model = Registry(lasting_folder(registry)), open_model_file(candidate)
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

        measured: dict[str, Any] = {}
        number, folder = store.next_place()
        if val:
            rival = open_model_file(current.model_uri) if current else model
            ledger, measured = _judge(model, rival, val, store, progress, options)
        version = Version(
            folder=folder,
            number=number,
            model=model.id,
            promoted_at=datetime.now(UTC).isoformat(timespec="seconds"),
            target_precision=target_precision,
            **measured,
        )
        if version.thresholds_uri and target_precision:
            fit_from_output(ledger, model.id, target_precision).save(version.thresholds_uri)
        with model.path.open("rb") as source, storage.writing(version.model_uri) as copy:
            shutil.copyfileobj(source, copy)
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


def _judge(
    model: ModelFile,
    rival: ModelFile,
    val: PathLike,
    store: Registry,
    progress: Progress,
    options: dict[str, Any],
) -> tuple[Ledger, dict[str, Any]]:
    """The candidate's scored OUTPUT and its figures. A worse candidate is refused."""
    found = find_input(val, labels=options.get("labels"), split=options.get("split"))
    # A folder per state of the images, so that both models are scored on exactly the same ones.
    state = fingerprint(
        [(s.entry.uri, s.entry.version, s.labels_version, s.splits) for s in found.sources]
    )
    seen = model.trained_on() | rival.trained_on()
    ledgers, rankings = {}, {}
    for contestant in {model.id: model, rival.id: rival}.values():
        progress.say(f"Scoring {contestant.id}.")
        output = f"{store.uri}/scores/{state}/{contestant.id}"
        detect(val, output, model=contestant, progress=progress, **options)
        ledgers[contestant.id] = Ledger(output)
        rankings[contestant.id] = stored_ranking(
            ledgers[contestant.id], contestant.id, without=seen
        )

    ranking = rankings[model.id]
    if not any(len(own.truth_images) for own in ranking.classes.values()):
        raise UsageError(
            f"{val} has no labelled objects of the candidate's classes on "
            "images that neither model "
            "was trained on. Give other images as --val."
        )
    if worse := regressions(ranking, rankings[rival.id]):
        raise UsageError(
            f"{model.id} was not promoted: on {counted(ranking.images, 'image')} it is worse than "
            f"{rival.id} {first_few(worse)}."
        )
    return ledgers[model.id], {"map": mean_ap(ranking), "images": ranking.images}
