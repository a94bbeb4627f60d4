"""The `models` commands."""

from typing import Annotated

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
    """Show a registry's versions, or else the bundled models."""
    from pipeline.cli.summaries import percent, show_table
    from pipeline.workflows.promote import existing_registry
    from pipeline.yolov1.files import bundled_names, open_model_file

    rows: list[list[object]]
    if registry:
        store = existing_registry(registry)
        rows, current = [["model", "version", "promoted", "mAP", "images", ""]], store.current()
        for v in store.versions():
            rows.append(
                [
                    v.model,
                    v.number,
                    v.promoted_at,
                    percent(v.map),
                    v.images,
                    "current" * (v == current),
                ]
            )
    else:
        rows = [["name", "id", "input", "classes", "held-out mAP"]]
        for model in map(open_model_file, bundled_names()):
            accuracy = percent(model.card.accuracy.get("int8"))
            rows.append(
                [
                    model.card.name,
                    model.id,
                    model.spec.input_size,
                    len(model.spec.classes),
                    accuracy,
                ]
            )
    show_table(rows)


def fetch(
    trunk: Annotated[
        str | None, option("Copy it from this folder, not from the hub.", "FOLDER")
    ] = None,
    config: o.Config = None,
) -> None:
    """Get the bundled models' trunk now, so that later runs need no network."""
    from pipeline.yolov1.trunk import fetch_trunk

    show(f"The trunk is at {fetch_trunk(trunk)}")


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
    candidate: Annotated[
        str, argument("A bundled name, model file or training folder.", "CANDIDATE")
    ],
    val: Annotated[str | None, option("Labelled images to compare the models on.", "INPUT")] = None,
    labels: o.Labels = None,
    split: o.Split = None,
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


def rollback(registry: Registry, config: o.Config = None) -> None:
    """Undo the last promotion."""
    from pipeline.workflows.promote import rollback

    with showing_progress() as progress:
        version = rollback(registry, progress=progress)
    show(f"Version {version.number} is current again: {version.model}.")
