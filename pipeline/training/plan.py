"""Every decision of a training run, made once on the driver and handed to each worker."""

import hashlib
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from pipeline.core.digest import fingerprint
from pipeline.core.errors import UsageError
from pipeline.core.names import class_key, counted
from pipeline.detectors import INT8_GRAPH_VERSION
from pipeline.detectors.quantise import CALIBRATION_IMAGES
from pipeline.training.choices import are_few, is_dense, is_gentle
from pipeline.training.dataset import Dataset
from pipeline.training.features import VIEWS_VERSION
from pipeline.training.initial import extended_network, new_network
from pipeline.training.loop import Schedule
from pipeline.training.recipes import RECIPES
from pipeline.training.settings import DEFAULT_INPUT_SIZE, TrainSettings
from pipeline.yolov1.files import ModelFile, read_model_file
from pipeline.yolov1.networks import Network
from pipeline.yolov1.spec import ModelCard
from pipeline.yolov1.weights import save_network

_LEAST_IMAGES, _LEAST_OBJECTS = 50, 200  # in a validation set that can choose an epoch
_INT8_IMAGES, _INT8_OBJECTS = 300, 500  # either is enough to measure the loss in int8
_MOST_CAUTION = 8


@dataclass(frozen=True, kw_only=True)
class Caching:
    key: str  # identifies the trunk and the views
    views: int
    bytes_needed: int
    limit: int


@dataclass(frozen=True, kw_only=True)
class TrainPlan:
    dest: str
    lease: str
    start: ModelFile
    train: Dataset
    validation: Dataset
    schedule: Schedule
    caching: Caching | None  # None streams
    fine_tunes: bool

    @property
    def chooses_epoch(self) -> bool:
        """On a small validation set, the best of many epochs is only the luckiest."""
        return len(self.validation) >= _LEAST_IMAGES and self.validation.objects >= _LEAST_OBJECTS

    @property
    def caution(self) -> float:
        """What a new student's odds are divided by, once it is trained.

        It has seen few scenes, and is too sure of what it finds in others. The more of a collection
        is empty, the more those false alarms cost.
        """
        if not self.train.lessons or self.fine_tunes or self.schedule.recipe != "tuned":
            return 1
        showing = sum(bool(record.sizes) for record in self.train.records)
        return min(1 + 3 * (len(self.train) - showing) / showing, _MOST_CAUTION)

    @property
    def calibration_images(self) -> Dataset:
        return self.train.first_by_content(CALIBRATION_IMAGES)

    @property
    def int8_top_up(self) -> Dataset:
        """Training images on which to compare int8 with fp32, where too few validate."""
        lacking = (_INT8_OBJECTS - self.validation.objects) * len(self.train) // self.train.objects
        count = min(lacking, _INT8_IMAGES - len(self.validation))
        return self.train.first_by_content(count).without_tiles()

    @property
    def by_agreement(self) -> bool:
        return any(record.model_labelled for record in self.validation.records)

    @property
    def measure(self) -> str:
        return "agreement" if self.by_agreement else "mAP"

    def describe(self, workers: int, device: str) -> str:
        spec, schedule, images = self.start.spec, self.schedule, self.train
        kind = "pyramid" if "head_blocks" in spec.architecture else "plain"
        heads = counted(spec.ensemble, f"{kind} head")
        fed = f"{counted(self.caching.views, 'cached view')} each" if self.caching else "streamed"
        trunk = (
            f"{counted(schedule.unfreeze, 'trunk stage')} learning"
            if schedule.unfreeze
            else "a frozen trunk"
        )
        return (
            f"Training on {counted(len(images), 'tile' if images.tile else 'image')} ({fed}), "
            f"validating on {len(self.validation):,}: {counted(len(spec.classes), 'class')}, "
            f"{images.objects / len(images):.1f} objects an image, "
            f"the smallest class {images.object_size:.0%} of its side.\n"
            f"Using an input of {spec.input_size} pixels, a {spec.grid} by {spec.grid} grid, "
            f"{heads}, {trunk}, {counted(schedule.epochs, 'epoch')} and "
            f"{counted(workers, device + ' worker')}."
        )


