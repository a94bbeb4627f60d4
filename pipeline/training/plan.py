"""Every decision of a training run, made once on the driver and handed to each worker."""

import hashlib
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch

from pipeline.core.digest import fingerprint
from pipeline.core.errors import UsageError
from pipeline.detectors import INT8_GRAPH_VERSION
from pipeline.storage import name_of
from pipeline.training.dataset import Dataset
from pipeline.training.features import VIEWS_VERSION
from pipeline.training.initial import extended_network, new_network
from pipeline.training.loop import Schedule
from pipeline.training.recipes import RECIPES
from pipeline.training.settings import TrainSettings
from pipeline.yolov1.files import ModelFile, read_model_file
from pipeline.yolov1.networks import Network
from pipeline.yolov1.spec import ModelCard
from pipeline.yolov1.weights import save_network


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


def plan_training(
    dest: str,
    lease: str,
    train: Dataset,
    validation: Dataset,
    settings: TrainSettings,
    parent: ModelFile | None,
    workers: int,
    cache_limit: int,
) -> TrainPlan:
    recipe_name = settings.recipe or (parent and parent.card.recipe) or "tuned"
    recipe = RECIPES[recipe_name]
    torch.manual_seed(settings.seed)
    if parent:
        network, pretrained = extended_network(parent, recipe_name, train.classes), True
    else:
        network, pretrained = new_network(settings, recipe_name, train.classes, train.object_size)

    stages = len(network.stages())
    unfreeze = min(
        stages, settings.unfreeze if settings.unfreeze is not None else 0 if pretrained else stages
    )
    is_published = parent.needs_trunk if parent else network.spec.architecture["kind"] == "detr"
    if settings.head_only and (unfreeze or not pretrained or not is_published):
        raise UsageError("--head-only needs the published detr trunk, frozen. Leave it out.")
    if workers > len(train):
        raise UsageError(f"{len(train)} images are too few for {workers} workers. Lower --workers.")
    batch_size = min(settings.batch_size or recipe.batch_size(len(train)), len(train))
    per_worker = max(1, batch_size // workers)
    steps = len(train) // workers // per_worker
    schedule = Schedule(
        recipe=recipe_name,
        epochs=settings.epochs or recipe.epochs(steps),
        steps_per_epoch=steps,
        batch_size=per_worker * workers,
        learning_rate=settings.learning_rate
        or recipe.learning_rate(per_worker * workers, pretrained),
        unfreeze=unfreeze,
        pretrained=pretrained,
        seed=settings.seed,
    )

    caching = None
    if not unfreeze:
        views = min(settings.views or min(max(12_000 // len(train), 2), 8), schedule.epochs)
        needed = (views * len(train) + len(validation)) * _feature_bytes(network)
        if needed <= cache_limit:
            key = fingerprint(
                _trunk_hash(network),
                network.input_size,
                network.spec.grid,
                network.spec.resize,
                recipe_name,
                VIEWS_VERSION,
                INT8_GRAPH_VERSION,
            )
            caching = Caching(key=key, views=views, bytes_needed=needed, limit=cache_limit)

    card = ModelCard(name=settings.name or name_of(dest), recipe=recipe_name)
    trained_on = train.hashes | (parent.trained_on() if parent else set())
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "start.safetensors")
        save_network(str(path), network, card, trained_on, settings.head_only)
        start = read_model_file(path)
        start.pin()
        start = start.in_cache()
    return TrainPlan(
        dest=dest,
        lease=lease,
        start=start,
        train=train,
        validation=validation,
        schedule=schedule,
        caching=caching,
    )


@torch.no_grad()
def _feature_bytes(network: Network) -> int:
    return 2 * network.trunk(torch.zeros(1, 3, network.input_size, network.input_size)).numel()


def _trunk_hash(network: Network) -> str:
    digest = hashlib.sha256()
    for values in network.trunk.state_dict().values():
        digest.update(values.numpy().tobytes())
    return digest.hexdigest()
