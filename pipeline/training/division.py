"""Which images train, and which validate."""

from collections.abc import Iterable, Sequence

from pipeline.annotations.pairing import LabelOwners
from pipeline.core.digest import fingerprint
from pipeline.core.errors import UsageError
from pipeline.core.names import counted
from pipeline.training.dataset import Dataset, Record


def divide(datasets: Sequence[Dataset], everything_else: bool) -> tuple[Dataset, Dataset]:
    """Training and validation images. With `everything_else`, the first set holds the second."""
    training, validation = hold_out(datasets[0]) if len(datasets) == 1 else datasets
    if everything_else:
        held = {record.image for record in validation.records}
        training = training.only(record for record in training.records if record.image not in held)
    if not training:
        raise UsageError("--val-split leaves no images to train on. Pick a smaller split.")
    if not training.objects:
        raise UsageError(
            "No training image has a usable box: the only ones are in the images held out for "
            "validation. Add more images that show the objects."
        )
    refuse_overlap(training, validation)
    return training, validation


def hold_out(dataset: Dataset) -> tuple[Dataset, Dataset]:
    """Split off a tenth by content, so copies stay together and a growing set keeps its split.

    Neighbouring frames are nearly copies, so a video stays whole. A lone one gives up its end.
    """

    def family(record: Record) -> str:
        return fingerprint(record.video) if record.video else record.original

    records, families = dataset.records, set(map(family, dataset.records))
    if len(families) == 1 and len(records) > 1 and records[0].video:
        edge = len(records) - max(1, len(records) // 10)
        return dataset.only(records[:edge]), dataset.only(records[edge:])
    if len(families) < 2:
        raise UsageError("One image cannot both train and validate. Give more images.")
    held = {name for name in families if int(name, 16) % 10 == 0}
    if not held or held == families:
        held = {min(families)}
    train = dataset.only(record for record in records if family(record) not in held)
    return train, dataset.only(record for record in records if family(record) in held)


def refuse_shared_labels(datasets: Iterable[Dataset]) -> None:
    owners = LabelOwners()
    for dataset in datasets:
        for record in dataset.records:
            owners.claim(record.label_id, record.image, record.hash)


def refuse_overlap(train: Dataset, validation: Dataset) -> None:
    trained = {record.original: record.image for record in train.records}
    if shared := [record for record in validation.records if record.original in trained]:
        raise UsageError(
            f"Training and validation share {counted(len(shared), 'image')}, such as "
            f"{trained[shared[0].original]} and {shared[0].image}. Remove them from one of the two."
        )
