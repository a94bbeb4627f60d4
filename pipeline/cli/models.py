"""The `models` commands."""

from typing import Annotated

import typer

from pipeline.cli import options as o
from pipeline.cli.options import argument, given, option
from pipeline.cli.terminal import show, showing_progress

Registry = Annotated[str, argument("A folder or s3:// prefix of model versions.", "REGISTRY")]


def list_models(
    registry: Annotated[
        str | None, argument("A folder or s3:// prefix of model versions.", "REGISTRY")
    ] = None,
    config: o.Config = None,
) -> None:
    """Show a registry's versions, or else the built-in models."""
    from pipeline.cli.summaries import show_table

    show_table(_version_rows(registry) if registry else _built_in_rows())


def _version_rows(registry: str) -> list[list[object]]:
    from pipeline.cli.summaries import percent
    from pipeline.workflows.promote import existing_registry

    store = existing_registry(registry)
    current = store.current()
    rows: list[list[object]] = [["model", "version", "promoted", "mAP", "images", ""]]
    for version in store.versions():
        figures = [percent(version.map), version.images, "current" * (version == current)]
        rows.append([version.model, version.number, version.promoted_at, *figures])
    return rows


def _built_in_rows() -> list[list[object]]:
    from pipeline.cli.summaries import percent
    from pipeline.detectors.catalogue import open_model
    from pipeline.detectors.coco import coco_card
    from pipeline.yolov1.files import bundled_names, open_model_file

    rows: list[list[object]] = [["name", "id", "input", "classes", "held-out VOC mAP"]]
    for card in [*(open_model_file(name).card for name in bundled_names()), coco_card()]:
        model, accuracy = open_model(card.name), percent(card.accuracy.get("int8"))
        rows.append([card.name, model.id, model.input_size, len(model.classes), accuracy])
    return rows


def fetch(
    model: Annotated[
        str | None, typer.Argument(help="Any model; by default the built-in ones.", metavar="M")
    ] = None,
    find: o.Find = [],
    trunk: Annotated[
        str | None, option("Copy DETR's weights from this folder, not from the hub.", "FOLDER")
    ] = None,
    config: o.Config = None,
) -> None:
    """Download a model's weights now, so that later runs need not reach the hub."""
    from pipeline.detectors.catalogue import open_model
    from pipeline.storage.cache import cache_folder
    from pipeline.yolov1.trunk import fetch_trunk

    if trunk or not (model or find):
        show(f"The trunk is at {fetch_trunk(trunk)}")
    if model or find:
        opened = open_model(model, find=",".join(find) or None)
        with showing_progress() as progress:
            opened.pin(progress)
        show(f"{opened.id} is in {cache_folder('models')}")


def import_model(
    cfg: Annotated[str, argument("A Darknet YOLOv1 .cfg file.", "CFG")],
    weights: Annotated[str, argument("Its .weights file.", "WEIGHTS")],
    dest: Annotated[str, argument("The model file to write.", "DEST")],
    classes: Annotated[
        str | None, option("Class names, one a line; by default VOC's.", "FILE")
    ] = None,
    calibrate: Annotated[str | None, option("Images to calibrate int8 on.", "INPUT")] = None,
    config: o.Config = None,
) -> None:
    """Convert a Darknet YOLOv1 model."""
    arguments = given(locals())
    from pipeline.cli.summaries import show_model
    from pipeline.workflows.models import import_darknet

    show_model(import_darknet(**arguments), dest)


def promote(
    registry: Registry,
    candidate: Annotated[str | None, argument("Any model that detect takes.", "CANDIDATE")] = None,
    find: o.Find = [],
    classes: o.Classes = [],
    tile: o.Tile = None,
    val: Annotated[str | None, option("Labelled images to compare the models on.", "INPUT")] = None,
    labels: o.Labels = None,
    split: o.Split = None,
    class_names: o.ClassNames = [],
    target_precision: Annotated[
        float | None, option("Fit thresholds for this; by default as the current version did.", "P")
    ] = None,
    device: o.Device = "auto",
    precision: o.Precision = "auto",
    workers: o.Workers = None,
    verbose: o.Verbose = False,
    config: o.Config = None,
) -> None:
    """Make CANDIDATE current, unless it is worse than the current one."""
    arguments = given(locals())
    from pipeline.cli.summaries import percent
    from pipeline.workflows.promote import promote

    with showing_progress() as progress:
        version = promote(**arguments, progress=progress)
    scored = (
        f", with {percent(version.map)} mAP on {version.images:,} images" if version.images else ""
    )
    show(f"Version {version.number} is current: {version.model}{scored}.")
    if version.gain:
        change, low, high = (f"{100 * value:+.1f}" for value in version.gain)
        show(f"Against the version before: {change} mAP (95% interval {low} to {high}).")


def rollback(registry: Registry, config: o.Config = None) -> None:
    """Undo the last promotion."""
    from pipeline.workflows.promote import rollback

    with showing_progress() as progress:
        version = rollback(registry, progress=progress)
    show(f"Version {version.number} is current again: {version.model}.")
