"""`lookonce train`."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial

from pipeline import storage
from pipeline.core.errors import UsageError
from pipeline.core.progress import SILENT, Progress
from pipeline.detectors import Device, Model
from pipeline.detectors.catalogue import ModelLike, open_model, open_yolov1
from pipeline.inputs.finding import find_input
from pipeline.inputs.sources import Input, group_sources
from pipeline.storage.files import PathLike
from pipeline.storage.lease import exclusive
from pipeline.storage.registry import MODEL_FILE
from pipeline.training.choices import choose_settings, fixed_settings
from pipeline.training.dataset import Dataset
from pipeline.training.division import divide, refuse_shared_labels
from pipeline.training.history import checkpoint_uri
from pipeline.training.lessons import Lessons
from pipeline.training.sampling import DEFAULT_SAMPLE
from pipeline.training.settings import HeadName, RecipeName, TrainSettings
from pipeline.training.survey import survey
from pipeline.workflows import training_folder
from pipeline.workflows.places import lasting_folder, require_lasting_input
from pipeline.workflows.teach import Showing, Teaching
from pipeline.yolov1.files import ModelFile, open_model_file
from pipeline.yolov1.spec import ModelCard

DEFAULT_CACHE_GB = 20.0


@dataclass(frozen=True)
class TrainResult:
    dest: str
    model: ModelFile
    remarks: Counter[str]
    #: The `teacher` and the `student`, if there are labelled validation images.
    comparison: dict[str, Showing] = field(default_factory=dict)
    page: str | None = None  # of a student's boxes


def train(
    input: PathLike,
    dest: PathLike,
    *,
    labels: PathLike | None = None,
    split: str | None = None,
    val: PathLike | None = None,
    val_labels: PathLike | None = None,
    val_split: str | None = None,
    find: str | Sequence[str] | None = None,
    teacher: ModelLike | None = None,
    classes: str | Sequence[str] | None = None,
    sample: int = DEFAULT_SAMPLE,
    fps: float = 1.0,
    image_column: str | None = None,
    from_model: ModelLike | None = None,
    recipe: RecipeName | None = None,
    architecture: str | None = None,
    input_size: int | None = None,
    stride: int | None = None,
    head: HeadName | None = None,
    ensemble: int | None = None,
    tile: int | None = None,
    epochs: int | None = None,
    batch_size: int | None = None,
    learning_rate: float | None = None,
    unfreeze: int | None = None,
    views: int | None = None,
    cache_gb: float = DEFAULT_CACHE_GB,
    pretrained: bool = True,
    accept_model_labels: bool = False,
    name: str | None = None,
    head_only: bool = False,
    seed: int = 0,
    device: Device = "auto",
    workers: int | None = None,
    verbose: bool = False,
    progress: Progress = SILENT,
) -> TrainResult:
    """Train a YOLOv1 on labelled images or on a teacher's boxes, or resume doing so.

    The keywords are the flags of `lookonce train`. Those left at None are chosen from the data.
    """
    given = locals()
    asked = TrainSettings(**{key: given[key] for key in asdict(TrainSettings())})
    folder, parent = lasting_folder(dest), _open_parent(from_model, asked)
    master = _open_teacher(teacher, find, classes, tile, sample)
    tile = (tile if tile is not None else parent and parent.card.tile) or 0
    if master:
        require_lasting_input(input)
    read = partial(find_input, skip=folder, fps=fps, image_column=image_column)
    inputs = [read(input, labels=labels, split=split)]
    if val or val_split:
        inputs.append(read(val or input, labels=val_labels or labels, split=val_split))
    identity = asdict(asked) | {"from": parent and parent.id, "teacher": master and master.id}
    teaching = master and Teaching(
        teacher=master,
        dest=folder,
        sample=sample,
        seed=seed,
        every_class=bool(find or classes),
        device=device,
        verbose=verbose,
        progress=progress,
    )

    from pipeline.distributed.cluster import connected
    from pipeline.distributed.datasets import ray_failures_explained
    from pipeline.distributed.training import gather_pool, train_on_cluster

    listings = inputs if val else inputs[:1]  # two splits of one INPUT skip the same files
    remarks = sum((found.remarks for found in listings), Counter[str]())
    with exclusive(folder, progress) as lease, connected(verbose), ray_failures_explained(verbose):
        training_folder.refuse_other_training(folder, identity)
        taught = teaching.lessons(inputs) if teaching else [(found, None) for found in inputs]
        datasets = [_survey(*pair, asked, tile, remarks, progress) for pair in taught]
        refuse_shared_labels(datasets)
        training, validation = divide(datasets, everything_else=not (val or split))
        identity |= {"training images": training.version, "validation images": validation.version}
        training_folder.refuse_other_training(folder, identity)

        if storage.stat(f"{folder}/{MODEL_FILE}"):
            progress.say("This training has already finished.")
        else:
            from pipeline.training.plan import plan_training

            training_folder.list_images(folder, training, validation)
            training, validation = training.with_tiles(tile), validation.with_tiles(tile)
            pool = gather_pool(device, workers, progress)
            settings = training_folder.settings_begun_with(
                folder, partial(fixed_settings, asked, training, parent)
            ) or choose_settings(
                asked, training, parent, on_gpu=pool.device == "cuda", for_speed=bool(master)
            )
            card = _card(name or storage.name_of(folder), master)
            limit = int(cache_gb * 1e9)
            plan = plan_training(
                folder, lease, training, validation, settings, parent, card, pool.size, limit
            )
            training_folder.record_training(folder, identity, settings)
            progress.say(plan.describe(pool.size, pool.device))
            train_on_cluster(plan, pool, progress)
        storage.delete([checkpoint_uri(folder)])
        result = TrainResult(folder, open_model_file(folder), remarks)
        if teaching:
            comparison, page = teaching.present(open_model(result.model), taught[-1][0], validation)
            result = replace(result, comparison=comparison, page=page)
    return result


def _open_parent(model: ModelLike | None, asked: TrainSettings) -> ModelFile | None:
    if not model:
        return None
    if asked.architecture or asked.input_size or asked.stride or asked.head or asked.ensemble:
        raise UsageError(
            "--from keeps that model's architecture, input size, stride and heads. Leave those out."
        )
    return open_yolov1(model, "train --from", "To learn from it, give it as --teacher.")


def _open_teacher(
    teacher: ModelLike | None,
    find: str | Sequence[str] | None,
    classes: str | Sequence[str] | None,
    tile: int | None,
    sample: int,
) -> Model | None:
    if sample < 2:
        raise UsageError(f"--sample is {sample}. It must be at least 2.")
    if teacher is not None or find is not None:
        return open_model(teacher, find=find, classes=classes, tile=tile)
    if classes is not None:
        raise UsageError(
            "--classes picks among a teacher's classes. Add --teacher, or leave it out."
        )
    return None


def _card(name: str, teacher: Model | None) -> ModelCard:
    if not teacher:
        return ModelCard(name=name)
    pairs = (prompt.partition("=") for prompt in teacher.portable().find or ())
    prompts = {label: description or label for label, _, description in pairs}
    return ModelCard(name=name, teacher=teacher.id, prompts=prompts)


def _survey(
    found: Input,
    lessons: Lessons | None,
    settings: TrainSettings,
    tile: int,
    remarks: Counter[str],
    progress: Progress,
) -> Dataset:
    from pipeline.distributed.datasets import map_on_cluster

    groups, records = list(group_sources(found.sources)), []
    progress.start("Checking images", len(groups))
    check = partial(
        survey,
        labels=found.labels,
        accept_model_labels=settings.accept_model_labels,
        lessons=lessons,
        tile=tile,
    )
    for usable, left_out, account in map_on_cluster(check, list(enumerate(groups)), progress):
        records += usable
        remarks.update(left_out)
        found.account.add(account)
        progress.advance(1, len(usable))
    dataset = Dataset(groups, found.labels, sorted(records, key=lambda r: r.group), lessons)
    notes = " ".join(found.describe_labels())
    if not dataset.objects and not lessons:
        raise UsageError(
            f"No image under {found.root} has a usable box. Put VOC, COCO or YOLO labels with the "
            f"images, name them with --labels, or train without labels by --find. {notes}".strip()
        )
    if notes:
        progress.say(notes)
    return dataset
