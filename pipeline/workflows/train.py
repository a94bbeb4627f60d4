"""`lookonce train`."""

from collections import Counter
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

from pipeline import storage
from pipeline.core.errors import UsageError
from pipeline.core.names import counted
from pipeline.core.progress import SILENT, Progress
from pipeline.detectors import Device
from pipeline.inputs.sources import Input, find_input, group_sources
from pipeline.storage import parquet
from pipeline.storage.documents import read_document, write_document
from pipeline.storage.files import PathLike
from pipeline.storage.lease import STATE_FOLDER, exclusive
from pipeline.storage.registry import MODEL_FILE
from pipeline.training.dataset import (
    Dataset,
    hold_out,
    refuse_overlap,
    refuse_shared_labels,
    survey,
)
from pipeline.training.history import TRAINING_IMAGES, checkpoint_uri
from pipeline.training.settings import TrainSettings
from pipeline.workflows.places import lasting_folder
from pipeline.yolov1.files import ModelFile, open_model_file

FORMAT_VERSION = 1
DEFAULT_CACHE_GB = 20.0


@dataclass(frozen=True)
class TrainResult:
    dest: str
    model: ModelFile
    remarks: Counter[str]


def train(
    input: PathLike,
    dest: PathLike,
    *,
    val: PathLike | None = None,
    labels: PathLike | None = None,
    val_labels: PathLike | None = None,
    split: str | None = None,
    val_split: str | None = None,
    from_model: PathLike | None = None,
    device: Device = "auto",
    workers: int | None = None,
    cache_gb: float = DEFAULT_CACHE_GB,
    verbose: bool = False,
    progress: Progress = SILENT,
    **options: Any,
) -> TrainResult:
    """Train a model on labelled images, or resume doing so. `options` are `TrainSettings`."""
    settings, folder = TrainSettings(**options), lasting_folder(dest)
    parent = open_model_file(from_model) if from_model else None
    if parent and (settings.architecture or settings.input_size or settings.stride):
        raise UsageError(
            "--from keeps that model's architecture, input size and stride. Leave those out."
        )
    inputs = [find_input(input, labels=labels, split=split, skip=folder)]
    if val or val_split:
        inputs.append(
            find_input(val or input, labels=val_labels or labels, split=val_split, skip=folder)
        )

    from pipeline.distributed.cluster import connected
    from pipeline.distributed.datasets import ray_failures_explained
    from pipeline.distributed.pools import measure_capacity, training_pool
    from pipeline.distributed.training import train_on_cluster
    from pipeline.training.plan import plan_training

    remarks: Counter[str] = Counter()
    with exclusive(folder, progress) as lease, connected(verbose), ray_failures_explained(verbose):
        datasets = [_survey(found, settings, remarks, progress) for found in inputs]
        refuse_shared_labels(datasets)
        training, validation = _divide(datasets, everything_else=not (val or split))
        identity = {
            **asdict(settings),
            "from": parent and parent.id,
            "training images": training.version,
            "validation images": validation.version,
        }
        _claim(folder, identity)
        if storage.stat(f"{folder}/{MODEL_FILE}"):
            progress.say("This training has already finished.")
        else:
            pool = training_pool(measure_capacity(), device, workers)
            plan = plan_training(
                folder,
                lease,
                training,
                validation,
                settings,
                parent,
                pool.size,
                int(cache_gb * 1e9),
            )
            _list_images(folder, training, validation)
            fed = (
                f"{counted(plan.caching.views, 'cached view')} each" if plan.caching else "streamed"
            )
            spec = plan.start.spec
            progress.say(
                f"Training on {counted(len(training), 'image')} ({fed}), validating on "
                f"{len(validation):,}: {counted(len(spec.classes), 'class')}, "
                f"a {spec.grid} by {spec.grid} grid, "
                f"{counted(plan.schedule.epochs, 'epoch')}, "
                f"{counted(pool.size, pool.device + ' worker')}."
            )
            train_on_cluster(plan, pool, progress)
        storage.delete([checkpoint_uri(folder)])
    return TrainResult(folder, open_model_file(folder), remarks)


def _survey(
    found: Input, settings: TrainSettings, remarks: Counter[str], progress: Progress
) -> Dataset:
    from pipeline.distributed.datasets import map_on_cluster

    groups, records = list(group_sources(found.sources)), []
    progress.start("Checking images", len(groups))
    check = partial(survey, labels=found.labels, accept_model_labels=settings.accept_model_labels)
    for usable, left_out in map_on_cluster(check, list(enumerate(groups))):
        records += usable
        remarks.update(left_out)
        progress.advance(1, len(usable))
    remarks.update(found.remarks)
    dataset = Dataset(groups, found.labels, sorted(records, key=lambda record: record.group))
    if not dataset.classes:
        raise UsageError(
            f"No image under {found.root} has a labelled object. Put VOC, COCO or YOLO labels "
            "with the images, or name them with --labels."
        )
    return dataset


def _divide(datasets: list[Dataset], everything_else: bool) -> tuple[Dataset, Dataset]:
    if len(datasets) == 1:
        return hold_out(datasets[0])
    training, validation = datasets
    if everything_else:  # --val-split alone trains on the rest of the input
        held = {record.image for record in validation.records}
        training = training.only(record for record in training.records if record.image not in held)
    if not training:
        raise UsageError("--val-split leaves no images to train on. Pick a smaller split.")
    refuse_overlap(training, validation)
    return training, validation


def _claim(folder: str, identity: dict[str, Any]) -> None:
    """Resume only the very same training, and never write over another model."""
    uri = f"{folder}/{STATE_FOLDER}/training.json"
    has_results = storage.stat(checkpoint_uri(folder)) or storage.stat(f"{folder}/{MODEL_FILE}")
    if not has_results:
        write_document(uri, FORMAT_VERSION, identity)
        return
    held = read_document(uri, FORMAT_VERSION) if storage.stat(uri) else {}
    if changed := [
        name.replace("_", " ") for name, value in identity.items() if held.get(name) != value
    ]:
        raise UsageError(
            f"{folder} holds another training (it differs in: {', '.join(changed)}). "
            "Give a new folder, or repeat that training's settings to resume it."
        )


def _list_images(folder: str, training: Dataset, validation: Dataset) -> None:
    records = [*training.records, *validation.records]
    columns = {
        "image": [record.image for record in records],
        "content_hash": [record.hash for record in records],
        "split": ["train"] * len(training) + ["val"] * len(validation),
    }
    parquet.write_table(f"{folder}/images/images.parquet", parquet.build(TRAINING_IMAGES, columns))
