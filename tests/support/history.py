"""What an OUTPUT should hold, in plain dictionaries, to check the real one against."""

from typing import NamedTuple

UNREADABLE = -1  # in place of a picture's or a label's seed


class Setup(NamedTuple):
    model: str
    min_score: float


class Row(NamedTuple):
    picture: int  # the seed of its scene
    setup: Setup
    truth: int | None = None  # the seed of the scene that its labels describe
    lost: frozenset = frozenset()  # the tables whose files were deleted


class Request(NamedTuple):
    setup: Setup
    existing: str
    retry_errors: bool


def is_refused(held, request):
    setups = {row.setup for rows in held.values() for row in rows.values()}
    return request.existing == "refuse" and bool(setups - {request.setup})


def after_run(old, picture, label, request):
    """An image's row after a run that is shown `label`, and whether that takes the network."""
    same_picture = old is not None and old.picture == picture
    stays = same_picture and not old.lost
    stays = stays and (old.setup == request.setup or request.existing == "keep")
    if picture == UNREADABLE:
        stays = stays and not request.retry_errors
        return (old, False) if stays else (Row(picture, request.setup), True)
    if not stays:
        if label is None and same_picture and not old.lost & {"images", "truths"}:
            label = old.truth
        return Row(picture, request.setup, label), True
    if label is None:
        return old, False
    if old.truth is not None:  # so its low-scoring boxes were kept
        return old._replace(truth=label), False
    return (old._replace(truth=label), True) if old.setup == request.setup else (old, False)