def plan_training(
    dest: str,
    lease: str,
    train: Dataset,
    validation: Dataset,
    settings: TrainSettings,
    parent: ModelFile | None,
    card: ModelCard,
    workers: int,
    cache_limit: int,
) -> TrainPlan:
    """`settings` are those that `choose_settings` gives."""
    assert settings.recipe and settings.views
    torch.manual_seed(settings.seed)
    dense = _is_tuned_pyramid(settings) and is_dense(
        train, settings.input_size or DEFAULT_INPUT_SIZE
    )
    if parent:
        network, pretrained = extended_network(parent, settings.recipe, train.classes), True
    else:
        network, pretrained = new_network(
            settings,
            settings.recipe,
            train.classes,
            train.usual_object_size,
            votes=dense,
            few_images=are_few(train),
        )
    schedule = _schedule(settings, network, pretrained, train, workers, dense)
    is_published = parent.needs_trunk if parent else network.spec.architecture["kind"] == "detr"
    if settings.head_only and (schedule.unfreeze or not pretrained or not is_published):
        raise UsageError("--head-only needs the published detr trunk, frozen. Leave it out.")
    if parent and is_gentle(settings, parent):
        shown = set(map(class_key, train.classes))
        unshown = (n for n, name in enumerate(network.classes) if class_key(name) not in shown)
        schedule = replace(schedule, gentle=True, unshown=tuple(unshown))

    card = replace(card, recipe=settings.recipe, tile=train.tile or None)
    if parent and not schedule.unfreeze:  # the same trunk, so it should round the same way
        card = replace(card, calibration=parent.card.calibration)
    trained_on = (
        train.without_tiles().hashes | train.originals | (parent.trained_on() if parent else set())
    )
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "start.safetensors")
        save_network(str(path), network, card, trained_on, settings.head_only)
        start = read_model_file(path)
        start.pin()
    views = min(settings.views, schedule.epochs)
    stored = views * len(train) + len(validation)
    return TrainPlan(
        dest=dest,
        lease=lease,
        start=start.in_cache(),
        train=train,
        validation=validation,
        schedule=schedule,
        caching=None
        if schedule.unfreeze
        else _caching(network, settings.recipe, views, stored, cache_limit),
        fine_tunes=parent is not None,
    )


def _is_tuned_pyramid(settings: TrainSettings) -> bool:
    return (settings.recipe, settings.head) == ("tuned", "pyramid")


def _schedule(
    settings: TrainSettings,
    network: Network,
    pretrained: bool,
    train: Dataset,
    workers: int,
    dense: bool,
) -> Schedule:
    assert settings.recipe and settings.batch_size and settings.epochs
    if workers > len(train):
        raise UsageError(f"{len(train)} images are too few for {workers} workers. Lower --workers.")
    stages = len(network.stages())
    unfreeze = settings.unfreeze if settings.unfreeze is not None else 0 if pretrained else stages
    per_worker = max(1, min(settings.batch_size, len(train)) // workers)
    usual_rate = RECIPES[settings.recipe].learning_rate(per_worker * workers, pretrained)
    tunes_trunk = settings.recipe == "tuned" and pretrained and unfreeze > 0
    return Schedule(
        recipe=settings.recipe,
        epochs=settings.epochs,
        steps_per_epoch=len(train) // workers // per_worker,
        batch_size=per_worker * workers,
        learning_rate=settings.learning_rate or usual_rate,
        unfreeze=min(stages, unfreeze),
        pretrained=pretrained,
        seed=settings.seed,
        muon=_is_tuned_pyramid(settings) and are_few(train),
        mosaic=tunes_trunk or (dense and are_few(train)),
        balanced=dense and are_few(train),
        moving_average=tunes_trunk,
    )


def _caching(network: Network, recipe: str, views: int, stored: int, limit: int) -> Caching | None:
    spec, (channels, cells) = network.spec, _feature_shape(network)
    needed = stored * channels * (cells + 4)  # a byte each, and a step for each channel
    if needed > limit:
        return None
    trunk = _trunk_hash(network), channels, spec.input_size, spec.grid, spec.resize
    key = fingerprint(trunk, recipe, VIEWS_VERSION, INT8_GRAPH_VERSION)
    return Caching(key=key, views=views, bytes_needed=needed, limit=limit)


@torch.no_grad()
def _feature_shape(network: Network) -> tuple[int, int]:
    """Channels and cells."""
    features = network.trunk(torch.zeros(1, 3, network.input_size, network.input_size))[0]
    return len(features), features[0].numel()


def _trunk_hash(network: Network) -> str:
    digest = hashlib.sha256()
    for values in network.trunk.state_dict().values():
        digest.update(values.numpy().tobytes())
    return digest.hexdigest()
